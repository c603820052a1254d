"""`write_dataset`: each format, read back by our reader and by its own tool."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml
from label_studio_sdk.converter import brush as sdk_brush
from label_studio_sdk.converter.imports.coco import convert_coco_to_ls
from label_studio_sdk.label_interface import LabelInterface
from pycocotools import mask as coco_mask

from jboxseg import formats
from jboxseg.formats import outlines
from jboxseg.formats.label_studio import brush
from jboxseg.structures.instances import ImageInstances, Instance
from jboxseg.structures.shapes import Bitmap, Patch
from tests import corrections
from tests.corrections import BOXES, OWN_POLYGON, SIZE, decode_mask, draw_object, read_json
from tests.datasets import read_records, write_noise_image, write_text_file

CLASS_NAMES = ("car", "bus")
IMAGE_NAMES = ("a.png", "sub/é b.png")
CORNERS = [[x, y, x + width, y + height] for x, y, width, height in BOXES]
MASKS = [draw_object(box) for box in CORNERS]
ULTRALYTICS_SCRIPT = """
import json, pathlib, sys
from ultralytics.data import YOLODataset, utils

utils.check_font = lambda name: None  # It downloads a font for plots.
data = utils.check_det_dataset(sys.argv[1], autodownload=False)
splits = [YOLODataset(data[split], data=data, task="segment", augment=False).labels for split in ("train", "val")]
labels = [[(i["cls"].ravel().tolist(), [s.tolist() for s in i["segments"]]) for i in split] for split in splits]
pathlib.Path(sys.argv[2]).write_text(json.dumps([data["names"], labels]))
"""


def write_labels(root, output, masks=MASKS, score=0.75, copy_images=False, **data_config):
    """Gives the boxes of each image `masks`, and flags the second."""
    images = []
    for record in read_records(root, **data_config):
        rows = [row for row, parts in enumerate(record.objects.parts) if not parts]
        instances = [
            Instance(1, (0, 0, 0, 0), Bitmap.from_patch(Patch(0, 0, mask)), score, row, is_flagged=index == 1)
            for index, (row, mask) in enumerate(zip(rows, masks, strict=False))
        ]
        images.append(ImageInstances(record.image.relative_to(root).as_posix(), SIZE, instances, record))
    formats.write_dataset(output, images, CLASS_NAMES, copy_images)
    return images


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Only the annotation file says that the second image is for validation."""
    directory = tmp_path_factory.mktemp("writers")
    corrections.write_export(directory / "export", IMAGE_NAMES)
    document = read_json(directory / "export/export.json")
    document["images"][1]["split"] = "val"
    write_text_file(directory / "export/export.json", document)
    write_labels(directory / "export", directory / "labels")
    return directory


def rasterize_outline(parts):
    mask, patch = np.zeros(SIZE, bool), outlines.rasterize_parts(parts, SIZE)
    mask[patch.window] = patch.pixels
    return mask


@pytest.mark.parametrize("name", ["coco.json", "cvat.xml", "label-studio.json", "labelme"])
def test_names_splits_boxes_attributes_and_own_outlines_are_kept(directory, name):
    records = sorted(read_records(directory / "export", annotations=directory / "labels" / name), key=lambda r: r.name)
    assert [(record.name, record.split) for record in records] == [("a", "train"), ("sub/é b", "val")]
    table = records[0].objects
    assert table.names == ("car", "car", "bus", "car", "car")
    assert [source.is_model_labelled for source in table.sources] == [True] * 4 + [False]
    assert table.corners[:4].tolist() == CORNERS
    np.testing.assert_allclose(table.parts[4][0].points.ravel(), OWN_POLYGON, atol=1e-4)
    attributes = [json.dumps(source.attributes, sort_keys=True).replace('"', "") for source in table.sources[:2]]
    assert attributes == ["{age: 3, occluded: true}", "{flagged: true}"]
    if name != "cvat.xml":
        assert (table.image_source.id, [int(source.id) for source in table.sources]) == (5, [50, 51, 52, 53, 54])


def test_planned_files_are_those_written_and_images_are_links(directory, tmp_path):
    for copy_images in (False, True):
        output = tmp_path / str(copy_images)
        images = write_labels(directory / "export", output, copy_images=copy_images)
        files = [path for path in output.rglob("*") if path.is_file()]
        planned = formats.list_dataset_files((image.file_name, image.record) for image in images)
        assert {path.relative_to(output).as_posix() for path in files if path.suffix != ".png"} == set(planned)
        assert [path.is_symlink() for path in files if path.suffix == ".png"] == [not copy_images] * 4


def generate_masks(seed):
    """Single pixels, lines, checkerboards, and blobs with holes and parts, some of them at the image's border."""
    rng, masks = np.random.default_rng(seed), []
    for max_side in (2, 5, 20, 60):
        (height, width), mask = rng.integers(1, max_side + 1, 2), np.zeros(SIZE, bool)
        top, left = (rng.integers(-8, SIZE) * 1.2).astype(int).clip(0, np.subtract(SIZE, (height, width)))
        noise = corrections.ndimage.gaussian_filter(rng.random((height, width)), rng.choice([0, 1, 2]))
        mask[top : top + height, left : left + width] = noise >= np.quantile(noise, rng.uniform(0, 0.7))
        masks.append(mask)
    return masks


@pytest.mark.parametrize("seed", range(8))
def test_every_format_reproduces_any_mask(directory, tmp_path, seed):
    masks = generate_masks(seed)
    write_labels(directory / "export", tmp_path, masks, score=None)
    for name in ("coco.json", "coco-polygons.json", "cvat.xml", "label-studio.json", "labelme", "yolo"):
        records = read_records(directory / "export", annotations=tmp_path / name)
        table = next(record for record in records if record.name == "a").objects.convert_to_pixels(SIZE)
        np.testing.assert_array_equal(list(map(rasterize_outline, table.parts[:4])), masks, err_msg=name)
    lines = (tmp_path / "yolo/labels/train/a.txt").read_text().splitlines()
    for line, mask in zip(lines, masks, strict=False):
        ring = (np.array(line.split()[1:], float).reshape(-1, 2) * SIZE[::-1]).ravel().tolist()
        np.testing.assert_array_equal(coco_mask.decode(coco_mask.frPyObjects([ring], *SIZE)[0]), mask)


def test_yolo_keeps_splits_and_the_class_numbers_of_a_yolo_source(directory, tmp_path):
    records = read_records(directory / "export", annotations=directory / "labels/yolo")
    assert [record.split for record in records] == ["train", "val"]
    write_noise_image(tmp_path / "export/images/a.png", SIZE)
    write_text_file(tmp_path / "export/labels/a.txt", "2 0.2 0.3 0.2 0.3\n1 0.5 0.5 0.2 0.2")
    write_text_file(tmp_path / "export/data.yaml", "names: [unused, 'no', car]")
    write_labels(tmp_path / "export", tmp_path / "labels", MASKS[:1])
    description = yaml.safe_load((tmp_path / "labels/yolo/data.yaml").read_text())
    assert description == {
        "train": "images/train",
        "val": "images/train",
        "names": {0: "unused", 1: "no", 2: "car", 3: "bus"},
    }
    mask, box = (line.split() for line in (tmp_path / "labels/yolo/labels/train/a.txt").read_text().splitlines())
    assert (mask[0], box[0]) == ("2", "1")
    np.testing.assert_allclose(np.array(box[1:], float), [0.4, 0.4, 0.6, 0.4, 0.6, 0.6, 0.4, 0.6], atol=1e-5)


def test_label_studio_source_keeps_its_tasks(tmp_path):
    write_noise_image(tmp_path / "export/a.png", SIZE)
    common = {"id": "r1", "to_name": "photo", "original_width": SIZE[1], "original_height": SIZE[0]}
    box = {"x": 4, "y": 10, "width": 26, "height": 40}
    results = [
        common | {"from_name": "label", "type": "rectanglelabels", "value": box | {"rectanglelabels": ["car"]}},
        common | {"from_name": "colour", "type": "choices", "value": box | {"choices": ["red"]}},
    ]
    task = {"id": 9, "data": {"url": "/data/upload/1/9f8e7d6c-a.png"}, "annotations": [{"id": 2, "result": results}]}
    write_text_file(tmp_path / "export/tasks.json", [task])
    write_labels(tmp_path / "export", tmp_path / "labels")
    (written,) = read_json(tmp_path / "labels/label-studio.json")
    *kept, mask = written["annotations"][0]["result"]
    assert (written["id"], written["data"]["url"], kept) == (9, task["data"]["url"], results)
    assert (mask["to_name"], mask["score"], mask["id"] != "r1") == ("photo", 0.75, True)
    assert read_json(tmp_path / "labels/coco.json")["annotations"][0]["attributes"] == {"colour": "red"}
    (record,) = read_records(tmp_path / "export", annotations=tmp_path / "labels/label-studio.json")
    assert record.objects.corners.round(3).tolist() == [[4, 6, 30, 30]]
    config = LabelInterface((tmp_path / "labels/label-studio.xml").read_text())
    assert config.validate_prediction(written["annotations"][0], return_errors=True) == []


def test_labelme_source_keeps_its_shapes_and_flags(tmp_path):
    write_noise_image(tmp_path / "export/a.png", SIZE)
    box = {"label": "car", "shape_type": "rectangle", "points": [[4, 5], [30, 29]], "flags": {"new": True}}
    point = {"label": "tip", "shape_type": "point", "points": [[1, 1]], "group_id": 4}
    write_text_file(
        tmp_path / "export/a.json", {"imagePath": "a.png", "flags": {"night": True}, "shapes": [box, point]}
    )
    write_labels(tmp_path / "export", tmp_path / "labels")
    document = read_json(tmp_path / "labels/labelme/a.json")
    *kept, mask = document["shapes"]
    assert (document["flags"], kept) == ({"night": True}, [box | {"group_id": 5}, point])
    assert (mask["shape_type"], mask["group_id"], mask["flags"]) == ("mask", 5, {"new": True})


def test_label_studio_validates_and_decodes_the_tasks(directory, tmp_path):
    interface = LabelInterface((directory / "labels/label-studio.xml").read_text())
    interface.validate()
    (annotation,) = read_json(directory / "labels/label-studio.json")[0]["annotations"]
    assert interface.validate_prediction(annotation, return_errors=True) == []
    layers = sdk_brush.decode_from_annotation("mask", [result | result["value"] for result in annotation["result"]])
    np.testing.assert_array_equal(list(layers.values()), np.multiply(MASKS, 255))
    convert_coco_to_ls(str(directory / "labels/coco-polygons.json"), str(tmp_path / "tasks.json"))
    assert len(read_json(tmp_path / "tasks.json")) == 2

    large = np.zeros((300, 256), np.uint8)
    large[64:150], large[290, 3:9] = 255, 255
    packed = brush.encode_brush(Patch(0, 0, large > 0).trim_margins(), large.shape)
    np.testing.assert_array_equal(sdk_brush.decode_rle(packed)[3::4], large.ravel())
    patch = brush.decode_brush(sdk_brush.mask2rle(large), large.shape)
    np.testing.assert_array_equal(patch.pixels, large[64:291] > 0)


def test_ultralytics_loads_the_yolo_directory(directory, tmp_path):
    # Ultralytics reads these on import, and patches OpenCV, Pillow and PyTorch, so it gets its own process.
    environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    command = [sys.executable, "-c", ULTRALYTICS_SCRIPT, directory / "labels/yolo/data.yaml", tmp_path / "loaded.json"]
    subprocess.run(command, env=environment, check=True, cwd=tmp_path)
    names, (train, val) = read_json(tmp_path / "loaded.json")
    assert (names, len(train), len(val)) == ({"0": "car", "1": "bus"}, 1, 1)
    labels, segments = val[0]
    assert labels == [0, 0, 1, 0, 0]
    rings = [np.multiply(segment, SIZE[::-1]).ravel().tolist() for segment in segments]
    np.testing.assert_array_equal([decode_mask({"segmentation": [ring]}) for ring in rings[:4]], MASKS)
    np.testing.assert_allclose(rings[4], OWN_POLYGON, atol=1e-3)


def test_labelme_loads_and_saves_its_files(directory, tmp_path):
    label_file = pytest.importorskip("labelme._label_file", reason="labelme requires an older onnxruntime, and Qt")
    annotation = label_file.read_label_file(filename=str(directory / "labels/labelme/a.json"))
    for shape, expected in zip(annotation.shapes[:4], MASKS, strict=True):
        labels, _ = label_file._utils.shapes_to_label(
            img_shape=SIZE, shapes=[shape], label_name_to_value={"car": 1, "bus": 1}
        )
        np.testing.assert_array_equal(labels, expected)
    size = {"image_height": SIZE[0], "image_width": SIZE[1]}
    label_file.write_label_file(filename=str(tmp_path / "a.json"), annotation=annotation, save_image_data=False, **size)
    (record,) = read_records(directory / "export", annotations=tmp_path / "a.json")
    assert [source.is_model_labelled for source in record.objects.sources] == [True] * 4 + [False]
