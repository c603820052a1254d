"""Joins annotation sets of the same images: boxes, mask files, a second export's outlines, and coarse masks."""

import dataclasses
from pathlib import Path

from jboxseg.errors import FileError
from jboxseg.formats import exports, grouping
from jboxseg.io import images
from jboxseg.structures.annotations import IGNORED, AnnotationSet, ImageRecord, ObjectSource, ObjectTable, Problem
from jboxseg.structures.classes import BACKGROUND


def remove_duplicates(annotations: AnnotationSet) -> AnnotationSet:
    """Keeps each class name once, and reports images that are labelled twice or would share an output name."""
    for names in (annotations.classes, annotations.declared_classes):
        names[:] = [name for name in dict.fromkeys(names) if name not in (BACKGROUND, IGNORED)]
    by_name: dict[tuple[str, str], ImageRecord] = {}
    for record in annotations.records:
        first = by_name.setdefault((record.split, record.name), record)
        if first is record:
            continue
        if first.image != record.image:
            message = f"has the same name as {first.image}, so their masks would too. Rename one."
        elif not (first.objects or record.objects or (first.mask and record.mask)):
            # A ground-truth mask takes precedence over a model-labelled one.
            by_name[record.split, record.name] = first if first.mask else record
            continue
        else:
            files = f"{_get_label_file(first)} and {_get_label_file(record)}"
            message = f"is labelled twice, in {files}. Remove one, or choose with data.annotations."
        annotations.problems.append(Problem(str(record.image), message))
    annotations.records = list(by_name.values())

    by_image: dict[Path, ImageRecord] = {}
    for record in annotations.records:
        first = by_image.setdefault(record.image, record)
        if first is not record and _list_objects(first) != _list_objects(record):
            message = (
                f"has different labels in {_get_label_file(first)} ({first.split}) and {_get_label_file(record)} "
                f"({record.split}). Add the missing image of one split, or remove one entry."
            )
            annotations.problems.append(Problem(str(record.image), message))
    return annotations


def _get_label_file(record: ImageRecord) -> object:
    return record.objects.file if record.objects else record.mask and record.mask.path


def _list_objects(record: ImageRecord) -> object:
    return record.objects and sorted(zip(record.objects.names, record.objects.corners.tolist(), strict=True))


def join_masks(annotations: AnnotationSet, masks: AnnotationSet) -> AnnotationSet:
    """Adds mask files, without replacing those that `annotations` has. A class of `masks` alone has no boxes."""
    by_image = {record.image: record for record in masks.records}
    records = []
    for record in annotations.records:
        other = by_image.get(record.image, record)
        records.append(
            dataclasses.replace(record, mask=record.mask or other.mask, coarse=record.coarse or other.coarse)
        )
    joined = _join_sets(annotations, masks, records)
    if any(record.objects for record in annotations.records):
        joined.unboxed += [name for name in masks.classes if name not in annotations.classes]
    return joined


def join_outlines(annotations: AnnotationSet, second_export: AnnotationSet) -> AnnotationSet:
    """Gives boxes the outlines of a second export. An outline without a box becomes a new object."""
    outlined = [record for record in second_export.records if record.objects and any(record.objects.parts)]
    by_image = {record.image: record.objects for record in outlined}
    records, problems = [], []
    for record in annotations.records:
        try:
            if record.objects and (outlines := by_image.get(record.image)):
                record = dataclasses.replace(record, objects=_join_tables(record.objects, outlines, record.image))
        except FileError as error:
            problems.append(Problem(error.file, error.message))
        records.append(record)
    second_export = dataclasses.replace(second_export, records=outlined, problems=second_export.problems + problems)
    joined = _join_sets(annotations, second_export, records)
    joined.records = exports.mark_outlined_records(joined.records)
    return joined


def _join_tables(boxes: ObjectTable, outlines: ObjectTable, image: Path) -> ObjectTable:
    size = images.read_size(image)
    if outlines.size and max(abs(a - b) for a, b in zip(outlines.size, size, strict=True)) > 1:
        sizes = f"{outlines.size[1]}x{outlines.size[0]} pixels, but {image.name} is {size[1]}x{size[0]}"
        raise FileError(outlines.file, f"the labels are for {sizes}. Export both at one size.")
    boxes = boxes.convert_to_pixels(size)
    objects = boxes.to_objects()
    candidates = [item for item in outlines.convert_to_pixels(size).to_objects() if item.parts]
    pairs = grouping.match_objects(candidates, objects, grouping.MIN_OUTLINE_IOU)
    for index, outline in enumerate(candidates):
        source = ObjectSource(attributes=outline.source.attributes, is_corrected=outline.source.is_corrected)
        if index not in pairs:
            objects.append(outline._replace(source=source))
        elif not (box := objects[pairs[index]]).parts:
            attributes = {**(source.attributes or {}), **(box.source.attributes or {})} or None
            source = box.source._replace(attributes=attributes, is_corrected=source.is_corrected)
            objects[pairs[index]] = box._replace(parts=outline.parts, layer=outline.layer, source=source)
    return boxes.replace_objects(objects)


def _join_sets(first: AnnotationSet, second: AnnotationSet, records: list[ImageRecord]) -> AnnotationSet:
    """Returns a set of `records`, of the images that only `second` has, and of the classes and problems of both."""
    known_images = {record.image for record in records}
    joined = AnnotationSet(
        records + [record for record in second.records if record.image not in known_images],
        first.classes + second.classes,
        first.declared_classes + second.declared_classes,
        list(first.unboxed),
        first.problems + second.problems,
    )
    reported = set(joined.problems)
    previous_count = len(joined.problems)
    remove_duplicates(joined)
    joined.problems[previous_count:] = [item for item in joined.problems[previous_count:] if item not in reported]
    return joined


def join_coarse_masks(annotations: AnnotationSet, coarse: AnnotationSet, directory: Path) -> AnnotationSet:
    """Gives training images the masks of `data.rough`, and adds the images that have no other labels."""
    problems = annotations.problems + coarse.problems
    if unknown_names := [name for name in coarse.classes if name not in annotations.declared_classes]:
        message = f"has the class {unknown_names[0]!r}, which the other labels lack. Name its classes as they do."
        problems.append(Problem(str(directory), message))
    by_image = {
        record.image: dataclasses.replace(record, mask=None, coarse=record.mask or record.coarse)
        for record in coarse.records
        if record.split == "train"
    }
    records = []
    for record in annotations.records:
        other = by_image.pop(record.image, record)
        records.append(dataclasses.replace(record, coarse=other.coarse))
    return dataclasses.replace(annotations, records=records + list(by_image.values()), problems=problems)
