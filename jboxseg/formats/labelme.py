"""Reads and writes LabelMe: one JSON file for each image, with rectangles, polygons, circles and masks."""

import base64
import itertools
import json
import math
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from jboxseg.errors import FileError
from jboxseg.formats import grouping, marks, mask_files, paths, writing
from jboxseg.formats.reading import AnnotationCollector, get_content_signature, read_bytes
from jboxseg.formats.writing import Entry, OutputFile, OutputImage, OutputObject
from jboxseg.io.cache import encode_png
from jboxseg.structures import shapes
from jboxseg.structures.annotations import ImageSource, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Patch, Polygon

_VERSION = "5.4.0"
"""The first release with mask shapes."""


def read_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    for file in files:
        with collector.catch_errors(file):
            _read_file(file, collector)


def _read_file(file: Path, collector: AnnotationCollector) -> None:
    signature, content = get_content_signature(file), json.loads(read_bytes(file))
    members = [
        (shape.get("group_id"), _add_source(item, shape, index))
        for index, shape in enumerate(content["shapes"])
        if (item := _parse_object(shape))
    ]
    if skipped_count := len(content["shapes"]) - len(members):
        collector.add_warning(file, f"{skipped_count} points or lines have no area, and were skipped.")
    size = int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0)
    split = paths.find_split_name(str(content.get("split", ""))) or collector.get_split(file)
    listed = content["imagePath"]
    # `label` stores the path under the root, which identifies the image unless the file has been renamed.
    full_names = [name for name in [content.get("file_name")] if name and PureWindowsPath(name).stem == file.stem]
    try:
        entry = collector.find_image(file, *full_names, collector.get_sibling_name(file, listed), listed, split=split)
    except FileError as error:
        if not content.get("imageData"):
            raise
        name = PureWindowsPath(listed).name
        raise FileError(
            file, f"its image is only embedded, as imageData. Save it as {name} beside the file."
        ) from error
    if members or not skipped_count:  # An image whose shapes were all skipped is not background.
        source = ImageSource("labelme", "", 0, signature, content.get("id"))
        table = ObjectTable.from_objects(grouping.join_groups(members), file, size, image_source=source)
        collector.add_record(entry, table, split)


def _add_source(item: ObjectAnnotation, shape: Entry, index: int) -> ObjectAnnotation:
    attributes = shape["attributes"] if isinstance(shape.get("attributes"), dict) else {}
    attributes = attributes | (shape.get("flags") or {})
    attributes |= {"description": shape["description"]} if shape.get("description") else {}
    source = ObjectSource((index,), attributes or None, bool(item.parts), shape.get("id"))
    return marks.apply_mark(item._replace(loose=item.loose or attributes.get("iscrowd") is True, source=source), shape)


def _parse_object(shape: Entry) -> ObjectAnnotation | None:
    name, polygon = shape["label"], Polygon.from_coordinates(shape["points"])
    x, y = polygon.points[0].tolist()
    match shape.get("shape_type") or "polygon":
        case "rectangle":
            return ObjectAnnotation(name, polygon.compute_box())
        case "oriented_rectangle" | "rotation":
            return ObjectAnnotation(name, polygon.compute_box(), loose=not polygon.is_box())
        case "polygon":
            return ObjectAnnotation.from_shapes(name, [polygon])
        case "circle":
            radius = math.dist(*polygon.points)
            return ObjectAnnotation.from_shapes(name, [shapes.make_ellipse((x, y), (radius, radius))])
        case "mask":
            pixels = mask_files.decode_embedded_mask(shape["mask"])
            return ObjectAnnotation.from_shapes(name, [Bitmap.from_patch(Patch(round(x), round(y), pixels))])
        case "point" | "points" | "line" | "linestrip":
            return None
    raise ValueError(f"the shape_type {shape['shape_type']!r} is unknown")


def get_image_paths(file_name: str) -> tuple[str, str]:
    """Returns the paths of the JSON file and of the image, which LabelMe expects in one directory."""
    return f"labelme/{posixpath.splitext(file_name)[0]}.json", f"labelme/{file_name}"


def encode_files(images: Sequence[OutputImage], class_names: Sequence[str]) -> Iterator[OutputFile]:
    """A file that comes from LabelMe is copied, and only gains masks."""
    writing.list_source_files(images, "labelme")
    for image in images:
        assert image.record is not None
        label_path, image_path = get_image_paths(image.file_name)
        yield label_path, writing.encode_json(_build_document(image))
        yield image_path, image.record.image


def _build_document(image: OutputImage) -> Entry:
    document: Entry = {"version": _VERSION, "flags": {}, "shapes": []} | writing.get_id_field(image.source)
    if image.is_from_format("labelme"):
        document = json.loads(read_bytes(Path(image.source_file)))
    originals = document["shapes"]
    is_box = [shape.get("shape_type") in ("rectangle", "oriented_rectangle", "rotation") for shape in originals]
    removed_indices, new_objects = writing.plan_entries(image, "labelme", is_box)
    used_ids = [shape["group_id"] for shape in originals if isinstance(shape.get("group_id"), int)]
    group_ids = itertools.count(max(used_ids, default=0) + 1)
    entries = [shape for index, shape in enumerate(originals) if index not in removed_indices]
    for item, indices in new_objects:
        created = _create_shapes(item, image.size)
        members = [originals[index] for index in indices if index not in removed_indices] + created
        group_id = originals[indices[0]].get("group_id") if indices else None
        group_id = next(group_ids) if group_id is None and len(members) > 1 else group_id
        for shape in members:
            shape["group_id"] = group_id
        entries += created
    return document | {
        "shapes": entries,
        "imagePath": posixpath.basename(image.file_name),
        "imageData": None,
        "imageHeight": image.size[0],
        "imageWidth": image.size[1],
        "file_name": image.file_name,
        "split": image.split,
    }


def _create_shapes(item: OutputObject, size: Size) -> list[Entry]:
    annotation, geometries = item.annotation, list[Entry]()
    for part in annotation.parts:
        if isinstance(part, Polygon):
            points = list(itertools.batched(part.to_coordinates(), 2))
            geometries.append({"shape_type": "polygon", "points": points} | item.create_mark([part]))
        elif (patch := part.rasterize(size)).pixels.size:
            rows, columns = patch.window
            points = [(columns.start, rows.start), (columns.stop - 1, rows.stop - 1)]
            encoded = base64.b64encode(encode_png(patch.pixels * np.uint8(255))).decode()
            mark = item.create_mark([Bitmap.from_patch(patch)], with_box=True)
            geometries.append({"shape_type": "mask", "points": points, "mask": encoded} | mark)
    geometries = geometries or [{"shape_type": "rectangle", "points": [annotation.box[:2], annotation.box[2:]]}]
    attributes = dict(annotation.source.attributes or {})
    common = {"label": annotation.name, "description": str(attributes.pop("description", ""))}
    # LabelMe rejects a flag that is not a boolean, and keeps the fields that it does not know.
    flags = {name: value for name, value in attributes.items() if isinstance(value, bool)}
    others = {name: value for name, value in attributes.items() if name not in flags}
    fields = {"flags": flags} | ({"attributes": others} if others else {}) | writing.get_id_field(annotation.source)
    return [common | geometry | fields for geometry in geometries]
