"""Reads the export of an annotation tool: selects the reader, and applies the checks that all formats share."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jboxseg import config
from jboxseg.errors import FileError, UserError
from jboxseg.formats import class_names, coco, cvat, label_studio, labelme, provenance, recognize, voc, yolo
from jboxseg.formats.paths import ImageIndex
from jboxseg.formats.reading import AnnotationCollector
from jboxseg.io import image_files, images
from jboxseg.structures.annotations import IGNORED, AnnotationSet, ImageRecord, Problem, normalize_class_name

READERS: dict[str, Callable[[Sequence[Path], AnnotationCollector], None]] = {
    "coco": coco.read_annotations,
    "cvat": cvat.read_annotations,
    "label_studio": label_studio.read_annotations,
    "labelme": labelme.read_annotations,
    "voc": voc.read_annotations,
    "yolo": yolo.read_annotations,
}
SUFFIXES = {*recognize.SUFFIXES.values(), *yolo.SUFFIXES}
_MIN_UNFINISHED_COUNT = 3
_MIN_UNFINISHED_TAIL = 8


def select_files(
    files: Sequence[Path],
    image_index: ImageIndex,
    format_name: str,
    remedy: str = "Choose with data.format or data.annotations",
) -> tuple[str, list[Path]]:
    """Returns the format and the files of the one export among `files`. The list is empty if there is none."""
    text_files = [file for file in files if file.suffix.lower() in yolo.SUFFIXES]
    if format_name == "yolo":
        return format_name, text_files
    if format_name != "auto" and [file.suffix.lower() for file in files] == [recognize.SUFFIXES[format_name]]:
        return format_name, list(files)
    siblings = set(files)
    groups = recognize.group_by_format(
        [file for file in files if not (file.name == "coco-polygons.json" and file.with_name("coco.json") in siblings)]
    )
    if format_name != "auto":
        return format_name, groups.get(format_name, [])
    if yolo.find_label_files(text_files, image_index):
        groups["yolo"] = text_files
    if len(groups) > 1:
        listing = " and ".join(f"{name} ({members[-1]})" for name, members in groups.items())
        raise UserError(f"There are annotations in {listing}. {remedy}.")
    return next(iter(groups.items()), ("", []))


def read_export(
    format_name: str,
    files: Sequence[Path],
    collector: AnnotationCollector,
    data_config: config.Data,
    is_corrections: bool = False,
) -> AnnotationSet:
    with collector.catch_errors(collector.image_index.root):
        READERS[format_name](files, collector)
    export = collector.annotations
    export.records = provenance.resolve_provenance(export.records, collector.history, is_corrections)
    tables = [record.objects for record in export.records if record.objects]
    used_names = sorted(set().union(*(table.names for table in tables)))
    export.problems += class_names.check_void(files[0], used_names, data_config)
    if void_names := {name for name in used_names if class_names.is_ignored_void(name, data_config)}:
        export.records = [_ignore_classes(record, void_names) for record in export.records]
        used_names = [name for name in used_names if name not in void_names]
    export.declared_classes = [*map(normalize_class_name, export.declared_classes), *used_names]
    export.classes = [name for name in export.declared_classes if name in used_names]
    if any(any(table.parts) for table in tables):
        export.records = [_drop_empty_objects(record, collector) for record in export.records]
    if count := sum(source.is_model_labelled for table in tables for source in table.sources):
        collector.add_warning(files[0], f"{count} model-labelled masks are not ground truth, and are read as boxes.")
    _report_rotated_images(export.records, collector)
    export.records = mark_outlined_records(export.records)
    return export


def mark_outlined_records(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Sets `has_outlines` where all objects of the image, or all objects of the export, have outlines."""
    outlines = [record.objects.parts if record.objects else () for record in records]
    is_fully_outlined = any(outlines) and all(map(all, outlines))
    return [
        dataclasses.replace(record, has_outlines=is_fully_outlined or (bool(parts) and all(parts)))
        for record, parts in zip(records, outlines, strict=True)
    ]


def _ignore_classes(record: ImageRecord, names: set[str]) -> ImageRecord:
    assert record.objects is not None
    renamed = tuple(IGNORED if name in names else name for name in record.objects.names)
    return dataclasses.replace(record, objects=record.objects._replace(names=renamed))


def _drop_empty_objects(record: ImageRecord, collector: AnnotationCollector) -> ImageRecord:
    """Drops objects with neither outline nor area, which would otherwise count as objects that have only a box."""
    table = record.objects
    assert table is not None
    is_empty = (table.corners[:, :2] == table.corners[:, 2:]).any(1) & ~np.array(list(map(bool, table.parts)), bool)
    is_empty &= np.isfinite(table.corners).all(1)  # Decoding reports the others.
    if not is_empty.any():
        return record
    collector.add_warning(Path(table.file), f"for {record.image.name}, {is_empty.sum()} empty objects were skipped.")
    objects = [item for item, is_dropped in zip(table.to_objects(), is_empty, strict=True) if not is_dropped]
    return dataclasses.replace(record, objects=table.replace_objects(objects))


def _report_rotated_images(records: Sequence[ImageRecord], collector: AnnotationCollector) -> None:
    """Warns about JPEGs with an EXIF orientation that a declared image size cannot confirm."""
    rotated = [record.image for record in records if _has_unconfirmed_orientation(record)]
    if rotated:
        collector.add_warning(
            rotated[0],
            f"{len(rotated)} images, such as this one, have an EXIF rotation. Their labels are assumed to be drawn "
            "on the upright image: verify that in the report of `jboxseg check`.",
        )


def _has_unconfirmed_orientation(record: ImageRecord) -> bool:
    if not (record.objects and record.objects.names and record.image.suffix.lower() in images.JPEG_SUFFIXES):
        return False
    try:
        with image_files.open_image(record.image) as image:
            is_size_decisive = record.objects.size is not None and image.width != image.height
            return image_files.get_orientation(image) in range(2, 5 if is_size_decisive else 9)
    except FileError:  # Decoding reports it.
        return False


def handle_empty_images(annotations: AnnotationSet, format_name: str, file: Path, policy: str) -> None:
    """Applies `data.empty_images` to the images that have neither objects nor a mask."""
    records = [record for record in annotations.records if record.objects is not None]
    empty = [record for record in records if _is_empty(record)]
    if policy == "skip":
        annotations.records = [record for record in annotations.records if not _is_empty(record)]
    # COCO and CVAT exports list every image of a task. In the other formats, a file or an entry records a decision.
    is_implicit = format_name in ("coco", "cvat") or any(r.objects and Path(r.objects.file).is_dir() for r in empty[:1])
    if policy != "auto" or not is_implicit or len(empty) == len(records):
        return
    tail_count = next(count for count, record in enumerate(reversed(records)) if not _is_empty(record))
    is_majority = len(empty) > len(records) / 2 and len(empty) >= _MIN_UNFINISHED_COUNT
    is_tail = tail_count >= max(_MIN_UNFINISHED_TAIL, len(records) / 5, 0.8 * len(empty))
    if is_majority or is_tail:
        message = (
            f"{len(empty)} of {len(records)} images have no objects, such as {empty[-1].image.name}. Set "
            "data.empty_images to skip if they are not labelled yet, or to background if they contain no objects."
        )
        annotations.problems.append(Problem(str(file), message))


def _is_empty(record: ImageRecord) -> bool:
    return record.objects is not None and not record.objects.names and record.mask is None
