"""The difference between an image's objects and a corrected copy of them.

Only this difference is kept, so an object that nobody touched loses nothing to the format that carried it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jboxseg.formats import grouping, marks, outlines, reencoding
from jboxseg.formats.history import MaskVersion
from jboxseg.formats.reencoding import Match
from jboxseg.structures.annotations import ImageSource, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Box, Polygon, Shape

_PAIRING_PASSES = ((0.9, True), (0.9, False), (grouping.MIN_OUTLINE_IOU, True), (0.5, False), (0.1, True))
"""The minimum box IoU of each pass, and whether the classes must be equal. Ids cannot pair: tools renumber them."""
_MIN_REPLAY_IOU = 0.7
"""A stored edit applies to an object whose box the user's export has changed by no more than this."""
_MIN_DUPLICATE_IOU = 0.95
"""An added object is not added again if the user's export has gained it since."""
_MAX_ROUNDING_ERROR = 1.0


class Original(NamedTuple):
    """Identifies the object that an edit applies to."""

    name: str
    box: Box
    outline_digest: str

    @staticmethod
    def from_object(item: ObjectAnnotation) -> "Original":
        return Original(item.name, item.box, marks.compute_outline_digest(item.parts) if item.parts else "")


class Edit(NamedTuple):
    original: Original | None
    """None adds an object."""
    replacement: ObjectAnnotation | None
    """None deletes the object. Without `parts`, the object keeps its outline."""


def find_edits(
    current: Sequence[ObjectAnnotation], corrected: Sequence[ObjectAnnotation], size: Size, written: MaskVersion | None
) -> list[Edit]:
    """`written` is the latest output for the image. An object that it lacks was never shown, so it is not deleted."""
    corrected = [item for item in corrected if item.parts or _has_area(item.box)]
    pairs = _pair_objects(corrected, current)
    edits = []
    for index, item in enumerate(corrected):
        if index in pairs:
            if replacement := _find_replacement(current[pairs[index]], item, size):
                edits.append(Edit(Original.from_object(current[pairs[index]]), replacement))
        elif not item.source.is_outdated:
            edits.append(Edit(None, item._replace(source=ObjectSource(attributes=_select_attributes(item) or None))))
    if written:
        mask_boxes, own_boxes = {mask.box for mask in written.masks}, set(written.own_boxes)
        # A copy of an older output lacks the objects that have been added since.
        is_outdated = any(item.source.is_outdated for item in corrected)
        for row in sorted(set(range(len(current))) - set(pairs.values())):
            item = current[row]
            was_written = item.box in (own_boxes if item.parts else mask_boxes)
            if was_written and not (is_outdated and item.source.is_changed and not item.source.drawn_box):
                edits.append(Edit(Original.from_object(item), None))
    return edits


def apply_edits(table: ObjectTable, edits: Sequence[Edit]) -> ObjectTable:
    """`table` is in pixels. An outline that the user's export has gained or changed since has priority over an edit."""
    objects = table.to_objects()
    originals = [(index, edit.original) for index, edit in enumerate(edits) if edit.original]
    pairs = grouping.match_boxes(
        [original.box for _, original in originals],
        [item.box for item in objects],
        _MIN_REPLAY_IOU,
        lambda index, row: originals[index][1].name == objects[row].name,
    )
    rows = {originals[index][0]: row for index, row in pairs.items()}
    results: list[ObjectAnnotation | None] = list(objects)
    added = []
    for index, (original, replacement) in enumerate(edits):
        if original and index in rows:
            item = objects[rows[index]]
            if Original.from_object(item).outline_digest in ("", original.outline_digest):
                results[rows[index]] = replacement and _replace_object(item, replacement)
        elif replacement and (replacement.parts or not original):
            source = replacement.source._replace(is_changed=True, is_corrected=bool(replacement.parts))
            added.append(replacement._replace(source=source))
    kept = [item for item in results if item]
    duplicates = grouping.match_boxes(
        [item.box for item in added],
        [item.box for item in kept],
        _MIN_DUPLICATE_IOU,
        lambda a, b: added[a].name == kept[b].name,
    )
    deleted = [i for item, result in zip(objects, results, strict=True) if not result for i in item.source.indices]
    origin = table.image_source or ImageSource("", "")
    table = table._replace(image_source=origin._replace(deleted_indices=(*origin.deleted_indices, *deleted)))
    return table.replace_objects(kept + [item for index, item in enumerate(added) if index not in duplicates])


def _replace_object(item: ObjectAnnotation, replacement: ObjectAnnotation) -> ObjectAnnotation:
    source = item.source._replace(
        attributes=replacement.source.attributes,
        is_changed=True,
        is_corrected=item.source.is_corrected or bool(replacement.parts),
        drawn_box=item.source.drawn_box or (None if item.source.is_changed else item.box),
    )
    return replacement._replace(parts=replacement.parts or item.parts, layer=item.layer, source=source)


def _pair_objects(corrected: Sequence[ObjectAnnotation], current: Sequence[ObjectAnnotation]) -> dict[int, int]:
    pairs: dict[int, int] = {}
    for min_iou, is_same_class in _PAIRING_PASSES:
        first = [index for index in range(len(corrected)) if index not in pairs]
        second = sorted(set(range(len(current))) - set(pairs.values()))
        found = _match_subsets([corrected[i] for i in first], [current[i] for i in second], min_iou, is_same_class)
        pairs |= {first[a]: second[b] for a, b in found.items()}
    return pairs


def _match_subsets(
    first: Sequence[ObjectAnnotation], second: Sequence[ObjectAnnotation], min_iou: float, is_same_class: bool
) -> dict[int, int]:
    """An older copy of a corrected object has the box from before the correction."""
    boxes = [item.box for item in first], [item.box for item in second]
    pairs = grouping.match_boxes(*boxes, min_iou, lambda a, b: not is_same_class or first[a].name == second[b].name)
    if is_same_class and not pairs.keys() >= set(range(len(first))):
        used = set(pairs.values())
        first_boxes, second_boxes = ([item.source.drawn_box or item.box for item in each] for each in (first, second))
        pairs |= grouping.match_boxes(
            first_boxes,
            second_boxes,
            min_iou,
            lambda a, b: a not in pairs and b not in used and first[a].name == second[b].name,
        )
    return pairs


def _find_replacement(item: ObjectAnnotation, corrected: ObjectAnnotation, size: Size) -> ObjectAnnotation | None:
    """Returns None if `corrected` says nothing new about `item`."""
    attributes = dict(item.source.attributes or {})
    changed = {
        name: value
        for name, value in _select_attributes(corrected).items()
        if _format_value(value) != _format_value(attributes.get(name))
    }
    attributes |= changed
    result = item._replace(parts=(), source=ObjectSource(attributes=attributes or None))
    if not corrected.source.is_outdated:
        result = result._replace(name=corrected.name)
        if corrected.parts and not _is_same_outline(item.parts, corrected.parts, size):
            box = ObjectAnnotation.from_shapes(item.name, corrected.parts).box
            result = result._replace(box=box, parts=corrected.parts, loose=attributes.get("iscrowd") is True)
        elif not (item.parts or corrected.parts or _is_same_box(item.box, corrected.box, size)):
            result = result._replace(box=corrected.box)
    return result if changed or result.parts or (result.name, result.box) != (item.name, item.box) else None


def _select_attributes(item: ObjectAnnotation) -> Mapping[str, Any]:
    return {
        key: value for key, value in (item.source.attributes or {}).items() if key not in (marks.FLAGGED, "rotation")
    }


def _format_value(value: Any) -> str:
    """CVAT stores every value as text, and adds the attributes that are not set."""
    text = re.sub(r"^(-?\d+)\.0*$", r"\1", value if isinstance(value, str) else json.dumps(value))
    return "" if text.lower() in ("false", "null") else "true" if text.lower() == "true" else text


def _is_same_outline(own: Sequence[Shape], corrected: Sequence[Shape], size: Size) -> bool:
    if not own:
        return False
    match = reencoding.compare_outline(corrected, outlines.rasterize_parts(own, size), size)
    first, second = ([part.points for part in parts if isinstance(part, Polygon)] for parts in (own, corrected))
    if match is not Match.EXACT and len(first) == len(second) == len(own) == len(corrected):
        pairs = zip(first, second, strict=True)
        return all(a.shape == b.shape and np.abs(a - b).max() < _MAX_ROUNDING_ERROR for a, b in pairs)
    return match in (Match.EXACT, Match.APPROXIMATE) or (match is Match.FILLED and bool(second))


def _is_same_box(first: Box, second: Box, size: Size) -> bool:
    corners = np.sort(np.reshape([first, second], (2, 2, 2)), axis=1).clip(0, size[::-1])
    return bool(np.abs(corners[0] - corners[1]).max() < _MAX_ROUNDING_ERROR)


def _has_area(box: Box) -> bool:
    return box[0] != box[2] and box[1] != box[3]
