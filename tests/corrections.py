"""Runs the loop of `label` with a stub labeller, and converts its output as annotation tools do."""

import json

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from scipy import ndimage
from skimage import measure

from jboxseg.commands import label
from jboxseg.data import examples
from jboxseg.labeller.files import LabellerMetadata
from jboxseg.structures.shapes import Bitmap, Patch
from tests.datasets import write_noise_image, write_text_file
from tests.tiny import run_cli

SIZE = (60, 100)
BOXES = [[4, 5, 26, 24], [36, 8, 30, 40], [72, 30, 22, 25], [8, 44, 7, 6]]
CATEGORIES = [{"id": 3, "name": "car"}, {"id": 8, "name": "bus"}]
OWN_POLYGON = [70.25, 3.5, 95.75, 4.1, 90.3, 20.9, 74.6, 17.2]


def draw_object(box, seed=0):
    """An irregular ellipse in `box`. A wide one has a hole, and a tall one a disconnected part."""
    x0, y0, x1, y1 = box
    y, x = np.indices(SIZE) + 0.5
    u, v = (2 * x - x0 - x1) / (x1 - x0), (2 * y - y0 - y1) / (y1 - y0)
    radii = np.hypot(u, v) / (0.93 + 0.07 * np.sin(5 * np.arctan2(v, u) + seed))
    return (radii < 1) & ~((x1 - x0 > y1 - y0 > 20) & (radii < 0.4)) & ~((y1 - y0 > 35) & (np.abs(v - 0.4) < 0.1))


def install_stub_labeller(monkeypatch):
    """As with an adapted labeller, the masks depend on the number of true masks."""

    def prepare_labeller(run_config, data, workdir, directory, split):
        seed = sum(int(example.boxes.has_mask.sum()) for example in label._list_examples(data, None))

        def label_instances(example):
            return [
                item
                if item.bitmap
                else item._replace(bitmap=Bitmap.from_patch(Patch(0, 0, draw_object(item.box, seed))), score=0.75)
                for item in examples.load_instances(example, data.classes)
            ]

        return label_instances, LabellerMetadata("")

    monkeypatch.setattr(label, "_prepare_labeller", prepare_labeller)


def write_export(root, names=("a.png", "sub/b.png")):
    """Each image has `BOXES`, of which the third is a bus, and one outline."""
    images, annotations = [], []
    for image_id, name in enumerate(names, 5):
        write_noise_image(root / name, SIZE)
        images.append({"id": image_id, "file_name": name, "height": SIZE[0], "width": SIZE[1]})
        entries = [{"bbox": box, "category_id": 8 if index == 2 else 3} for index, box in enumerate(BOXES)]
        entries[0] |= {"attributes": {"occluded": True, "age": 3}, "note": "kept"}
        entries.append({"bbox": [70.25, 3.5, 25.5, 17.4], "category_id": 3, "segmentation": [OWN_POLYGON]})
        annotations += [entry | {"id": 10 * image_id + i, "image_id": image_id} for i, entry in enumerate(entries)]
    write_text_file(root / "export.json", {"images": images, "annotations": annotations, "categories": CATEGORIES})


def run_label(directory, *arguments, output="labels"):
    return run_cli("label", f"--config.data.root={directory / 'export'}", "--output", directory / output, *arguments)


def read_json(path):
    return json.loads(path.read_bytes())


def read_objects(directory, output="labels"):
    """The annotations of coco.json, by id."""
    return {entry["id"]: entry for entry in read_json(directory / output / "coco.json")["annotations"]}


def decode_mask(entry):
    segmentation = entry["segmentation"]
    if isinstance(segmentation, list):
        segmentation = coco_mask.merge(coco_mask.frPyObjects(segmentation, *SIZE))
    return coco_mask.decode(segmentation) > 0


def encode_rle(mask):
    return {"size": list(mask.shape), "counts": coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}


def add_blob(mask):
    """A small correction: 3 x 3 pixels on the right side of the object."""
    x = np.flatnonzero(mask.any(0))[-1]
    y = int(np.flatnonzero(mask[:, x]).mean())
    edited = mask.copy()
    edited[y - 1 : y + 2, x + 1 : x + 4] = True
    return edited


def trace_with_opencv(mask, mode=cv2.RETR_EXTERNAL, epsilon=0.0):
    contours, _ = cv2.findContours(mask.astype(np.uint8), mode, cv2.CHAIN_APPROX_SIMPLE)
    contours = [cv2.approxPolyDP(contour, epsilon, True) if epsilon else contour for contour in contours]
    return [contour.ravel().tolist() for contour in contours if len(contour) > 2]


def trace_with_skimage(mask):
    return [(contour[:, ::-1] - 1).ravel().tolist() for contour in measure.find_contours(np.pad(mask, 1), 0.5)]


def trace_and_rasterize(mask):
    return encode_rle(decode_mask({"segmentation": trace_with_opencv(mask)}))


ENCODERS = {
    "rle": encode_rle,
    "opencv": trace_with_opencv,
    "opencv with holes": lambda mask: trace_with_opencv(mask, cv2.RETR_LIST),
    "simplified": lambda mask: trace_with_opencv(mask, epsilon=0.8),
    "skimage": trace_with_skimage,
    "filled": lambda mask: trace_with_skimage(ndimage.binary_fill_holes(mask)),
    "rasterized again": trace_and_rasterize,
}


def resave_coco(source, target, encode_mask=encode_rle, edits=None):
    """Drops our marks, renumbers all ids, and encodes each RLE mask again. `edits` map ids to functions of a mask."""
    document = read_json(source)
    annotations = []
    for entry in reversed(document["annotations"]):
        segmentation, mask = entry["segmentation"], decode_mask(entry)
        if entry["id"] in (edits or {}) and (mask := edits[entry["id"]](mask)) is None:
            continue
        if isinstance(segmentation, dict) or entry["id"] in (edits or {}):
            segmentation = encode_mask(mask)
        bbox = coco_mask.toBbox(coco_mask.encode(np.asfortranarray(mask, np.uint8))).tolist()
        ids = {"id": len(annotations), "image_id": entry["image_id"] + 100, "category_id": entry["category_id"] + 1}
        annotations.append(ids | {"bbox": bbox, "segmentation": segmentation})
    images = [image | {"id": image["id"] + 100} for image in document["images"]]
    categories = [category | {"id": category["id"] + 1} for category in document["categories"]]
    return write_text_file(target, {"images": images, "categories": categories, "annotations": annotations})
