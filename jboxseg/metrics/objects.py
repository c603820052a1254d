"""Scores of single objects' masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jboxseg.structures.shapes import Patch


def compute_patch_iou(first: Patch, second: Patch) -> float:
    height, width = first.pixels.shape
    relative = Patch(second.left - first.left, second.top - first.top, second.pixels).clip_to_size((height, width))
    intersection = np.count_nonzero(first.pixels[relative.window] & relative.pixels) if relative.pixels.size else 0
    union = int(np.count_nonzero(first.pixels) + np.count_nonzero(second.pixels) - intersection)
    return float(intersection / max(union, 1))


def summarize_objects(ious: Sequence[float], scores: Sequence[float]) -> dict[str, Any]:
    """Returns the mean IoU, and how many objects under 0.5 IoU there are in all and in the worst-scored fifth."""
    is_failure = np.array(ious)[np.argsort(scores, kind="stable")] < 0.5
    return {
        "object_iou": float(np.mean(ious)) if len(ious) else None,
        "objects": len(ious),
        "failures": int(is_failure.sum()),
        "failures_in_worst_fifth": int(is_failure[: round(len(ious) / 5)].sum()),
    }
