"""Cross-entropy, the Dice loss, and the two baselines that use only cross-entropy."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.structures.batch import Targets
from jboxseg.structures.classes import IGNORE
from jboxseg.structures.statistics import Mean

Terms = dict[str, Mean]
SPATIAL_AXES = (-3, -2)
"""Those of an array `[..., H, W, channels]`."""


def class_logits(outputs: Array) -> Array:
    """Logits for background and every class. A single output is one class's log odds against background."""
    xp = outputs.__array_namespace__()
    return xp.concatenate([xp.zeros_like(outputs), outputs], -1) if outputs.shape[-1] == 1 else outputs


def partial_cross_entropy(logits: Array, allowed: Array) -> Array:
    """`-log Σ softmax(logits)[allowed]`: cross-entropy against a set of labels (Cour et al., 2011).

    One allowed label gives the usual cross-entropy, and all of them give zero.

    Args:
        logits: `[..., K]`.
        allowed: bool `[..., K]`, with at least one label for each pixel.

    Returns:
        The loss of each pixel, `[...]`.
    """
    chex.assert_equal_shape([logits, allowed])
    chex.assert_type([logits, allowed], [float, bool])
    logits, allowed = jnp.moveaxis(logits, -1, 0), jnp.moveaxis(allowed, -1, 0)
    loss = jax.nn.logsumexp(logits, 0) - jax.nn.logsumexp(jnp.where(allowed, logits, -jnp.inf), 0)
    return jnp.where(allowed.all(0), 0, loss)


def fill_allowed_labels(targets: Targets, labels: Array | None = None) -> Array:
    """`targets.allowed`, narrowed inside boxes to the box's label, or to `labels`."""
    one_hot = jax.nn.one_hot(targets.labels if labels is None else labels, targets.allowed.shape[-1], dtype=bool)
    return jnp.where(targets.weak[..., None], one_hot, targets.allowed)


def _apply_weights(values: Array, weights: Array | None) -> Array:
    """Multiplies `[..., H, W]` or `[..., H, W, classes]` by `weights` `[..., H, W]`, if there are any."""
    if weights is None:
        return values
    return values * (weights if values.ndim == weights.ndim else weights[..., None])


def compute_pixel_mean(loss: Array, targets: Targets, where: Array | bool = True) -> Mean:
    """The weighted sum of `loss` over `where`, counted against all labelled pixels so that terms add up."""
    labelled = targets.labels != IGNORE
    return Mean(
        jnp.where(labelled & where, _apply_weights(loss, targets.weights), 0).sum(), labelled.sum(dtype=jnp.float32)
    )


def _find_certain_pixels(logits: Array, targets: Targets) -> Array:
    """bool `[..., H, W, classes]`: the pixels at which that class is the only allowed label."""
    chex.assert_shape(logits, (..., None, None, None))
    chex.assert_equal_shape([class_logits(logits), targets.allowed])
    return (targets.allowed & (targets.allowed.sum(-1, keepdims=True) == 1))[..., 1:]


def compute_dice(p: Array, y: Array, smoothing: float, weights: Array | None = None) -> Array:
    """The soft Dice coefficient of each channel of `[..., H, W, channels]`. `dice_loss` has the formula."""
    intersection, total = (_apply_weights(x, weights).sum(SPATIAL_AXES) for x in (p * y, p + y))
    return (2 * intersection + smoothing) / (total + smoothing)


def dice_loss(logits: Array, targets: Targets, *, smoothing: float = 100.0) -> Mean:
    """The soft Dice loss, `1 - (2 Σ p y + s) / (Σ p + Σ y + s)`, of each class in each image that contains it.

    `p` is the class's softmax probability, `y` its indicator and `s` the smoothing. The sums are over the pixels that
    are known to be, or known not to be, of the class. Cross-entropy weights a class by its area, so it learns small
    objects last. This loss weights classes equally, as mean IoU does.

    Args:
        logits: `[..., H, W, classes + 1]`, or `[..., H, W, 1]` for one class.
        targets: the labels, with the same leading axes. Only `allowed` is read, and `weights`, which weight each sum.
        smoothing: `s`, in pixels. It reduces the weight of an object of which few pixels are visible.

    Returns:
        The sum of the losses, and the number of (image, class) pairs that have a pixel with `y = 1`.

    References:
        Milletari, Navab and Ahmadi, "V-Net: Fully Convolutional Neural Networks for Volumetric Medical Image
        Segmentation", 2016. Their denominator squares `p` and `y`.
    """
    y = _find_certain_pixels(logits, targets)
    p = jnp.where(y | ~targets.allowed[..., 1:], jax.nn.softmax(class_logits(logits))[..., 1:], 0)
    dice = compute_dice(p, y, smoothing, targets.weights)
    is_present = y.any(SPATIAL_AXES)
    return Mean(jnp.where(is_present, 1 - dice, 0).sum(), is_present.sum(dtype=jnp.float32))


def recall(logits: Array, targets: Targets, *, smoothing: float = 100.0) -> Mean:
    """`-Σ y log p / (Σ y + s)`, for each class in each image that contains it. The notation is that of `dice_loss`.

    The gradient of `dice_loss` vanishes with a class's probability, so a rare class can stay suppressed for hundreds of
    steps. The gradient of this loss does not.
    """
    y = _find_certain_pixels(logits, targets)
    cross_entropy = jnp.where(y, -jax.nn.log_softmax(class_logits(logits))[..., 1:], 0)
    cross_entropy, area = (_apply_weights(x, targets.weights).sum(SPATIAL_AXES) for x in (cross_entropy, y))
    return Mean((cross_entropy / jnp.maximum(area + smoothing, 1)).sum(), (area > 0).sum(dtype=jnp.float32))


def masks_only(logits: Array, targets: Targets) -> Terms:
    """Cross-entropy on the images that have masks. `logits` is as in `dice_loss`."""
    masked = targets._replace(labels=jnp.where(targets.has_mask[..., None, None], targets.labels, IGNORE))
    return {"labels": compute_pixel_mean(partial_cross_entropy(class_logits(logits), targets.allowed), masked)}


def filled_boxes(logits: Array, targets: Targets) -> Terms:
    """Cross-entropy that gives every pixel of a box the box's label (thesis, chapter 4), in `dice_loss`'s shapes."""
    return {
        "labels": compute_pixel_mean(partial_cross_entropy(class_logits(logits), fill_allowed_labels(targets)), targets)
    }
