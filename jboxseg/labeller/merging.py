"""Converts the networks' logits to masks and scores: each box alone, and then against its neighbours."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, special

from jboxseg.labeller.crops import Window, sample_window
from jboxseg.labeller.networks import LogitMap
from jboxseg.structures.shapes import Patch

_MIN_PEAK_LOGIT = 0.5
_MAX_LOGIT_OFFSET = 4.0
_GATE_TEMPERATURE = 0.1
"""A network's weight for a box is multiplied by `exp(predicted IoU / _GATE_TEMPERATURE)`."""
_BORDER_FRACTION = 0.1
_MAX_CONTESTED_FRACTION = 0.3
"""Two masks that share more than this fraction of the smaller one are nested or duplicate, and both keep the pixels."""
_MAX_SCORED_SIDE = 1024
"""The score of a longer box is computed on a subsample of its pixels."""
_QUANTIZATION = 8
_CERTAIN = 127


class Candidate(NamedTuple):
    """An object's mask before overlaps are resolved."""

    confidence: Patch
    """int8 multiples of `1 / _QUANTIZATION` logits: positive inside the mask, and zero outside."""
    score: float


class _Components(NamedTuple):
    """The 8-connected components of a mask."""

    ids: np.ndarray
    areas: np.ndarray
    """Indexed by id. That of the background, id 0, is 0."""


def combine_logits(maps: Sequence[LogitMap], weights: Sequence[float], window: Window) -> Candidate:
    """Averages one box's `maps`, with `weights` shifted towards the more confident network. The mask is never empty.

    An adapted network fails on kinds of object that the masks lack, and predicts a low IoU for them.
    """
    predicted_ious = np.array([logit_map.predicted_iou for logit_map in maps])
    gated = np.multiply(weights, np.exp(predicted_ious / _GATE_TEMPERATURE))
    gated /= gated.sum()
    logits = functools.reduce(
        operator.iadd,
        (
            sample_window(weight * item.plane, item.region, window)
            for weight, item in zip(gated.tolist(), maps, strict=True)
        ),
    )
    # An object reaches all four sides of its box, so a mask that does not is too small.
    rows, columns = (max(1, round(_BORDER_FRACTION * side)) for side in logits.shape)
    border_logit = min(
        band.max() for band in (logits[:rows], logits[-rows:], logits[:, :columns], logits[:, -columns:])
    )
    sampled = logits[tuple(slice(None, None, math.ceil(side / _MAX_SCORED_SIDE)) for side in logits.shape)]
    score = (float(gated @ predicted_ious) + compute_expected_iou(special.expit(sampled))) / 2
    logits += np.clip(_MIN_PEAK_LOGIT - border_logit, 0, _MAX_LOGIT_OFFSET)
    logits += max(0, _MIN_PEAK_LOGIT - logits.max())
    logits *= _QUANTIZATION  # In place, since a box may cover a very large image.
    confidence = np.ceil(logits, out=logits).clip(0, _CERTAIN - 1, out=logits).astype(np.int8)
    return Candidate(Patch(window[1].start, window[0].start, confidence), score)


def compute_expected_iou(probability: np.ndarray) -> float:
    """The expected intersection over the expected union, of the thresholded mask and one drawn from `probability`."""
    mask = probability > 0.5
    return float(probability[mask].sum() / (np.maximum(probability, mask).sum() + 1e-6))


def resolve_overlaps(candidates: Sequence[Candidate], known_masks: Sequence[Patch] = ()) -> list[Patch]:
    """Returns each candidate's mask. Where two masks overlap slightly, the more confident one gets each pixel.

    `known_masks`, the user's own, win every such pixel.
    """
    patches = [candidate.confidence for candidate in candidates]
    patches += [mask._replace(pixels=mask.pixels * np.int8(_CERTAIN)) for mask in known_masks]
    starts = np.array([(patch.top, patch.left) for patch in patches]).reshape(-1, 2)
    stops = starts + np.array([patch.pixels.shape for patch in patches]).reshape(-1, 2)
    areas = [np.count_nonzero(patch.pixels) for patch in patches]
    get_components = functools.cache(lambda index: _find_components(patches[index].pixels))
    masks = []
    for index, patch in enumerate(patches[: len(candidates)]):
        mask = patch.pixels > 0
        lower, upper = np.maximum(starts, starts[index]), np.minimum(stops, stops[index])
        for other in np.flatnonzero((lower < upper).all(1)):
            own_window, other_window = (
                tuple(map(slice, lower[other] - starts[i], upper[other] - starts[i])) for i in (index, other)
            )
            own, rival = patch.pixels[own_window], patches[other].pixels[other_window]
            if np.count_nonzero(np.minimum(own, rival)) <= _MAX_CONTESTED_FRACTION * min(areas[index], areas[other]):
                mask[own_window] &= own > rival if other < index else own >= rival
            elif other != index and len((components := get_components(index)).areas) > 2:
                mask[own_window] &= ~_find_cut_parts(components, get_components(other), own_window, other_window)
        masks.append(patch._replace(pixels=mask if mask.any() else patch.pixels > 0))
    return masks


def _find_components(pixels: np.ndarray) -> _Components:
    ids, count = ndimage.label(pixels, np.ones((3, 3)))
    return _Components(ids, np.bincount(ids[ids > 0], minlength=count + 1))


def _find_cut_parts(own: _Components, other: _Components, own_window: Any, other_window: Any) -> np.ndarray:
    """Returns the pixels of `own_window` that are pieces of a neighbour, which this object's box cuts off.

    Such a piece is not the object's largest component. It is mostly within the neighbour's largest, and is smaller.
    """
    ids = own.ids[own_window]
    shared_areas = np.bincount(ids[other.ids[other_window] == other.areas.argmax()], minlength=len(own.areas))
    is_cut = (2 * shared_areas > own.areas) & (own.areas < other.areas.max())
    is_cut[[0, own.areas.argmax()]] = False
    return is_cut[ids]
