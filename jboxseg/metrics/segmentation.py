"""IoU, boundary F and box spill."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from jboxseg.structures.classes import IGNORE, Classes

BOUNDARY_TOLERANCE = 0.003
"""Boundaries match within this fraction of the image's diagonal, and at least one pixel."""


class Counts(NamedTuple):
    """int64 counts of one image or, added up, of many."""

    confusion: np.ndarray
    """`[K, K]`: true label by predicted label."""
    boundary: np.ndarray
    """`[K, 4]`: predicted boundary pixels that match, all predicted, true ones that match, all true."""
    spill: np.ndarray
    """`[2]`: of the true background inside boxes, the pixels predicted as an object, and all of them."""


def sum_counts(parts: Iterable[Counts | None]) -> Counts | None:
    """The sum, or None if nothing was counted."""
    result = None
    for part in filter(None, parts):
        result = Counts(*map(np.add, result, part)) if result else part
    return result


def compute_box_mask(corners: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres lie in any of the boxes."""
    covered = np.zeros(size, bool)
    for x0, y0, x1, y1 in np.ceil(corners - 0.5).clip(0).astype(int):
        covered[y0:y1, x0:x1] = True
    return covered


def _find_boundary(labels: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that have a 4-neighbour with another label, and their labels. Ignored pixels make no boundary."""
    edge = np.zeros(labels.shape, bool)
    for e, m, v in ((edge, labels, valid), (edge.T, labels.T, valid.T)):
        differs = (m[1:] != m[:-1]) & v[1:] & v[:-1]
        e[1:] |= differs
        e[:-1] |= differs
    points = np.flatnonzero(edge)
    return np.column_stack(np.divmod(points, labels.shape[1])), labels.ravel()[points]


def _count_matches(points: np.ndarray, others: np.ndarray, tolerance: float) -> int:
    return int(np.isfinite(KDTree(others).query(points, distance_upper_bound=tolerance + 1e-6)[0]).sum())


def count_pixels(predicted: np.ndarray, truth: np.ndarray, corners: np.ndarray, classes: Classes) -> Counts:
    """Counts one image. `corners` are its true boxes, and `predicted` holds no `IGNORE`."""
    label_count = len(classes.boxed)
    valid = truth != IGNORE
    pairs = truth.astype(np.uint16) * np.uint16(label_count) + predicted
    confusion = np.bincount(pairs[valid], minlength=label_count * label_count).reshape(label_count, label_count)

    tolerance = max(1.0, BOUNDARY_TOLERANCE * math.hypot(*truth.shape))
    (predicted_points, predicted_labels), (true_points, true_labels) = (
        _find_boundary(predicted, valid),
        _find_boundary(truth, valid),
    )
    boundary = np.zeros((label_count, 4), np.int64)
    for label in np.setdiff1d(np.union1d(predicted_labels, true_labels), 0):
        a, b = predicted_points[predicted_labels == label], true_points[true_labels == label]
        boundary[label] = _count_matches(a, b, tolerance), len(a), _count_matches(b, a, tolerance), len(b)

    in_boxes = np.bincount(
        pairs[valid & compute_box_mask(corners, truth.shape)], minlength=label_count * label_count
    ).reshape(label_count, label_count)
    boxed = np.array(classes.boxed)
    return Counts(confusion, boundary, np.array([in_boxes[~boxed][:, boxed].sum(), in_boxes[~boxed].sum()]))


def compute_scores(counts: Counts | None, classes: Classes) -> dict[str, Any]:
    """The scores of `results.json`, as fractions. A class that the truth lacks has None, and is in no mean."""
    if counts is None:
        label_count = len(classes.boxed)
        counts = Counts(
            np.zeros((label_count, label_count), np.int64), np.zeros((label_count, 4), np.int64), np.zeros(2, np.int64)
        )
    true, predicted, intersection = counts.confusion.sum(1), counts.confusion.sum(0), counts.confusion.diagonal()
    iou = [float(h / (t + p - h)) if t else None for h, t, p in zip(intersection, true, predicted, strict=True)]
    f_scores = [_compute_f_score(*row) for row in counts.boundary.tolist() if row[3]]
    present = [value for value in iou if value is not None]
    return {
        "miou": float(np.mean(present)) if present else None,
        "iou": dict(zip(classes.names_with_background, iou, strict=True)),
        "boundary_f": float(np.mean(f_scores)) if f_scores else None,
        "box_spill": float(counts.spill[0] / counts.spill[1]) if counts.spill[1] else None,
        "scored_pixels": int(true.sum()),
    }


def _compute_f_score(matched_predicted: int, predicted: int, matched_true: int, true: int) -> float:
    precision, recall = matched_predicted / max(predicted, 1), matched_true / true
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
