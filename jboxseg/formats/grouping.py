"""Joins the shapes that describe one object: the members of a group, or a box and its outline."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from pycocotools import mask as coco_mask

from jboxseg.structures.annotations import Mark, ObjectAnnotation, ObjectSource
from jboxseg.structures.shapes import Box

SAME_OBJECT_IOU = 0.5
"""Without a common group, a box and an outline of one class are one object if their boxes reach this IoU."""
MIN_OUTLINE_IOU = 0.25
"""An outline from a later annotation job belongs to a box if their boxes reach this IoU."""


def match_boxes(
    first: Sequence[Box], second: Sequence[Box], min_iou: float, can_pair: Callable[[int, int], bool] | None = None
) -> dict[int, int]:
    """Pairs boxes greedily by IoU. Returns a map from indices of `first` to those of `second`."""
    if not (first and second):
        return {}
    corners = (np.array(boxes, float).reshape(-1, 2, 2) for boxes in (first, second))
    bboxes = [np.hstack([points.min(1), np.ptp(points, axis=1)]) for points in corners]
    ious = coco_mask.iou(*bboxes, [0] * len(second))
    pairs: dict[int, int] = {}
    matched = set()
    for row, column in sorted(np.argwhere(ious >= min_iou).tolist(), key=lambda pair: -ious[pair[0], pair[1]]):
        if row not in pairs and column not in matched and (can_pair is None or can_pair(row, column)):
            pairs[row] = column
            matched.add(column)
    return pairs


def match_objects(
    first: Sequence[ObjectAnnotation], second: Sequence[ObjectAnnotation], min_iou: float
) -> dict[int, int]:
    """`match_boxes` for objects of equal class. An outline is represented by the box that it was made from."""
    first_boxes, second_boxes = ([item.source.drawn_box or item.box for item in each] for each in (first, second))
    return match_boxes(first_boxes, second_boxes, min_iou, lambda row, column: first[row].name == second[column].name)


def join_boxes_with_outlines(objects: Sequence[ObjectAnnotation], min_iou: float) -> list[ObjectAnnotation]:
    """Merges each box with the outline, or the model-labelled mask, that was made from it."""
    has_mask = [bool(item.parts) or item.source.is_model_labelled for item in objects]
    boxes = [item for item, is_mask in zip(objects, has_mask, strict=True) if not is_mask]
    masks = [item for item, is_mask in zip(objects, has_mask, strict=True) if is_mask]
    if not (pairs := match_objects(masks, boxes, min_iou)):
        return list(objects)
    for mask_index, box_index in pairs.items():
        mask, box = masks[mask_index], boxes[box_index]
        source = _merge_sources(mask.source, [box, mask])._replace(drawn_box=box.box)
        is_user_outline = bool(mask.parts) and source.mark not in (Mark.MODEL, Mark.UNVERIFIED)
        kept = mask if is_user_outline else box._replace(parts=mask.parts, layer=mask.layer)
        masks[mask_index] = kept._replace(source=source)
    matched = set(pairs.values())
    return [box for index, box in enumerate(boxes) if index not in matched] + masks


def join_outlines(objects: Sequence[ObjectAnnotation]) -> ObjectAnnotation:
    """Returns one object with the parts of all `objects`."""
    first = objects[0]
    if len(objects) == 1:
        return first
    marks = {item.source.mark for item in objects}
    mark = marks.pop() if len(marks) == 1 else Mark.STALE
    parts = [part for item in objects for part in item.parts]
    joined = ObjectAnnotation.from_shapes(first.name, parts, first.loose, first.layer)
    return joined._replace(source=_merge_sources(first.source, objects)._replace(mark=mark))


def join_groups(members: Iterable[tuple[Hashable, ObjectAnnotation]]) -> list[ObjectAnnotation]:
    """Makes one object of the outlines of one class in one group. The group `None` joins nothing."""
    objects: list[ObjectAnnotation] = []
    groups: dict[tuple[Hashable, str], list[ObjectAnnotation]] = collections.defaultdict(list)
    for group_id, member in members:
        (objects if group_id is None else groups[group_id, member.name]).append(member)
    for group in groups.values():
        outlined, boxes = [item for item in group if item.parts], [item for item in group if not item.parts]
        if outlined and len(boxes) < 2:
            outlined = [join_outlines(outlined)]
        objects += join_boxes_with_outlines(boxes + outlined, min_iou=1e-6)
    return objects


def _merge_sources(base: ObjectSource, objects: Sequence[ObjectAnnotation]) -> ObjectSource:
    sources = [item.source for item in objects]
    return base._replace(
        indices=tuple(index for source in sources for index in source.indices),
        attributes={key: value for source in sources for key, value in (source.attributes or {}).items()} or None,
        id=next((source.id for source in sources if source.id is not None), None),
    )
