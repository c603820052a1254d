"""Decides which outlines of an export are untouched model-labelled masks, from their marks and from the history."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jboxseg.errors import FileError
from jboxseg.formats import grouping, reencoding
from jboxseg.formats.history import MaskHistory, MaskVersion, ModelMask
from jboxseg.formats.reencoding import Match
from jboxseg.io import images
from jboxseg.structures.annotations import ImageRecord, Mark, ObjectAnnotation
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Box, Polygon

_MIN_DERIVED_FRACTION = 0.5
"""An unmarked export derives from our output if this fraction of the outlines that overlap our masks match them.
In an independent annotation, some tiny or simple objects match by chance."""
_MIN_LOSSLESS_FRACTION = 0.8
"""A tool is lossless for a kind of shape if this fraction of the matches are exact. The others are then edits."""
_SEARCH_MARGIN = 2
_MAX_BOX_ERROR = 1.5


class _Candidate(NamedTuple):
    """Objects whose outlines together match a model-labelled mask. A tool may store each part as an object."""

    rows: list[int]
    mask: ModelMask
    match: Match
    is_polygon: bool
    is_latest: bool


class _Comparison(NamedTuple):
    objects: list[ObjectAnnotation]
    """In pixels."""
    candidates: list[_Candidate]
    counterparts: dict[int, ModelMask]
    """For each outline without a candidate, the mask that it replaces."""


def resolve_provenance(records: Sequence[ImageRecord], history: MaskHistory, is_derived: bool) -> list[ImageRecord]:
    """Reduces each model-labelled mask to its box, and sets `is_corrected` on each edited one.

    `is_derived` says that the export is known to derive from the output of `label`.
    """
    comparisons = {index: found for index, record in enumerate(records) if (found := _compare_record(record, history))}
    candidates = [candidate for found in comparisons.values() for candidate in found.candidates]
    counterpart_count = sum(len(found.counterparts) for found in comparisons.values())
    if not is_derived and len(candidates) < max(1, _MIN_DERIVED_FRACTION * (len(candidates) + counterpart_count)):
        comparisons = {}
    untouched_kinds = _select_untouched_kinds(candidates)
    resolved = []
    for index, record in enumerate(records):
        table = record.objects
        if table and index in comparisons:
            table = table._replace(fractions=False)
            table = table.replace_objects(_resolve_objects(comparisons[index], untouched_kinds))
        elif table and any(source.mark is not Mark.NONE for source in table.sources):
            table = table.replace_objects(map(_resolve_by_mark, table.to_objects()))
        resolved.append(dataclasses.replace(record, objects=table))
    return resolved


def _compare_record(record: ImageRecord, history: MaskHistory) -> _Comparison | None:
    if not (record.objects and any(record.objects.parts) and (versions := history.list_versions(record))):
        return None
    try:
        size = record.objects.size or images.read_size(record.image)
    except FileError:  # Decoding reports it.
        return None
    if not (versions := [version for version in versions if np.abs(np.subtract(version.size, size)).max() <= 1]):
        return None
    objects = record.objects.convert_to_pixels(size).to_objects()
    pending = {
        row: item for row, item in enumerate(objects) if _is_comparable(item, size) and item.source.mark != Mark.MANUAL
    }
    candidates = _find_candidates(pending, versions)
    matched_boxes = {candidate.mask.box for candidate in candidates}
    masks = list({mask.box: mask for v in versions for mask in v.masks if mask.box not in matched_boxes}.values())
    rows, boxes = list(pending), [item.box for item in pending.values()]
    pairs = grouping.match_boxes(boxes, [mask.box for mask in masks], grouping.MIN_OUTLINE_IOU)
    return _Comparison(objects, candidates, {rows[first]: masks[second] for first, second in pairs.items()})


def _is_comparable(item: ObjectAnnotation, size: Size) -> bool:
    """Decoding reports a polygon that is far outside its image."""
    return bool(item.parts) and bool((np.abs([part.compute_box() for part in item.parts]) <= 2 * max(size) + 2).all())


def _find_candidates(pending: dict[int, ObjectAnnotation], versions: Sequence[MaskVersion]) -> list[_Candidate]:
    """Removes the objects of each candidate from `pending`. Exact matches have priority, then later versions."""
    candidates = []
    rows = np.array(list(pending), int)
    corners = np.array([_compute_outline_box(item) for item in pending.values()]).reshape(-1, 2, 2)
    masks = [(mask, version) for version in reversed(versions) for mask in version.masks]
    latest_masks = set(versions[-1].masks)
    for is_exact in (True, False):
        remaining = []
        for mask, version in masks:
            if not pending:
                break
            low, high = np.reshape(mask.bitmap.compute_box(), (2, 2))
            is_inside = ((corners >= low - _SEARCH_MARGIN) & (corners <= high + _SEARCH_MARGIN)).all((1, 2))
            is_spanning = is_inside & (np.abs(corners - (low, high)) <= _SEARCH_MARGIN).all((1, 2))
            nearby = {row: pending[row] for row in rows[is_spanning if is_exact else is_inside] if row in pending}
            if found := nearby and _match_mask(mask, nearby, set(rows[is_spanning]), version.size, is_exact):
                members, match = found
                is_polygon = isinstance(pending[members[0]].parts[0], Polygon)
                candidates.append(_Candidate(members, mask, match, is_polygon, mask in latest_masks))
                for row in members:
                    del pending[row]
            else:
                remaining.append((mask, version))
        masks = remaining
    return candidates


def _match_mask(
    mask: ModelMask, nearby: dict[int, ObjectAnnotation], spanning_rows: set[int], size: Size, is_exact: bool
) -> tuple[list[int], Match] | None:
    reference = mask.bitmap.rasterize(size)
    groups = [[row] for row in sorted(nearby, key=lambda row: nearby[row].name != mask.name)]
    if not is_exact and len(nearby) > 1:
        pieces = [
            row
            for row, item in nearby.items()
            if item.name == mask.name
            and all(isinstance(p, Polygon) and reencoding.is_on_boundary(p.points, reference) for p in item.parts)
        ]
        duplicates = [row for row in pieces if row in spanning_rows][1:]
        groups.insert(0, [row for row in pieces if row not in duplicates])
    for group in filter(None, groups):
        match = reencoding.compare_outline([part for row in group for part in nearby[row].parts], reference, size)
        if match is Match.EXACT or (match is not Match.DIFFERENT and not is_exact):
            return group, match
    return None


def _select_untouched_kinds(candidates: Sequence[_Candidate]) -> set[tuple[Match, bool]]:
    """Returns the pairs of `match` and `is_polygon` that the tool's own conversion explains."""
    counts = collections.Counter((candidate.match, candidate.is_polygon) for candidate in candidates)
    kinds = set()
    for is_polygon in (False, True):
        exact_count, approximate_count = counts[Match.EXACT, is_polygon], counts[Match.APPROXIMATE, is_polygon]
        is_lossless = exact_count >= max(1, _MIN_LOSSLESS_FRACTION * (exact_count + approximate_count))
        keeps_holes = counts[Match.FILLED, is_polygon] and any(
            reencoding.has_holes(candidate.mask.bitmap.to_patch().pixels)
            for candidate in candidates
            if candidate.is_polygon == is_polygon and candidate.match is Match.EXACT
        )
        kinds.add((Match.EXACT, is_polygon))
        if not is_lossless:
            kinds.add((Match.APPROXIMATE, is_polygon))
        if not (keeps_holes and is_lossless):
            kinds.add((Match.FILLED, is_polygon))
    return kinds


def _resolve_objects(comparison: _Comparison, untouched_kinds: set[tuple[Match, bool]]) -> list[ObjectAnnotation]:
    objects = dict(enumerate(comparison.objects))
    resolved = {row: _mark_corrected(objects[row], mask.box) for row, mask in comparison.counterparts.items()}
    for candidate in comparison.candidates:
        item = grouping.join_outlines([objects[row] for row in candidate.rows])
        for row in candidate.rows[1:]:
            del objects[row]
        mask = candidate.mask
        if item.source.mark is Mark.MODEL or (candidate.match, candidate.is_polygon) in untouched_kinds:
            # A tool that stores no box of its own derives one from the outline.
            is_outline_box = _are_boxes_equal(item.box, _compute_outline_box(item))
            item = _reduce_to_box(item._replace(box=mask.box) if is_outline_box else item)
            is_outdated = not candidate.is_latest and item.name == mask.name and _are_boxes_equal(item.box, mask.box)
            resolved[candidate.rows[0]] = item._replace(source=item.source._replace(is_outdated=is_outdated))
        else:
            resolved[candidate.rows[0]] = _mark_corrected(item, mask.box)
    items = [
        resolved[row] if row in resolved and not _is_verified(item, resolved[row]) else _resolve_by_mark(item)
        for row, item in objects.items()
    ]
    return grouping.join_boxes_with_outlines(items, grouping.SAME_OBJECT_IOU)


def _is_verified(item: ObjectAnnotation, resolved: ObjectAnnotation) -> bool:
    """An intact mark is decisive, even if the history lacks the mask."""
    return item.source.mark is Mark.MODEL and bool(resolved.parts)


def _resolve_by_mark(item: ObjectAnnotation) -> ObjectAnnotation:
    if item.source.mark in (Mark.MODEL, Mark.UNVERIFIED):
        return _reduce_to_box(item)
    return item if item.source.mark is Mark.NONE else _mark_corrected(item, item.box)


def _reduce_to_box(item: ObjectAnnotation) -> ObjectAnnotation:
    source = item.source._replace(has_outline=False, is_model_labelled=True)
    return item._replace(box=source.drawn_box or item.box, parts=(), source=source)


def _mark_corrected(item: ObjectAnnotation, original_box: Box) -> ObjectAnnotation:
    """The entries of an edited mask are rewritten, since they may hold the score and the box of the model's."""
    source = item.source._replace(is_corrected=True, drawn_box=item.source.drawn_box or original_box)
    if source.mark in (Mark.STALE, Mark.UNVERIFIED):
        source = source._replace(is_changed=True)
    return item._replace(box=_compute_outline_box(item), source=source)


def _compute_outline_box(item: ObjectAnnotation) -> Box:
    return ObjectAnnotation.from_shapes(item.name, item.parts).box


def _are_boxes_equal(first: Box, second: Box) -> bool:
    return bool(np.abs(np.subtract(first, second)).max() <= _MAX_BOX_ERROR)
