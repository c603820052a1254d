"""Writes COCO JSON. Entries that come from a COCO file are copied from it, and only their masks are updated."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from jboxseg.formats import marks, outlines, writing
from jboxseg.formats.coco import reader
from jboxseg.formats.reading import read_bytes
from jboxseg.formats.writing import Entry, OutputFile, OutputImage, OutputObject
from jboxseg.structures.annotations import Mark, normalize_class_name
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Polygon, Shape, compress_run_lengths

FILE_NAMES = ("coco.json", "coco-polygons.json")


def encode_files(images: Sequence[OutputImage], class_names: Sequence[str]) -> Iterator[OutputFile]:
    document = _build_document(images, class_names)
    yield FILE_NAMES[0], writing.encode_json(document)
    # Each annotation is encoded alone, since polygons take far more memory as lists than as text.
    annotations = (writing.encode_json(_convert_to_polygons(entry)) for entry in document.pop("annotations"))
    yield FILE_NAMES[1], writing.encode_json(document)[:-1] + b',"annotations":[' + b",".join(annotations) + b"]}"


def _build_document(images: Sequence[OutputImage], class_names: Sequence[str]) -> Entry:
    sources = {str(file): json.loads(read_bytes(file)) for file in writing.list_source_files(images, "coco")}
    categories, category_ids, ids_by_name = _merge_categories(sources, writing.list_class_names(images, class_names))
    source_annotations = {file: reader.group_by_image_id(content) for file, content in sources.items()}

    names = [image.source_name or image.file_name for image in images]
    named_images = zip(images, writing.resolve_name_collisions(images, names, by_split=True), strict=True)
    image_entries, annotations_by_image = [], []
    for image, name in sorted(named_images, key=lambda pair: _get_source_order(pair[0])):
        entry, annotations, removed_indices = writing.get_id_field(image.source, int), list[Entry](), set[int]()
        if image.source and image.is_from_format("coco"):
            entry = sources[image.source_file]["images"][image.source.image_index]
            annotations = [
                annotation | {"category_id": category_ids[image.source_file, str(annotation["category_id"])]}
                for annotation in source_annotations[image.source_file][str(entry["id"])]
            ]
            removed_indices.update(image.source.deleted_indices)
        entry = entry | {"file_name": name, "height": image.size[0], "width": image.size[1]}
        image_entries.append(({"split": image.split} if image.split else {}) | entry)
        for item in image.objects:
            source, category_id = item.annotation.source, ids_by_name[item.annotation.name]
            if not (image.is_from_format("coco") and source.indices):
                annotations.append(
                    writing.get_id_field(source, int) | _create_annotation(item, category_id, image.size)
                )
            elif item.has_new_entries:
                _update_annotation(annotations[source.indices[0]], item, category_id, image.size)
                removed_indices.update(source.indices[1:])
        annotations_by_image.append([each for index, each in enumerate(annotations) if index not in removed_indices])

    _assign_unique_ids(image_entries)
    annotation_entries = [
        annotation | {"image_id": entry["id"]}
        for entry, annotations in zip(image_entries, annotations_by_image, strict=True)
        for annotation in annotations
    ]
    _assign_unique_ids(annotation_entries)
    header = {"info": {"description": "Written by jboxseg"}, "licenses": []} | next(iter(sources.values()), {})
    return header | {"categories": categories, "images": image_entries, "annotations": annotation_entries}


def _convert_to_polygons(annotation: Entry) -> Entry:
    """Returns `annotation` with its RLE mask traced as polygons, for tools that do not read RLE."""
    if not isinstance(rle := annotation.get("segmentation"), dict):
        return annotation
    size = rle["size"][0], rle["size"][1]
    counts = rle["counts"].encode() if isinstance(rle["counts"], str) else compress_run_lengths(rle["counts"], size)
    patch = Bitmap(0, 0, size, counts).rasterize(size)
    polygons = outlines.trace_polygons(patch) if patch.pixels.size else []
    converted = annotation | {"segmentation": [polygon.points.ravel().tolist() for polygon in polygons]}
    if marks.read_mark(annotation, [Bitmap.from_patch(patch)]) in (Mark.MODEL, Mark.MANUAL):
        converted["mask_digest"] = marks.compute_outline_digest(polygons)
    return converted


def _get_source_order(image: OutputImage) -> tuple[bool, str, int]:
    if image.source and image.is_from_format("coco"):
        return False, image.source_file, image.source.image_index
    return True, "", 0


def _merge_categories(
    sources: dict[str, Entry], class_names: Sequence[str]
) -> tuple[list[Entry], dict[tuple[str, str], Any], dict[str, Any]]:
    """Joins categories by name. Returns them, the output id of each (file, source id), and the id of each name."""
    categories: list[Entry] = []
    by_name: dict[str, Entry] = {}
    by_source_id: dict[tuple[str, str], Entry] = {}
    for file, content in sources.items():
        # One file may list a name twice: Roboflow gives its unused parent category the name of a class.
        earlier = {(normalize_class_name(entry["name"]), str(entry["id"])): entry for entry in categories}
        earlier_by_name = dict(by_name)
        for category in content["categories"]:
            name = normalize_class_name(category["name"])
            entry = earlier.get((name, str(category["id"]))) or earlier_by_name.get(name)
            if entry is None:
                categories.append(entry := dict(category))
            by_name[name] = by_source_id[file, str(category["id"])] = entry
    for name in class_names:
        if name not in by_name:
            by_name[name] = {"name": name, "supercategory": ""}
            categories.append(by_name[name])
    _assign_unique_ids(categories)
    return (
        categories,
        {key: entry["id"] for key, entry in by_source_id.items()},
        {name: entry["id"] for name, entry in by_name.items()},
    )


def _assign_unique_ids(entries: Sequence[Entry]) -> None:
    """The first entry with an id keeps it. The others get ids above the largest, and keep theirs as `source_id`."""
    source_ids = [entry["id"] for entry in entries if entry.get("id") is not None]
    start = max((int(text) for text in map(str, source_ids) if text.isdecimal()), default=0) + 1
    new_ids: Iterator[Any] = itertools.count(start)
    if source_ids and all(isinstance(value, str) for value in source_ids):
        new_ids = map(str, new_ids)
    used_ids = set()
    for entry in entries:
        if entry.get("id") is None:
            entry["id"] = next(new_ids)
        elif str(entry["id"]) in used_ids:
            entry["source_id"], entry["id"] = entry["id"], next(new_ids)
        used_ids.add(str(entry["id"]))


def _create_annotation(item: OutputObject, category_id: Any, size: Size) -> Entry:
    attributes = dict(item.annotation.source.attributes or {})
    entry = {"category_id": category_id, "iscrowd": int(bool(attributes.pop("iscrowd", False))), "segmentation": []}
    entry |= {"attributes": attributes} if attributes else {}
    x0, y0, x1, y1 = item.annotation.box
    entry |= {"bbox": _convert_to_bbox(item), "area": round(abs((x1 - x0) * (y1 - y0)), 3)}
    if item.annotation.parts:
        _set_segmentation(entry, item, size)
    return entry


def _update_annotation(entry: Entry, item: OutputObject, category_id: Any, size: Size) -> None:
    """Fields that we do not know are kept."""
    source = item.annotation.source
    if source.is_model_labelled or source.mark is not Mark.NONE:
        for key in marks.KEYS:
            entry.pop(key, None)
    created = _create_annotation(item, category_id, size)
    if not source.is_changed and len(source.indices) == 1:
        kept = {key: entry[key] for key in ("category_id", "iscrowd") if key in entry}
        is_box_kept = entry.get("bbox") and not source.is_model_labelled
        created |= kept | ({"bbox": entry["bbox"]} if is_box_kept or source.mark is Mark.MODEL else {})
    elif "rotation" in created.get("attributes", ()):
        created["attributes"]["rotation"] = 0  # The new `bbox` already encloses the rotated box.
    entry |= created


def _convert_to_bbox(item: OutputObject) -> list[float]:
    x0, y0, x1, y1 = item.annotation.box
    return [round(value, 3) for value in (min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0))]


def _set_segmentation(entry: Entry, item: OutputObject, size: Size) -> None:
    parts: Sequence[Shape] = item.annotation.parts
    patch = outlines.rasterize_parts(parts, size)
    polygons = [part for part in parts if isinstance(part, Polygon) and len(part.points) >= 3]
    if len(polygons) == len(parts):
        entry["segmentation"] = [polygon.to_coordinates() for polygon in polygons]
    else:
        counts = patch.encode_image_rle(size)
        entry["segmentation"] = {"size": list(size), "counts": counts.decode()}
        parts = [Bitmap.from_patch(patch)]
    entry["area"] = int(patch.pixels.sum())
    entry |= item.create_mark(parts)
