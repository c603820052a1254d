"""Reads CVAT for images 1.1: boxes, rotated boxes, polygons, ellipses and masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jboxseg.errors import FileError
from jboxseg.formats import grouping, marks, paths
from jboxseg.formats.reading import AnnotationCollector, get_content_signature, iterate_xml_elements
from jboxseg.structures import shapes
from jboxseg.structures.annotations import ImageSource, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.shapes import Bitmap, Patch, Polygon, Shape

BOX_KEYS = ("xtl", "ytl", "xbr", "ybr")
_AREA_TAGS = ("box", "polygon", "ellipse", "mask")


def read_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    for file in files:
        with collector.catch_errors(file):
            signature, image_index = get_content_signature(file), 0
            for element in iterate_xml_elements(file, "meta", "image", "track"):
                if element.tag == "track":
                    raise FileError(file, "this is CVAT for video. Export it as 'CVAT for images'.")
                if element.tag == "meta":
                    collector.annotations.declared_classes += list_label_names(element)
                    continue
                with collector.catch_errors(file, f"image {element.get('name')!r} "):
                    source = ImageSource(
                        "cvat", element.attrib["name"], image_index, signature, _parse_frame_id(element)
                    )
                    _read_image(file, element, source, collector)
                image_index += 1


def _parse_frame_id(image: Any) -> int | None:
    return int(text) if (text := image.get("id", "")).isdecimal() else None


def list_label_names(meta: Any) -> list[str]:
    return [name.text for name in meta.iterfind(".//labels/label/name") if name.text]


def get_group_id(element: Any) -> str | None:
    return None if element.get("group_id") == "0" else element.get("group_id")


def _read_image(file: Path, image: Any, source: ImageSource, collector: AnnotationCollector) -> None:
    members = [
        (get_group_id(child), _parse_object(child, index))
        for index, child in enumerate(image)
        if child.tag in _AREA_TAGS and child.get("label")
    ]
    if skipped_count := sum(child.tag != "tag" for child in image) - len(members):
        collector.add_warning(file, f"for {source.name}, {skipped_count} shapes without area or label were skipped.")
    size = int(image.get("height", 0)), int(image.get("width", 0))
    subset = image.get("subset", "")
    split = paths.find_split_name(subset) or collector.get_split(file) or paths.find_split_name(file.stem)
    table = ObjectTable.from_objects(grouping.join_groups(members), file, size, image_source=source)
    listed = source.name if paths.find_split_name(subset) else f"{subset}/{source.name}".lstrip("/")
    collector.add_record(collector.find_image(file, listed, split=split), table, split)


def _parse_object(element: Any, index: int) -> ObjectAnnotation:
    values = element.attrib
    name, degrees = values["label"], float(values.get("rotation", 0))
    if element.tag == "box":
        result = ObjectAnnotation.from_rotated_box(name, _parse_box(values), degrees)
    else:
        parts = [_parse_shape(element, degrees)]
        result = ObjectAnnotation.from_shapes(name, parts, layer=int(values.get("z_order", 0)))
        if element.tag == "mask" or "mask_digest" in values:
            result = marks.apply_mark(result, {**values, "box": _parse_box(values)} if "xtl" in values else values)
    attributes: dict[str, Any] = {child.get("name"): child.text or "" for child in element.iterfind("attribute[@name]")}
    if "iscrowd" in attributes:
        attributes["iscrowd"] = attributes["iscrowd"].lower() in ("true", "1")
    if values.get("occluded") == "1":
        attributes["occluded"] = True
    return result._replace(
        loose=result.loose or attributes.get("iscrowd", False),
        source=ObjectSource((index,), attributes or None, bool(result.parts), mark=result.source.mark),
    )


def _parse_box(values: Any) -> shapes.Box:
    x0, y0, x1, y1 = (float(values[key]) for key in BOX_KEYS)
    return x0, y0, x1, y1


def _parse_shape(element: Any, degrees: float) -> Shape:
    values = element.attrib
    if element.tag == "polygon":
        return Polygon.from_coordinates([point.split(",") for point in values["points"].split(";")])
    if element.tag == "ellipse":
        centre, radii = (float(values["cx"]), float(values["cy"])), (float(values["rx"]), float(values["ry"]))
        return shapes.make_ellipse(centre, radii, degrees)
    size = shapes.validate_size(values["height"], values["width"])
    pixels = shapes.decode_run_lengths(values["rle"].split(","), size)
    return Bitmap.from_patch(Patch(int(values["left"]), int(values["top"]), pixels))
