"""Losses of the thesis that down-weight a box's label but never flip it (chapters 2.3, 4.3 and 5)."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.losses.plain import Terms, class_logits, compute_pixel_mean, fill_allowed_labels, partial_cross_entropy
from jboxseg.ops.boxes import accumulate_boxes, compute_box_spans
from jboxseg.structures.batch import Targets
from jboxseg.structures.statistics import Gaussian


def compute_centre_weight(targets: Targets, spread: float = 0.25) -> Array:
    """A Gaussian in each box, `[B, H, W]`: 1 at its centre, with a standard deviation of `spread` times its side.

    Where boxes overlap, the weights add up to at most 1.
    """
    chex.assert_rank([targets.boxes, targets.labels], 3)
    x0, y0, x1, y1 = jnp.unstack(targets.boxes[..., None], axis=2)

    def compute_gaussian(inside: Array, low: Array, high: Array) -> Array:
        offset = jnp.arange(inside.shape[-1])[None, None] + 0.5 - (low + high) / 2
        return inside * jnp.exp(-0.5 * (offset / (spread * jnp.maximum(high - low, 1e-3))) ** 2)

    rows, columns = compute_box_spans(targets.boxes, (targets.labels.shape[1], targets.labels.shape[2]))
    return jnp.minimum(
        accumulate_boxes(compute_gaussian(rows, y0, y1), compute_gaussian(columns, x0, x1), jnp.ones_like(x0))[..., 0],
        1,
    )


def faded_boxes(logits: Array, targets: Targets) -> Terms:
    """`filled_boxes`, weighted inside boxes by `compute_centre_weight` (section 4.3)."""
    loss = partial_cross_entropy(class_logits(logits), fill_allowed_labels(targets))
    return {"labels": compute_pixel_mean(jnp.where(targets.weak, compute_centre_weight(targets), 1) * loss, targets)}


def soft_bootstrap(logits: Array, targets: Targets, *, beta: float = 0.8) -> Terms:
    """Inside boxes, cross-entropy against `β·label + (1 - β)·prediction` (eq. 2.2; Reed et al., 2015).

    The gradient flows through the prediction in the target too. Without that the loss would only be scaled.
    """
    scores = class_logits(logits)
    entropy = -(jax.nn.softmax(scores) * jax.nn.log_softmax(scores)).sum(-1)
    loss = partial_cross_entropy(scores, fill_allowed_labels(targets))
    return {"labels": compute_pixel_mean(jnp.where(targets.weak, beta * loss + (1 - beta) * entropy, loss), targets)}


def gaussian_error(prediction: Gaussian, target: Array) -> Array:
    """`(y - μ)² / 2σ² + ½ log σ²` (eq. 5.3). All arguments and the result have one shape."""
    chex.assert_equal_shape([*prediction, target])
    return (target - prediction.mean) ** 2 / (2 * prediction.variance) + jnp.log(prediction.variance) / 2


def regression_uncertainty(
    prediction: Gaussian, targets: Targets, *, boxes_only: bool = True, floor: float = 0.1
) -> Terms:
    """Regresses one class's 0 or 1 label, with a learned variance on box-only images (chapter 5).

    Args:
        prediction: mean and variance, each `[..., H, W, 1]`.
        targets: the labels.
        boxes_only: use the variance inside boxes only. Elsewhere the loss is the squared error.
        floor: added to the variance. Without it the loss falls without bound as μ nears the box label.
    """
    chex.assert_shape(prediction, (*targets.labels.shape, 1))
    mean, variance = prediction.mean[..., 0], prediction.variance[..., 0] + floor
    target = (targets.labels == 1).astype(mean.dtype)
    uncertain = targets.weak if boxes_only else targets.weak | ~targets.has_mask[..., None, None]
    return {
        "labels": compute_pixel_mean((target - mean) ** 2, targets, ~uncertain),
        "boxes": compute_pixel_mean(gaussian_error(Gaussian(mean, variance), target), targets, uncertain),
    }
