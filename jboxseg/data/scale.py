"""Chooses the training scale, `data.max_side`, from the sizes of the objects."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jboxseg.data import examples
from jboxseg.data.dataset import DEFAULT_MAX_SIDE, Dataset
from jboxseg.data.examples import Example
from jboxseg.structures.classes import IGNORE

_MAX_THICKNESS = 192
"""A thicker object does not fit in a crop or an attention window, so the network would see only its texture."""
_MIN_THICKNESS = 4
"""A thinner object is hard to learn."""
_SMALL_PERCENTILE = 25
_MIN_BOX_AREA = 6
"""Smaller regions of a mask are usually annotation noise."""
_SAMPLE_SIZE = 100
_SOURCE_SAMPLE_SIZE = 16


def choose_max_side(data: Dataset) -> int:
    """Returns `DEFAULT_MAX_SIDE`, unless every class is too thick at that size, or any class is too small.

    `data` must be decoded at `DEFAULT_MAX_SIDE`.
    """
    side = max(_compute_preferred_side(data), _compute_min_side(data))
    longest_side = max((max(example.size) for example in data.train), default=0)
    return max(longest_side, DEFAULT_MAX_SIDE) if side >= longest_side else side


def _compute_preferred_side(data: Dataset) -> int:
    """Reduces the size only if masks show that every class is thick, since a thin object can have a large box."""
    sample = _sample_masked(data.train, _SAMPLE_SIZE)
    masks = (example.mask.load() for example in sample if example.mask)
    min_thickness = _compute_thickness(map(_measure_mask, masks), len(data.classes.names)).min()
    if min_thickness <= _MAX_THICKNESS:
        return DEFAULT_MAX_SIDE
    median_side = np.median([max(example.image.shape[:2]) for example in sample])
    return max(256, _round_up(median_side * _MAX_THICKNESS / min_thickness))


def _compute_min_side(data: Dataset) -> int:
    """The smallest size at which the small boxes of each class, and its masks, are `_MIN_THICKNESS` thick."""
    if not data.train:
        return 0
    sides = np.concatenate([e.boxes.corners[:, 2:] - e.boxes.corners[:, :2] for e in data.train])
    labels = np.concatenate([example.boxes.labels for example in data.train])
    image_sides = np.repeat([max(e.size) for e in data.train], [len(e.boxes.labels) for e in data.train])
    is_object = sides.prod(1) >= _MIN_BOX_AREA
    required_sides = image_sides[is_object] * np.minimum(1, _MIN_THICKNESS / sides[is_object].min(1))
    required = [
        np.percentile(required_sides[labels[is_object] == label], 100 - _SMALL_PERCENTILE)
        for label in np.unique(labels[is_object])
    ]
    if sample := _sample_masked([e for e in data.train if max(e.size) > DEFAULT_MAX_SIDE], _SOURCE_SAMPLE_SIZE):
        masks = (examples.load_full_mask(example, data.classes) for example in sample)
        thickness = _compute_thickness(map(_measure_mask, masks), len(data.classes.names))
        median_side = np.median([max(example.size) for example in sample])
        required += (median_side * np.minimum(1, _MIN_THICKNESS / thickness[thickness > 0])).tolist()
    return _round_up(max(required, default=0))


def _round_up(side: float) -> int:
    return math.ceil(side / 64) * 64


def _sample_masked(candidates: Sequence[Example], count: int) -> list[Example]:
    masked = [example for example in candidates if example.has_mask]
    return masked[:: max(1, math.ceil(len(masked) / count))]


def _measure_mask(mask: np.ndarray) -> np.ndarray:
    """`[2, 256]`: the area and the outline length of each label."""
    mask = np.pad(mask, 1)
    pairs = (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])
    outline = np.concatenate([side[a != b] for a, b in pairs for side in (a, b)])
    return np.stack([np.bincount(values, minlength=IGNORE + 1) for values in (mask.ravel(), outline)])


def _compute_thickness(measurements: Iterable[np.ndarray], class_count: int) -> np.ndarray:
    """Four times each class's area over its outline: a square's side, or twice a line's width. 0 if it is absent."""
    area, outline = sum(measurements, np.zeros((2, IGNORE + 1)))
    return (4 * area / np.maximum(outline, 1))[1 : class_count + 1]
