"""The `box_teacher` method: constraints from boxes, and pseudo-labels from a moving average of the model.

A class occurs nowhere outside its boxes, and an object touches all four sides of its box. The teacher labels the
pixels inside a box at which it is confident.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.losses.attenuated import compute_centre_weight
from jboxseg.losses.plain import Terms, class_logits, compute_pixel_mean, fill_allowed_labels, partial_cross_entropy
from jboxseg.ops.boxes import compute_box_spans
from jboxseg.ops.patches import shift
from jboxseg.structures.batch import Targets
from jboxseg.structures.statistics import Mean

_SHARPNESS = 4.0


def tightness(logits: Array, targets: Targets, *, slack: float = 0.05) -> Array:
    """Requires each row and column of a box to contain a pixel of its object (Hsu et al., 2019).

    A line's loss is its length times the cross-entropy of its largest log odds. The maximum is a soft one,
    `log Σ odds⁴ / 4`, so that it is a contraction with the box's indicator. Groups, boxes on mask images
    and lines that the crop has cut are excluded.

    Args:
        logits: `[B, H, W, classes + 1]`.
        targets: the boxes.
        slack: this fraction of the lines at each side is excluded too, since annotated boxes are loose.

    Returns:
        The sum over all lines.
    """
    chex.assert_rank([logits, targets.boxes], [4, 3])
    _, height, width, k = logits.shape
    log_p = jax.nn.log_softmax(logits)[..., 1:]
    odds = jnp.exp(_SHARPNESS * jnp.clip(log_p - jnp.log(1e-6 - jnp.expm1(log_p)), -15, 15))
    box_classes = jax.nn.one_hot(targets.classes - 1, k - 1)
    is_counted = (targets.classes > 0) & ~targets.loose & ~targets.has_mask[:, None]

    low, high = targets.boxes[..., :2], targets.boxes[..., 2:]
    rows, columns = compute_box_spans(targets.boxes, (height, width))
    inner = compute_box_spans(
        jnp.concatenate([low + slack * (high - low), high - slack * (high - low)], -1), (height, width)
    )
    is_uncropped = (low > -1) & (high < jnp.array([[[width, height]]]) + 1)

    total = jnp.zeros(())
    for axis, (along, contraction) in enumerate([(columns, "bhwk,bnwk->bnh"), (rows, "bhwk,bnhk->bnw")]):
        peak = jnp.log(jnp.einsum(contraction, odds, along[..., None] * box_classes[:, :, None]) + 1e-30) / _SHARPNESS
        weight = (is_counted & is_uncropped[..., axis]) * along.sum(-1)
        total += (weight[..., None] * inner[axis] * jax.nn.softplus(-peak)).sum()
    return total


def color_affinity(logits: Array, image: Array, targets: Targets, *, tolerance: float = 0.03) -> Array:
    """Penalizes different labels at nearby box pixels of similar colour (after BoxInst; Tian et al., 2021).

    It works at half size, on each pixel's eight neighbours two steps away. A pair's loss is `-log Σ p·q`.

    Args:
        logits: `[B, H, W, classes + 1]`.
        image: standardized colours, `[B, H, W, 3]`.
        targets: the boxes.
        tolerance: pairs count if their squared colour distance is under this.

    Returns:
        The sum over all pairs.
    """
    chex.assert_rank([logits, image, targets.weak], [4, 4, 3])

    def downsample(x: Array) -> Array:
        return (x[:, :-1:2, :-1:2] + x[:, 1::2, :-1:2] + x[:, :-1:2, 1::2] + x[:, 1::2, 1::2]) / 4

    p, color, weak = (
        jax.nn.softmax(downsample(logits)),
        downsample(image),
        targets.weak[:, :-1:2, :-1:2].astype(jnp.float32),
    )
    total = jnp.zeros(())
    for dy, dx in ((0, 2), (2, -2), (2, 0), (2, 2)):
        offset = {1: dy, 2: dx}
        similar = ((color - shift(color, offset, jnp.inf)) ** 2).sum(-1) < tolerance
        agreement = (p * shift(p, offset)).sum(-1)
        total += jnp.where(similar & (weak + shift(weak, offset) > 0), -jnp.log(agreement + 1e-6), 0).sum()
    return total


def box_teacher(
    logits: Array,
    teacher: Array,
    image: Array,
    targets: Targets,
    *,
    trust: Array | float = 1.0,
    prior: float = 0.5,
    confidence: float = 0.7,
    tightness_weight: float = 0.15,
    affinity_weight: float = 1.0,
) -> Terms:
    """Cross-entropy against the labels that masks and boxes allow, and four terms for the inside of boxes.

    Args:
        logits: `[B, H, W, classes + 1]`, or `[B, H, W, 1]` for one class.
        teacher: the teacher's logits for the same pixels. No gradient reaches them.
        image: see `color_affinity`.
        targets: the labels.
        trust: the weight of the teacher and of affinity. Raise it from 0 to 1 early in training. Until then the
            centre of each box replaces the teacher, which prevents a collapse to background.
        prior: log odds added to the box's label. The teacher does not see the box, which is evidence for it.
        confidence: the teacher labels a box pixel if its probability exceeds this, among the labels allowed there.
        tightness_weight: the weight of `tightness`.
        affinity_weight: the weight of `color_affinity`.
    """
    chex.assert_equal_shape([logits, teacher])
    scores, boxed = class_logits(logits), fill_allowed_labels(targets)
    biased_logits = class_logits(jax.lax.stop_gradient(teacher)) + prior * boxed
    probabilities = jax.nn.softmax(jnp.where(targets.allowed, biased_logits, -jnp.inf))
    teacher_loss = partial_cross_entropy(scores, fill_allowed_labels(targets, probabilities.argmax(-1)))
    centre_loss = compute_centre_weight(targets) * partial_cross_entropy(scores, boxed)
    labels = compute_pixel_mean(partial_cross_entropy(scores, targets.allowed), targets)
    return {
        "labels": labels,
        "centres": compute_pixel_mean((1 - trust) * centre_loss, targets, targets.weak),
        "teacher": compute_pixel_mean(
            trust * teacher_loss, targets, targets.weak & (probabilities.max(-1) > confidence)
        ),
        "tightness": Mean(tightness_weight * tightness(scores, targets), labels.count),
        "affinity": Mean(trust * affinity_weight * color_affinity(scores, image, targets), labels.count),
    }
