"""The fields that mark an outline as model-labelled or as corrected. All formats that can store them share the keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from jboxseg.io.cache import compute_digest
from jboxseg.structures.annotations import Mark, ObjectAnnotation
from jboxseg.structures.shapes import Bitmap, Shape

KEYS = ("score", "source", "mask_digest")
MODEL_SOURCE, MANUAL_SOURCE = "auto", "manual"
"""The values of `source`, as CVAT defines them."""
FLAGGED = "flagged"
"""The attribute of the objects to correct in a correction job."""


def compute_outline_digest(parts: Sequence[Shape]) -> str:
    """Returns a digest that changes when the outline is edited, and not when a bitmap is encoded another way."""
    content = []
    for part in parts:
        if isinstance(part, Bitmap):
            content.append(repr(part.trim_margins().to_json()).encode())
        else:
            content.append(part.points.astype("<f4").tobytes())
    return compute_digest(*content)[:16]


def create_mark(parts: Sequence[Shape], score: float | None, is_corrected: bool) -> dict[str, Any]:
    """Returns the fields for an outline that is written as `parts`. The user's original outlines have none."""
    if score is not None:
        return {"score": score, "source": MODEL_SOURCE, "mask_digest": compute_outline_digest(parts)}
    return {"source": MANUAL_SOURCE, "mask_digest": compute_outline_digest(parts)} if is_corrected else {}


def read_mark(fields: Mapping[str, Any], parts: Sequence[Shape]) -> Mark:
    source, digest = fields.get("source"), fields.get("mask_digest")
    if not parts or digest is None:
        return Mark.UNVERIFIED if parts and source == MODEL_SOURCE else Mark.NONE
    is_intact = digest == compute_outline_digest(parts)
    if source == MODEL_SOURCE:
        return Mark.MODEL if is_intact else Mark.STALE
    return Mark.MANUAL if is_intact and source == MANUAL_SOURCE and "score" not in fields else Mark.NONE


def apply_mark(item: ObjectAnnotation, fields: Mapping[str, Any]) -> ObjectAnnotation:
    """Returns `item` with the mark in `fields`. A model-labelled mask gets the box that it was made from."""
    mark = read_mark(fields, item.parts)
    x0, y0, x1, y1 = map(float, fields["box"]) if mark is Mark.MODEL and "box" in fields else item.box
    return item._replace(box=(x0, y0, x1, y1), source=item.source._replace(mark=mark))
