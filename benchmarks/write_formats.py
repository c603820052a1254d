"""Writes a data set out as each annotation tool would: `python -m benchmarks.write_formats DATA OUTPUT`.

`OUTPUT/<format>/` holds the images with boxes and `OUTPUT/masks/` separately annotated PNG masks. With
`--outlines` the objects carry outlines too. Nothing here calls the package's own writers.
"""

import argparse
import base64
import io
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from jboxseg import config
from jboxseg.data import dataset


class Instance(NamedTuple):
    label: int
    name: str
    box: tuple[int, int, int, int]
    pixels: np.ndarray | None
    """Its class's pixels within its box, as a mask of the whole image."""


class AnnotatedImage(NamedTuple):
    path: Path
    split: str
    height: int
    width: int
    instances: list[Instance]
    mask: np.ndarray


def collect_annotations(data_config: config.Data, outlines: bool) -> tuple[list[AnnotatedImage], tuple[str, ...]]:
    data = dataset.load_dataset(data_config, 0)
    images = []
    for example in data.train + data.val:
        mask, instances = np.array(example.mask.load()), []
        for (x0, y0, x1, y1), label in zip(
            example.boxes.corners.astype(int).tolist(), example.boxes.labels.tolist(), strict=True
        ):
            pixels = np.zeros(mask.shape, bool)
            pixels[y0:y1, x0:x1] = mask[y0:y1, x0:x1] == label
            instances.append(
                Instance(label, data.classes.names[label - 1], (x0, y0, x1, y1), pixels if outlines else None)
            )
        images.append(AnnotatedImage(example.record.image, example.record.split, *example.size, instances, mask))
    return images, data.classes.names


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _copy_image(image: AnnotatedImage, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(image.path, directory / image.path.name)


def _encode_runs(flat: np.ndarray) -> list[int]:
    return [0] * int(flat[0]) + [len(list(run)) for _, run in itertools.groupby(flat.tolist())]


def _trace_polygon(instance: Instance) -> np.ndarray:
    """One polygon for any set of pixels: down the box's left side, with a loop around each run of each row."""
    x0, y0, _, y1 = instance.box
    points = []
    for y in range(y0, y1):
        for start, stop in np.flatnonzero(np.diff(instance.pixels[y], prepend=False, append=False)).reshape(-1, 2):
            points += [(x0, y), (stop, y), (stop, y + 1), (start, y + 1), (start, y), (x0, y)]
    return np.array(points, float)


def write_coco(root: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    for split in ("train", "val"):
        image_entries, annotations = [], []
        for image_id, image in enumerate(image for image in images if image.split == split):
            _copy_image(image, root / split)
            image_entries.append(
                {"id": image_id, "file_name": image.path.name, "height": image.height, "width": image.width}
            )
            for i, (label, _, (x0, y0, x1, y1), pixels) in enumerate(image.instances):
                entry = {
                    "id": len(annotations),
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                }
                if pixels is not None:
                    packed = coco.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
                    entry["segmentation"] = {
                        "size": pixels.shape,
                        "counts": packed if i % 2 else _encode_runs(pixels.ravel("F")),
                    }
                annotations.append(entry)
        categories = [{"id": i, "name": name} for i, name in enumerate(("parent", *names))]
        content = {"categories": categories, "images": image_entries, "annotations": annotations}
        _write_text(root / split / "_annotations.coco.json", json.dumps(content, indent=1, ensure_ascii=False))


def write_yolo(root: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    for image in images:
        _copy_image(image, root / "images" / image.split)
        lines = []
        for instance in image.instances:
            x0, y0, x1, y1 = instance.box
            points = (
                [((x0 + x1) / 2, (y0 + y1) / 2), (x1 - x0, y1 - y0)]
                if instance.pixels is None
                else _trace_polygon(instance)
            )
            numbers = np.divide(points, (image.width, image.height)).ravel()
            lines.append(f"{instance.label - 1} {' '.join(f'{n:.6f}' for n in numbers)}\n")
        _write_text(root / "labels" / image.split / f"{image.path.stem}.txt", "".join(lines))
    _write_text(
        root / "streets.yaml", f"train: images/train\nval: images/val\nnames: {json.dumps(names, ensure_ascii=False)}\n"
    )


def write_voc(root: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    for image in images:
        _copy_image(image, root / "JPEGImages")
        objects = "".join(
            f"<object><name>{escape(name)}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
            for _, name, (x0, y0, x1, y1), _ in image.instances
        )
        header = f"<filename>{escape(image.path.name)}</filename><source><annotation>us</annotation></source>"
        size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
        text = f'<?xml version="1.0"?>\n<annotation>{header}\n{size}\n{objects}</annotation>\n'
        _write_text(root / "Annotations" / f"{image.path.stem}.xml", text)
    for split in ("train", "val"):
        _write_text(
            root / f"ImageSets/Main/{split}.txt", "".join(f"{p.path.stem}\n" for p in images if p.split == split)
        )
    if any(instance.pixels is not None for image in images for instance in image.instances):
        write_masks(root / "SegmentationClass", images, names)


def write_cvat(root: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in names)
    lines = [
        '<?xml version="1.0" encoding="utf-8"?>',
        f"<annotations><meta><project><labels>{labels}</labels></project></meta>",
    ]
    for image in images:
        subset = {"train": "Train", "val": "Validation"}[image.split]
        _copy_image(image, root / "images" / subset)
        lines.append(
            f'<image name={quoteattr(image.path.name)} subset="{subset}" width="{image.width}" height="{image.height}">'
        )
        for _, name, (x0, y0, x1, y1), pixels in image.instances:
            if pixels is None:
                lines.append(f'<box label={quoteattr(name)} xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>')
            else:
                rle = ", ".join(map(str, _encode_runs(pixels[y0:y1, x0:x1].ravel())))
                lines.append(
                    f'<mask label={quoteattr(name)} rle="{rle}" left="{x0}" top="{y0}" '
                    f'width="{x1 - x0}" height="{y1 - y0}"/>'
                )
        lines.append("</image>")
    _write_text(root / "annotations.xml", "\n".join([*lines, "</annotations>\n"]))


def encode_brush(pixels: np.ndarray) -> list[int]:
    """Label Studio's run lengths, with every run in the 16-bit form."""

    def iterate_runs() -> Iterator[str]:
        for i, length in enumerate(4 * np.array(_encode_runs(pixels.ravel()))):
            for start in range(0, length, 2**16):
                yield f"111{min(length - start, 2**16) - 1:016b}{255 * (i % 2):08b}"

    bits = f"{4 * pixels.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "".join(iterate_runs())
    return np.packbits(np.frombuffer(bits.encode(), np.uint8) - ord("0")).tolist()


def write_label_studio(root: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    for split in ("train", "val"):
        tasks = []
        for image in (image for image in images if image.split == split):
            _copy_image(image, root / "images" / split)
            results = []
            for i, instance in enumerate(image.instances):
                scale = np.array([100 / image.width, 100 / image.height])
                if instance.pixels is None:
                    (x, y), (right, bottom) = (np.reshape(instance.box, (2, 2)) * scale).tolist()
                    kind, value = (
                        "rectanglelabels",
                        {"x": x, "y": y, "width": right - x, "height": bottom - y, "rotation": 0},
                    )
                elif i % 2:
                    kind, value = "polygonlabels", {"points": (_trace_polygon(instance) * scale).tolist()}
                else:
                    kind, value = "brushlabels", {"format": "rle", "rle": encode_brush(instance.pixels)}
                size = {"original_width": image.width, "original_height": image.height}
                results.append({"id": f"r{i}", "type": kind, "value": value | {kind: [instance.name]}} | size)
            data = {"image": f"/data/upload/3/0a1b2c3d-{image.path.name}"}
            tasks.append({"id": len(tasks), "data": data, "annotations": [{"result": results, "was_cancelled": False}]})
        _write_text(root / f"{split}.json", json.dumps(tasks, ensure_ascii=False))


def write_labelme(root: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    for image in images:
        _copy_image(image, root / image.split)
        shapes = []
        for i, instance in enumerate(image.instances):
            x0, y0, x1, y1 = instance.box
            shape = {"shape_type": "rectangle", "points": [[x0, y0], [x1, y1]]}
            if instance.pixels is not None and i % 2:
                shape = {"shape_type": "polygon", "points": _trace_polygon(instance).tolist()}
            elif instance.pixels is not None:
                png = io.BytesIO()
                Image.fromarray(instance.pixels[y0:y1, x0:x1].astype(np.uint8)).save(png, "PNG")
                shape = {
                    "shape_type": "mask",
                    "points": [[x0, y0], [x1 - 1, y1 - 1]],
                    "mask": base64.b64encode(png.getvalue()).decode(),
                }
            shapes.append({"label": instance.name, "group_id": None} | shape)
        content = {
            "shapes": shapes,
            "imagePath": image.path.name,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        _write_text(root / image.split / f"{image.path.stem}.json", json.dumps(content, indent=1, ensure_ascii=False))


def write_masks(directory: Path, images: list[AnnotatedImage], names: tuple[str, ...]) -> None:
    _write_text(directory / "classes.txt", "\n".join(("background", *names)) + "\n")
    for image in images:
        Image.fromarray(image.mask).save(directory / f"{image.path.stem}.png")


WRITERS: dict[str, Callable[[Path, list[AnnotatedImage], tuple[str, ...]], None]] = {
    "coco": write_coco,
    "yolo": write_yolo,
    "voc": write_voc,
    "cvat": write_cvat,
    "label_studio": write_label_studio,
    "labelme": write_labelme,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--classes", default="car")
    parser.add_argument("--outlines", action="store_true")
    parser.add_argument("--every", type=int, default=5, help="one image in this many gets a PNG mask")
    flags = parser.parse_args()
    data_config = config.Data(flags.data, classes=tuple(flags.classes.split(",")), max_side=0)
    images, names = collect_annotations(data_config, flags.outlines)
    for name, write in WRITERS.items():
        write(flags.output / name, images, names)
    write_masks(flags.output / "masks", images[:: flags.every], names)


if __name__ == "__main__":
    main()
