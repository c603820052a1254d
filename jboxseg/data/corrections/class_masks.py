"""Converts class masks to objects, since corrections apply to objects."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
from scipy import ndimage

from jboxseg.data import examples, masks, matching, objects
from jboxseg.formats import outlines
from jboxseg.formats.history import MaskVersion
from jboxseg.io import images
from jboxseg.structures.annotations import IGNORED, ImageRecord, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.classes import BACKGROUND, IGNORE, Classes
from jboxseg.structures.image_size import Size
from jboxseg.structures.masks import find_unique_values
from jboxseg.structures.shapes import Bitmap, Patch

_NEIGHBOURHOOD = np.ones((3, 3), bool)


def convert_mask_file(record: ImageRecord, size: Size, unboxed: Collection[str]) -> ObjectTable:
    """Returns the objects of `record`, in pixels, with their outlines from its mask file.

    The remaining pixels of each class, such as road, become one loose object below the others.
    """
    classes = _get_classes(record, unboxed)
    labels, instances = examples.read_labels(record, classes, size)
    regions = masks.find_regions(labels, instances, classes)
    if record.objects:
        table = record.objects.convert_to_pixels(size)
        boxes = objects.convert_to_boxes(table, size, classes)[0]
        items, owners = table.to_objects(), matching.assign_pixels(regions, boxes)
    else:
        table, boxes, owners = ObjectTable.from_objects([], record.image, size), regions.boxes, regions.ids
        rows = zip(boxes.labels.tolist(), boxes.corners.tolist(), boxes.loose.tolist(), strict=True)
        items = [ObjectAnnotation(classes.names[label - 1], tuple(box), loose=loose) for label, box, loose in rows]
    for row, window in enumerate(ndimage.find_objects(owners)):
        if window and not (item := items[boxes.indices[row]]).parts:
            bitmap = Bitmap.from_patch(Patch(window[1].start, window[0].start, owners[window] == row + 1))
            items[boxes.indices[row]] = item._replace(parts=(bitmap,))
    remaining = np.where(owners == 0, labels, 0)
    for label in np.setdiff1d(find_unique_values(remaining), 0).tolist():
        name = IGNORED if label == IGNORE else classes.names[label - 1]
        # Beside corrected outlines, the remaining pixels of a boxed class are those that the corrections removed.
        if name == IGNORED or name in unboxed or not record.has_corrections:
            item = ObjectAnnotation.from_shapes(name, [Bitmap.from_patch(Patch(0, 0, remaining == label))], True, -1)
            items.append(item._replace(source=ObjectSource(is_remainder=True)))
    return table.replace_objects(items)


def prefer_corrections(record: ImageRecord, unboxed: Collection[str]) -> ImageRecord:
    """A mask file has priority over an image's outlines, unless they hold corrections, which are newer."""
    if not (record.mask and record.has_corrections):
        return record
    table = convert_mask_file(record, images.read_size(record.image), unboxed)
    return dataclasses.replace(record, objects=table, mask=None)


def apply_class_mask(
    current: Sequence[ObjectAnnotation], edited: ImageRecord, written: MaskVersion, unboxed: Collection[str]
) -> list[ObjectAnnotation]:
    """Returns `current` as the class mask of `edited` shows it. Only the objects with changed pixels get outlines."""
    size, classes = written.size, _get_classes(edited, unboxed)
    labels = examples.read_labels(edited, classes, size)[0]
    labels_by_name = {name: label for label, name in enumerate(classes.names, 1) if name not in unboxed}
    model_masks = {(mask.name, mask.box): (mask.bitmap,) for mask in written.masks}
    patches = {
        row: outlines.rasterize_parts(item.parts or model_masks.get((item.name, item.box), ()), size)
        for row, item in enumerate(current)
    }
    # A pixel is unchanged if any object that covers it has its class, whichever of them was drawn on top.
    is_unchanged = labels == IGNORE
    for row, patch in patches.items():
        label = masks.map_names_to_labels(classes).get(current[row].name, 0)
        is_unchanged[patch.window] |= patch.pixels & (labels[patch.window] == label)
    patches = {row: p for row, p in patches.items() if current[row].name in labels_by_name and p.pixels.size}
    pieces = {row: [patch._replace(pixels=patch.pixels & is_unchanged[patch.window])] for row, patch in patches.items()}

    added = []
    for name, label in labels_by_name.items():
        owners = np.zeros(size, np.int32)
        for row in [row for row in patches if current[row].name == name]:
            owners[patches[row].window][pieces[row][0].pixels] = row + 1
        components, _ = ndimage.label((labels == label) & ~is_unchanged, _NEIGHBOURHOOD)
        for number, bounds in enumerate(ndimage.find_objects(components), 1):
            window = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in bounds)
            patch = Patch(window[1].start, window[0].start, components[window] == number)
            contacts = np.bincount(owners[window][ndimage.binary_dilation(patch.pixels, _NEIGHBOURHOOD)])[1:]
            if contacts.any():
                pieces[int(contacts.argmax())].append(patch)
            else:
                added.append(ObjectAnnotation.from_shapes(name, [Bitmap.from_patch(patch)]))

    results = []
    for row, item in enumerate(current):
        if row not in patches or (len(pieces[row]) == 1 and np.array_equal(pieces[row][0].pixels, patches[row].pixels)):
            results.append(item)
        elif (patch := outlines.unite_patches(pieces[row])).pixels.size:
            corrected = ObjectAnnotation.from_shapes(item.name, [Bitmap.from_patch(patch)])
            results.append(corrected._replace(source=ObjectSource(drawn_box=item.box)))
    return results + added


def _get_classes(record: ImageRecord, unboxed: Collection[str]) -> Classes:
    assert record.mask is not None
    names = tuple(name for name in dict.fromkeys(record.mask.legend.values()) if name not in (BACKGROUND, IGNORED))
    return Classes(names, tuple(name for name in names if name in unboxed))
