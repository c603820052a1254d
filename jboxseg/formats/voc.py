"""Reads Pascal VOC: one XML file for each image. Corners count from 1 and are inclusive, except in CVAT's export."""

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from jboxseg.formats import paths
from jboxseg.formats.reading import AnnotationCollector, iterate_xml_elements, read_bytes, read_lines
from jboxseg.structures.annotations import ImageSource, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.shapes import Polygon

NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
"""The classes of the values in `SegmentationClass`, unless a class list exists."""
_FLAGS = ("occluded", "truncated", "difficult")


def build_color_legend() -> dict[int, str]:
    """Maps VOC's colours, as 0xRRGGBB, to names. A value's bits go to red, green and blue in turn, highest first."""
    return {
        sum((value >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(6)): name
        for value, name in enumerate(NAMES)
    }


def read_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    get_splits, has_cvat_label_map = functools.cache(read_splits), functools.cache(_has_cvat_label_map)
    for file in files:
        with collector.catch_errors(file):
            directory = next((parent for parent in file.parents if parent.name == "Annotations"), file.parent)
            splits = get_splits(directory.parent)
            split = splits.get(file.relative_to(directory).with_suffix("").as_posix()) or splits.get(file.stem)
            for root in iterate_xml_elements(file, "annotation"):
                if root.getparent() is None:  # The official files also have an <annotation> within <source>.
                    is_from_cvat = has_cvat_label_map(directory.parent) or _has_cvat_elements(root)
                    _read_image(file, root, split or collector.get_split(file), 0 if is_from_cvat else 1, collector)


def read_splits(dataset_directory: Path) -> dict[str, str]:
    """Returns the split of each name in the lists of `ImageSets`. A name in several lists prefers val, then train."""
    splits: dict[str, str] = {}
    for task in ("Main", "Segmentation"):
        files = sorted((dataset_directory / "ImageSets" / task).glob("*.txt"))
        for split in ("test", "train", "val"):
            for file in files:
                if paths.parse_path(f"{file.stem}/_")[0] == split:
                    names = [PureWindowsPath(line) for line in read_lines(file) if line]
                    splits |= {key: split for name in names for key in (name.name, name.as_posix())}
    return splits


def _has_cvat_label_map(dataset_directory: Path) -> bool:
    file = dataset_directory / "labelmap.txt"
    return file.is_file() and b"label:color_rgb:parts:actions" in read_bytes(file)


def _has_cvat_elements(root: Any) -> bool:
    has_source = root.findtext("source/database") == root.findtext("source/image") == "Unknown"
    return has_source or root.find("object/attributes/attribute[name='rotation']") is not None


def _read_image(file: Path, root: Any, split: str, origin: int, collector: AnnotationCollector) -> None:
    height, width = (int(float(root.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
    objects = [_parse_object(element, origin) for element in root.iterfind("object")]
    # Renaming an image and its XML file leaves <filename> stale, so the XML file's own name has priority.
    listed = (root.findtext("filename") or "").strip()
    entry = collector.find_image(file, collector.get_sibling_name(file, listed), listed, split=split)
    source = ImageSource("voc", listed) if PureWindowsPath(listed).name == entry.path.name else None
    collector.add_record(entry, ObjectTable.from_objects(objects, file, (height, width), image_source=source), split)


def _parse_object(element: Any, origin: int) -> ObjectAnnotation:
    """`origin` is the coordinate of the first pixel."""
    if (name := element.findtext("name")) is None:
        raise KeyError("an object's name")
    attributes: dict[str, Any] = {flag: True for flag in _FLAGS if (element.findtext(flag) or "").strip() == "1"}
    for attribute in element.iterfind("attributes/attribute[name]"):  # CVAT's extension.
        attributes[attribute.findtext("name")] = attribute.findtext("value") or ""
    degrees = float(attributes.pop("rotation", 0) or 0)
    # Roboflow and supervision add <polygon>, with x1, y1, x2 and so on.
    parts = tuple(part for child in element.iterfind("polygon") if (part := _parse_polygon(child, origin)))
    if (rotated := element.find("robndbox")) is not None:  # roLabelImg's extension, with the angle in radians.
        x, y, width, height, radians = _parse_numbers(rotated, "cx", "cy", "w", "h", "angle")
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        result = ObjectAnnotation.from_rotated_box(name, box, math.degrees(radians))
    elif (corners := element.find("bndbox")) is not None:
        x0, y0, x1, y1 = _parse_numbers(corners, "xmin", "ymin", "xmax", "ymax")
        (x0, x1), (y0, y1) = sorted((x0, x1)), sorted((y0, y1))
        box = x0 - origin * (x0 != 0), y0 - origin * (y0 != 0), x1, y1
        result = ObjectAnnotation.from_rotated_box(name, box, degrees)
    elif parts:
        result = ObjectAnnotation.from_shapes(name, parts)
    else:
        raise KeyError("an object's bndbox")
    parts = () if len(parts) == 1 and parts[0].is_box() else parts
    return result._replace(parts=parts, source=ObjectSource(attributes=attributes or None))


def _parse_polygon(element: Any, origin: int) -> Polygon | None:
    point_count = sum(bool(re.fullmatch(r"x\d+", str(child.tag))) for child in element)
    tags = [f"{axis}{number}" for number in range(1, point_count + 1) for axis in "xy"]
    return (
        Polygon.from_coordinates([value - origin for value in _parse_numbers(element, *tags)])
        if point_count > 2
        else None
    )


def _parse_numbers(element: Any, *tags: str) -> list[float]:
    texts = {child.tag: child.text for child in element}
    return [float(texts[tag]) for tag in tags]
