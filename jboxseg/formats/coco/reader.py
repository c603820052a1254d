"""Reads COCO JSON: boxes, polygons and both RLE forms, in the official layout or Roboflow's."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jboxseg.errors import FileError
from jboxseg.formats import marks, paths
from jboxseg.formats.reading import AnnotationCollector, get_content_signature, read_bytes
from jboxseg.structures import shapes
from jboxseg.structures.annotations import ImageSource, Mark, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Patch, Polygon, Shape

_FULLY_MODEL_LABELLED = "Model-labelled by jboxseg"
"""The `info.description` of releases up to 0.4.0, which marked the file instead of each annotation."""


def read_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    # The official download has caption and keypoint files beside its instance files.
    for file in [file for file in files if file.name.startswith("instances")] or files:
        with collector.catch_errors(file):
            _read_file(file, collector)


def group_by_image_id(content: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Returns the annotations of each image, in file order. `ObjectSource.indices` refers to these lists."""
    annotations = collections.defaultdict(list)
    for annotation in content.get("annotations") or ():
        annotations[str(annotation["image_id"])].append(annotation)
    return annotations


def _pack_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    """Converts polygons to arrays during parsing: lists of Python floats take eight times the memory."""
    if isinstance(rings := entry.get("segmentation"), list) and rings:
        rings = rings if isinstance(rings[0], list) else [rings]
        entry["segmentation"] = [Polygon.from_coordinates(ring) for ring in rings if len(ring) >= 6]
    return entry


def _read_file(file: Path, collector: AnnotationCollector) -> None:
    signature = get_content_signature(file)
    content = json.loads(read_bytes(file), object_hook=_pack_polygons)
    class_names = {str(category["id"]): category["name"] for category in content["categories"]}
    collector.annotations.declared_classes += class_names.values()
    if any("segments_info" in annotation for annotation in content.get("annotations") or ()):
        raise FileError(file, "panoptic COCO is not supported. Export instances, or set data.masks to PNG masks.")
    if len({str(image["id"]) for image in content["images"]}) < len(content["images"]):
        raise FileError(file, "two images have the same id, so their annotations are ambiguous.")
    if isinstance(info := content.get("info"), dict) and info.get("description") == _FULLY_MODEL_LABELLED:
        for annotation in content["annotations"]:
            annotation.setdefault("source", marks.MODEL_SOURCE)

    annotations_by_image = group_by_image_id(content)
    file_split = collector.get_split(file) or paths.find_split_name(file.stem)
    for image_index, image in enumerate(content["images"]):
        with collector.catch_errors(file, f"image {image['id']} "):
            size = int(image.get("height") or 0), int(image.get("width") or 0)
            annotations = annotations_by_image.pop(str(image["id"]), ())
            objects = [_parse_object(entry, index, class_names, size) for index, entry in enumerate(annotations)]
            source = ImageSource("coco", image["file_name"], image_index, signature, image["id"])
            split = paths.find_split_name(str(image.get("split", ""))) or file_split
            table = ObjectTable.from_objects(objects, file, size, image_source=source)
            collector.add_record(collector.find_image(file, source.name, split=split), table, split)
    if annotations_by_image:
        raise FileError(file, f"annotations refer to image id {next(iter(annotations_by_image))}, which is not listed.")


def _parse_object(annotation: dict[str, Any], index: int, class_names: dict[str, str], size: Size) -> ObjectAnnotation:
    if (category_id := str(annotation["category_id"])) not in class_names:
        raise ValueError(f"category id {category_id} is not in its categories")
    name, is_crowd = class_names[category_id], annotation.get("iscrowd") in (1, "1")
    parts = _parse_segmentation(annotation.get("segmentation"), size)
    mark = marks.read_mark(annotation, parts)
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}
    if annotation.get("bbox"):
        x, y, width, height = map(float, annotation["bbox"])
        result = ObjectAnnotation(name, (x, y, x + width, y + height), parts, is_crowd)
        if (mark is Mark.MODEL or not parts) and (degrees := attributes.get("rotation")):  # CVAT's extension.
            result = ObjectAnnotation.from_rotated_box(name, result.box, float(degrees))
        elif parts and not (width and height):
            result = ObjectAnnotation.from_shapes(name, parts, is_crowd)
    elif parts:
        result = ObjectAnnotation.from_shapes(name, parts, is_crowd)
    else:
        raise ValueError(f"annotation {annotation.get('id')} has neither a bbox nor a segmentation")
    if len(parts) == 1 and isinstance(parts[0], Polygon) and parts[0].is_box():
        parts, mark = (), Mark.NONE
    attributes = attributes | {"iscrowd": True} if is_crowd else attributes
    return result._replace(
        parts=parts, source=ObjectSource((index,), attributes or None, bool(parts), annotation.get("id"), mark)
    )


def _parse_segmentation(segmentation: Any, image_size: Size) -> tuple[Shape, ...]:
    if not segmentation or isinstance(segmentation, list):
        return tuple(segmentation or ())
    size, counts = shapes.validate_size(*segmentation["size"]), segmentation["counts"]
    if all(image_size) and size != image_size:
        raise ValueError(f"a mask is {size[1]}x{size[0]}, but its image is {image_size[1]}x{image_size[0]}")
    if isinstance(counts, str):
        shapes.validate_run_lengths(shapes.decompress_run_lengths(counts), size)
        bitmap = Bitmap(0, 0, size, counts.encode())
    else:
        bitmap = Bitmap.from_patch(Patch(0, 0, shapes.decode_run_lengths(counts, size[::-1]).T))
    x0, y0, x1, y1 = bitmap.compute_box()
    return (bitmap,) if x1 > x0 and y1 > y0 else ()
