"""Validates a record, and decodes it into the cache at the training scale."""

import dataclasses
import hashlib

import numpy as np

from jboxseg.data import duplicates, masks, matching, objects
from jboxseg.data.examples import Example, check_label_size, read_labels
from jboxseg.errors import FileError
from jboxseg.formats import mask_files
from jboxseg.io import cache, images
from jboxseg.io.cache import CachedArray, Metadata
from jboxseg.structures.annotations import ImageRecord, Problem
from jboxseg.structures.boxes import Boxes
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.masks import find_unique_values


def decode_example(
    record: ImageRecord, classes: Classes, max_side: int, intensity_max: int, instances: bool = False
) -> tuple[Example, list[Problem]]:
    """Returns the example and its non-fatal problems. Raises `FileError` if the record is unusable."""
    example, box_problems = _add_boxes(_decode_image(record, max_side, intensity_max), classes)
    example, mask_problems = _add_mask(example, classes)
    if instances and example.has_mask:
        example = dataclasses.replace(example, instances=_decode_instances(example, classes))
    if record.coarse:
        coarse_record = ImageRecord(record.name, record.image, record.split, record.coarse)
        coarse, _ = decode_example(coarse_record, classes, max_side, intensity_max, instances)
        coarse = dataclasses.replace(coarse, has_mask=False, is_coarse=True, ignored_corners=example.ignored_corners)
        example = dataclasses.replace(example, coarse=coarse)
    return example, box_problems + mask_problems


def read_intensity_peak(record: ImageRecord) -> int | None:
    """`images.read_intensity_peak`, cached. None for an unreadable file, which `decode_example` reports."""
    try:
        key = "peak", cache.get_file_signature(record.image)
        return cache.load_or_decode(key, lambda: (None, {"peak": images.read_intensity_peak(record.image)}))[1]["peak"]
    except FileError:
        return None


def _decode_image(record: ImageRecord, max_side: int, intensity_max: int) -> Example:
    def decode_pixels() -> tuple[np.ndarray, Metadata]:
        pixels, size = images.read_image(record.image, max_side, intensity_max)
        with record.image.open("rb") as file:
            file_digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        return pixels, {
            "size": size,
            "digest": cache.compute_digest(pixels.tobytes(), repr(size).encode()),
            "file_digest": file_digest,
            "thumbnail": duplicates.compute_thumbnail(pixels).hex(),
        }

    key = "image", cache.get_file_signature(record.image), max_side, intensity_max
    image, metadata = cache.load_or_decode(key, decode_pixels)
    assert image is not None
    height, width = metadata["size"]
    return Example(
        record,
        (height, width),
        image,
        metadata["digest"],
        Boxes.from_rows([]),
        file_digest=metadata["file_digest"],
        thumbnail=bytes.fromhex(metadata["thumbnail"]),
        intensity_max=intensity_max,
    )


def _add_boxes(example: Example, classes: Classes) -> tuple[Example, list[Problem]]:
    record, size = example.record, example.size
    if (table := record.objects) is None:
        return example, []
    declared_size = table.size or size
    if np.abs(np.subtract(declared_size, size)).max() > 1:
        check_label_size(table.file, declared_size, record.image, size)
    try:
        boxes, notes = objects.convert_to_boxes(table, size, classes)
    except FileError as error:
        raise FileError(error.file, f"for {record.image.name}, {error.message}") from error
    if declared_size != size:
        notes.append(f"its size {declared_size[1]}x{declared_size[0]} is off by one from {size[1]}x{size[0]}.")
    example = dataclasses.replace(example, boxes=boxes, ignored_corners=objects.find_ignored_boxes(table, size))
    return example, [Problem(table.file, f"for {record.image.name}, {note}", fatal=False) for note in notes]


def _add_mask(example: Example, classes: Classes) -> tuple[Example, list[Problem]]:
    record, table, boxes = example.record, example.record.objects, example.boxes
    has_mask = table is not None and objects.are_all_outlined(table, classes, record.has_outlines)
    if record.mask:
        file = str(record.mask.path)
    elif table and (has_mask or any(table.parts)):
        file = table.file
    else:
        return example, []

    mask, metadata = _decode_mask(example, classes)
    if table is None:
        boxes, has_mask = Boxes.from_rows(metadata["boxes"]), True
    elif record.mask:
        # An object whose class is not in the mask's legend has only its box.
        labels_by_name = masks.map_names_to_labels(classes)
        legend_labels = [labels_by_name.get(name, 0) for name in set(record.mask.legend.values())]
        boxes = boxes._replace(has_mask=np.isin(boxes.labels, legend_labels))
        has_mask = bool(boxes.has_mask.all())
    is_missing = boxes.has_mask & np.isin(boxes.indices, metadata["empty_indices"])
    notes = []
    if metadata["unboxed_labels"]:
        notes.append(f"has a mask but no box for: {_format_counts(metadata['unboxed_labels'], classes)}.")
    if is_missing.any():
        counts = _format_counts(boxes.labels[is_missing].tolist(), classes)
        notes.append(
            f"has a box but no mask pixels for: {counts} in {record.image.name}. Each stays a box, and is not scored."
        )
        has_mask = has_mask and not is_missing.all()
    example = dataclasses.replace(
        example,
        boxes=boxes._replace(has_mask=boxes.has_mask & ~is_missing),
        mask=mask,
        has_mask=has_mask,
        mask_digest=metadata["digest"],
        mask_labels=tuple(metadata["labels"]),
        missing_indices=tuple(boxes.indices[is_missing].tolist()),
        conflicting_indices=tuple(metadata["conflicting_indices"]),
    )
    return example, [Problem(file, note, fatal=False) for note in notes]


def _format_counts(labels: list[int], classes: Classes) -> str:
    unique_labels, counts = np.unique(labels, return_counts=True)
    return ", ".join(f"{count} {classes.names[label - 1]}" for label, count in zip(unique_labels, counts, strict=True))


def _decode_mask(example: Example, classes: Classes) -> tuple[CachedArray | None, Metadata]:
    record, size, boxes = example.record, example.size, example.boxes
    working_size = example.image.shape[0], example.image.shape[1]

    def decode_labels() -> tuple[np.ndarray, Metadata]:
        labels, instances = read_labels(record, classes, size)
        resized = images.resize_mask(labels, working_size)
        metadata = {
            "digest": cache.compute_digest(resized.tobytes()),
            "labels": np.setdiff1d(find_unique_values(labels), (0, IGNORE)).tolist(),
            "empty_indices": [],
            "unboxed_labels": [],
            "conflicting_indices": [],
        }
        if record.objects is None:
            metadata["boxes"] = masks.find_regions(labels, instances, classes).boxes.to_rows().tolist()
        elif record.mask is None:
            table = record.objects.convert_to_pixels(size)
            metadata["empty_indices"] = [
                index
                for index in boxes.indices[boxes.has_mask].tolist()
                if not objects.rasterize_object(table, index, size).pixels.any()
            ]
        else:
            regions = masks.find_regions(labels, instances, classes)
            owners = matching.assign_pixels(regions, boxes)
            is_empty = np.bincount(owners.ravel(), minlength=len(boxes.labels) + 1)[1:] == 0
            metadata["empty_indices"] = boxes.indices[is_empty].tolist()
            metadata["unboxed_labels"] = regions.boxes.labels[
                matching.find_unassigned_regions(regions, owners)
            ].tolist()
            conflicting_rows = matching.find_conflicting_boxes(labels, regions, owners, boxes)
            metadata["conflicting_indices"] = boxes.indices[conflicting_rows].tolist()
        return resized, metadata

    return cache.load_or_decode(("mask", get_label_signature(record), classes, size, working_size), decode_labels)


def _decode_instances(example: Example, classes: Classes) -> CachedArray | None:
    record, (height, width, _) = example.record, example.image.shape

    def decode_ids() -> tuple[np.ndarray, Metadata]:
        if file := record.mask:
            values = mask_files.read_mask_values(file.instances or file.path, file.colors and not file.instances)
            ids = np.searchsorted(find_unique_values(values), values).astype(np.uint16)
        else:
            assert record.objects is not None
            ids = objects.rasterize_objects(record.objects, example.size, classes, numbered=True)
        return images.resize_mask(ids, (height, width)), {}

    return cache.load_or_decode(("instances", get_label_signature(record), example.size, (height, width)), decode_ids)[
        0
    ]


def get_label_signature(record: ImageRecord) -> object:
    """A cache key that changes whenever the record's mask files or objects do."""
    file, table = record.mask, record.objects
    paths = [path for path in (file.path, file.instances) if path] if file else []
    return (
        file,
        [cache.get_file_signature(path) for path in paths],
        table and cache.compute_digest(*objects.serialize_for_digest(table)),
    )
