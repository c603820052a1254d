"""Chooses the weights of the adapted and the published network, on masks that adaptation has not seen."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from jboxseg.labeller import crops, merging
from jboxseg.labeller.networks import ContextNetwork, CropNetwork
from jboxseg.metrics.objects import compute_patch_iou
from jboxseg.structures.shapes import Patch

AUTOMATIC_WEIGHTS = (0.5, 0.0, 1.0)
"""The candidates for the published network's weight. The first is used if no masks are held out."""
_MAX_UNMASKED_CLASS_SHARE = 0.05
_MIN_LEAD = 0.015
"""A smaller lead in IoU leaves crops above plain SAM: adaptation is unfinished, and `merging` improves both scores."""
_MIN_STANDARD_DEVIATION = 0.03
"""Of an object's difference in IoU. With few objects, the sample's own value is often too small."""


class HeldOutImage(NamedTuple):
    image: Image.Image
    boxes: np.ndarray
    masks: list[Patch]


def measure_ious(
    crop_network: CropNetwork,
    context_network: ContextNetwork,
    held_out: Iterable[HeldOutImage],
    weights: Sequence[float],
) -> dict[float, list[float]]:
    """Returns each held-out object's IoU for each of `weights` of `context_network`."""
    ious: dict[float, list[float]] = {weight: [] for weight in weights}
    for image, boxes, masks in held_out:
        network_maps = (network.predict_logits(image, boxes) for network in (crop_network, context_network))
        for box, expected, *maps in zip(boxes, masks, *network_maps, strict=True):
            window = crops.compute_box_window(box, (image.height, image.width))
            for weight in weights:
                (actual,) = merging.resolve_overlaps([merging.combine_logits(maps, (1 - weight, weight), window)])
                ious[weight].append(compute_patch_iou(actual, expected))
    return ious


def list_candidate_weights(requested: float, labels: np.ndarray, masked_labels: np.ndarray) -> tuple[float, ...]:
    """Returns the weights to choose from, given `labeller.whole_image_weight` and the classes of all and masked boxes.

    Held-out masks are no evidence about classes that have no mask, so the whole-image pass stays if those are common.
    """
    if requested >= 0:
        return (requested,)
    is_covered = np.isin(labels, masked_labels, invert=True).mean() <= _MAX_UNMASKED_CLASS_SHARE
    return AUTOMATIC_WEIGHTS if is_covered else AUTOMATIC_WEIGHTS[:1]


def describe_ious(ious: Mapping[float, Sequence[float]]) -> str:
    return ", ".join(f"{100 * np.mean(ious[weight]):.1f} at whole_image_weight={weight}" for weight in sorted(ious))


def select_weight(ious: Mapping[float, Sequence[float]]) -> float:
    """Returns the whole-image weight, given the result of `measure_ious` for `AUTOMATIC_WEIGHTS`.

    The whole-image pass costs as much as 30 crops, so the weight is 0 unless it leads them by `_MIN_LEAD`.
    Otherwise it is the one whose gain over 0, less its standard error, is largest, if that is positive.
    """
    best = max(AUTOMATIC_WEIGHTS, key=lambda weight: bound_gain(ious[weight], ious[0]))
    return best if np.mean(ious[1]) - np.mean(ious[0]) > _MIN_LEAD and bound_gain(ious[best], ious[0]) > 0 else 0.0


def bound_gain(ious: Sequence[float], baseline_ious: Sequence[float]) -> float:
    """The mean gain in IoU over the same objects, less its standard error."""
    gains = np.subtract(ious, baseline_ious)
    return float(gains.mean() - max(gains.std(), _MIN_STANDARD_DEVIATION) / np.sqrt(len(gains)))
