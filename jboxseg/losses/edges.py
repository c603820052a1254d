"""STEAL's three losses (Acuna, Kar and Fidler, 2019). Edge maps are planes, `[..., classes, H, W]`."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.ops import boundaries
from jboxseg.ops.platform import materialize

Direction = tuple[Array, Array]


def edge_normals(edges: Array) -> Direction:
    """The normals of an edge map, true or predicted, as `boundaries.compute_ridge_normals` gives them."""
    return materialize(
        boundaries.compute_ridge_normals(materialize(boundaries.smooth_planes(edges.astype(jnp.float32), 2)))
    )


def balanced_cross_entropy(logits: Array, edges: Array, labelled: Array) -> Array:
    """`-β y log f - (1 - β)(1 - y) log(1 - f)`, with β the fraction of an image's pixels that are on no edge.

    Args:
        logits: the log odds of `f`, `[..., K, H, W]`. Classes are independent.
        edges: `y`, bool and of the same shape.
        labelled: bool `[..., H, W]`. Other pixels have no loss, and no part in β.

    Returns:
        The loss of each class and pixel.
    """
    chex.assert_equal_shape([logits, edges])
    chex.assert_shape(labelled, (*logits.shape[:-3], *logits.shape[-2:]))
    labelled = labelled[..., None, :, :]
    edge_count = (edges.any(-3, keepdims=True) & labelled).sum((-2, -1), keepdims=True)
    edge_fraction = edge_count / jnp.maximum(labelled.sum((-2, -1), keepdims=True), 1)
    loss = jnp.where(edges, 1 - edge_fraction, edge_fraction) * jax.nn.softplus(jnp.where(edges, -logits, logits))
    return jnp.where(labelled, loss, 0)


def nms_loss(strength: Array, normals: Direction, *, reach: int = 2, temperature: float = 0.1) -> Array:
    """The thinning layer: `-log softmax(f(p + t n) / τ)[t = 0]`, over `t` from `-reach` to `reach`.

    Args:
        strength: `f`, from 0 to 1.
        normals: `n`, from `edge_normals` of the labels.
        reach: samples on each side.
        temperature: τ.

    Returns:
        The loss that each pixel would have if it lay on a true edge.
    """
    samples = materialize(boundaries.sample_along_normals(strength, normals, reach))
    return jax.nn.logsumexp(jnp.stack([(sample - strength) / temperature for sample in samples]), 0)


def direction_loss(predicted: Direction, true: Direction) -> Array:
    """The angle between two normals, from 0 to π/2. Its gradient is finite where they agree, and where one is zero."""
    (a, b), (c, d) = ([part * jax.lax.rsqrt(x * x + y * y + 1e-6) for part in (x, y)] for x, y in (predicted, true))
    return jnp.arctan2(jnp.sqrt((a * d - b * c) ** 2 + 1e-4), a * c + b * d) / 2
