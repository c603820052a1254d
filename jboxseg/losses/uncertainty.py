"""Label uncertainty (Neven, 2019, chapters 6 and 7): learn where box labels are wrong, and flip them.

Inside boxes the loss has two terms. One trains only the variance, which rises where the mean disagrees
with the box. The other trains only the mean, against a label that is flipped where the variance is high.
"""

import math

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from jboxseg.losses.plain import (
    SPATIAL_AXES,
    Terms,
    class_logits,
    compute_pixel_mean,
    fill_allowed_labels,
    partial_cross_entropy,
)
from jboxseg.ops.platform import materialize, use_cpu_forms
from jboxseg.structures.batch import Targets
from jboxseg.structures.statistics import Gaussian

_MAX_UNROLLED_CLASSES = 24
"""With more classes, an expression for each one takes minutes and gigabytes to compile."""
_MIN_KEPT_FRACTION = 0.3


def probit_cross_entropy(logit: Gaussian, labels: Array) -> Array:
    """Binary cross-entropy of `sigmoid(μ / sqrt(1 + πσ²/8))`, which is close to `E[sigmoid(l)]` (eq. 6.5).

    All arguments and the result have one shape.
    """
    chex.assert_equal_shape([*logit, labels])
    return optax.sigmoid_binary_cross_entropy(logit.mean / jnp.sqrt(1 + math.pi * logit.variance / 8), labels)


def sampled_cross_entropy(logits: Gaussian, labels: Array, key: Array, *, samples: int) -> Array:
    """`-log mean_t softmax(μ + σ ε_t)[label]` with standard normal ε (eq. 7.6; Kendall and Gal, 2017).

    All pixels of a call share the draws, which come in pairs ±ε. Each pixel's estimate has the same
    expectation as with draws of its own, and no noise image is made. Samples are mapped in rematerialised
    chunks, so memory does not depend on their number.

    Args:
        logits: mean and variance, each `[..., K]`.
        labels: integers `[...]`.
        key: the source of ε.
        samples: how many draws to average.

    Returns:
        The loss of each pixel, `[...]`.
    """
    chex.assert_equal_shape(logits)
    chex.assert_shape(labels, logits.mean.shape[:-1])
    k = logits.mean.shape[-1]
    mean, deviation = materialize((jnp.moveaxis(logits.mean, -1, 0), jnp.moveaxis(jnp.sqrt(logits.variance), -1, 0)))

    def compute_likelihood(noise: Array) -> Array:
        if k > _MAX_UNROLLED_CLASSES:
            drawn_logits = jnp.moveaxis(mean + deviation * noise.reshape(k, *[1] * labels.ndim), 0, -1)
            return (jax.nn.softmax(drawn_logits) * jax.nn.one_hot(labels, k)).sum(-1)
        # Written class by class, the softmax is elementwise arithmetic, which XLA fuses into one pass.
        draws = [m + d * e for m, d, e in zip(mean, deviation, noise, strict=True)]
        label_logit = sum(jnp.where(labels == label, draw, 0) for label, draw in enumerate(draws))
        return jnp.reciprocal(sum(jnp.exp(jnp.minimum(draw - label_logit, 40)) for draw in draws))

    @jax.checkpoint
    def sum_likelihoods(noise: Array) -> Array:
        return jax.vmap(compute_likelihood)(noise).sum(0)

    half = jax.random.normal(key, (math.ceil(samples / 2), k))
    max_chunk = 1 if use_cpu_forms() else 8  # XLA cannot fuse the sum over a chunk on the CPU.
    chunk = max(size for size in range(1, max_chunk + 1) if samples % size == 0)
    noise = jnp.concatenate([half, -half])[:samples].reshape(-1, chunk, k)
    total, _ = jax.lax.scan(lambda t, n: (t + sum_likelihoods(n), None), jnp.zeros(labels.shape), noise)
    return -jnp.log(total / samples + 1e-30)


def flip_weight(variance: Array, *, threshold: float, blend: bool = False) -> Array:
    """How far each pixel's label is flipped, in [0, 1], from the largest of its variances `[..., K]`.

    A step at `threshold` or, with `blend`, `sigmoid(σ² - threshold)` (fig. 6.5). It carries no gradient.
    """
    excess = stop_gradient(variance).max(-1) - threshold
    return jax.nn.sigmoid(excess) if blend else (excess > 0).astype(excess.dtype)


def flipped_labels(mean: Array, targets: Targets, *, margin: float | None = 1.0) -> Array:
    """Returns the label `[..., H, W]` that each pixel gets if it is flipped.

    Args:
        mean: the mean logits, `[..., H, W, classes + 1]`, or `[..., H, W, 1]` for one class.
        targets: the labels.
        margin: as `method.margin`. A label changes only to an allowed label whose mean logit exceeds that of the box's
            label by `margin`. With several classes, one that would keep under 30% of its box pixels in an image keeps
            all of them, since a rare class is not yet learned when flipping starts.
            A negative value or `None` selects the thesis's rule: background for one class, else the most probable
            class (eq. 7.7). That rule erodes objects, because the variance also rises just inside their edges.
    """
    chex.assert_shape(mean, (..., None, None, None))
    chex.assert_shape(targets.labels, mean.shape[:-1])
    if margin is None or margin < 0:
        return jnp.zeros_like(targets.labels) if mean.shape[-1] == 1 else mean.argmax(-1)
    biased_logits = class_logits(mean) + margin * fill_allowed_labels(targets)
    labels = jnp.where(targets.allowed, biased_logits, -jnp.inf).argmax(-1)
    if mean.shape[-1] == 1:
        return labels
    boxed = fill_allowed_labels(targets) & targets.weak[..., None]
    kept = boxed & (labels == targets.labels)[..., None]
    is_class_lost = kept.sum(SPATIAL_AXES, keepdims=True) < _MIN_KEPT_FRACTION * boxed.sum(SPATIAL_AXES, keepdims=True)
    return jnp.where((boxed & is_class_lost).any(-1), targets.labels, labels)


def label_uncertainty(
    logits: Gaussian,
    targets: Targets,
    keys: Array,
    *,
    threshold: float = 2.5,
    blend: bool = False,
    margin: float | None = 1.0,
    samples: int = 8,
) -> Terms:
    """The thesis's loss (fig. 6.8). Mask images and pixels outside boxes get plain cross-entropy.

    Args:
        logits: mean and variance, each `[B, H, W, 1]` for one class and `[B, H, W, classes + 1]` for more.
        targets: the labels.
        keys: `[B]`, one random key for each image. One class needs no sampling and leaves them unused.
        threshold: see `flip_weight`.
        blend: see `flip_weight`.
        margin: see `flipped_labels`.
        samples: see `sampled_cross_entropy`.

    Returns:
        `labels`, with gradient on the mean alone, and `variance`, with gradient on the variance alone.
    """
    chex.assert_equal_shape(logits)
    chex.assert_rank(logits, 4)
    chex.assert_equal_shape_prefix([logits.mean, targets.labels], 3)
    fixed = Gaussian(stop_gradient(logits.mean), logits.variance)
    box_labels = jnp.where(targets.weak, targets.labels, 0)
    if logits.mean.shape[-1] == 1:
        variance_loss = probit_cross_entropy(fixed, box_labels[..., None].astype(jnp.float32))[..., 0]
    else:
        variance_loss = jax.vmap(lambda *row: sampled_cross_entropy(*row, samples=samples))(fixed, box_labels, keys)

    scores = class_logits(logits.mean)
    kept = partial_cross_entropy(scores, fill_allowed_labels(targets))
    flipped = partial_cross_entropy(
        scores, fill_allowed_labels(targets, flipped_labels(fixed.mean, targets, margin=margin))
    )
    weight = flip_weight(logits.variance, threshold=threshold, blend=blend)
    return {
        "labels": compute_pixel_mean(kept + weight * (flipped - kept), targets),
        "variance": compute_pixel_mean(variance_loss, targets, targets.weak),
    }
