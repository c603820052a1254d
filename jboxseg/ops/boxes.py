"""Boxes to pixels, by contracting row and column indicators: no `[boxes, H, W]` array is allocated."""

import chex
import jax
import jax.numpy as jnp
from jax import Array


def compute_box_spans(boxes: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """Which rows `[B, n, H]` and columns `[B, n, W]` have their centres in each of `boxes` `[B, n, 4]`."""
    chex.assert_shape(boxes, (None, None, 4))
    chex.assert_type(boxes, jnp.float32)
    x0, y0, x1, y1 = jnp.unstack(boxes[..., None], axis=2)
    y, x = (jnp.arange(length)[None, None] + 0.5 for length in size)
    return (y0 <= y) & (y < y1), (x0 <= x) & (x < x1)


def accumulate_boxes(rows: Array, columns: Array, values: Array) -> Array:
    """Sums `rows ⊗ columns ⊗ values` over the boxes: `[B, n, H]`, `[B, n, W]`, `[B, n, K]` to `[B, H, W, K]`."""
    stripes = columns[..., None] * values[:, :, None]
    return jnp.einsum("bnh,bnwk->bhwk", rows.astype(stripes.dtype), stripes, precision="highest")


def rasterize_boxes(boxes: Array, classes: Array, size: tuple[int, int], num_classes: int) -> Array:
    """Each class's coverage of each pixel, `[B, H, W, num_classes]`: the sum of 1 / area over its boxes there.

    The coverage is positive exactly inside a class's boxes. Where boxes overlap, the largest value belongs to
    the smallest box, which is more often the object in front. Class 0 marks padding.
    """
    area = jnp.prod(boxes[..., 2:] - boxes[..., :2], axis=-1, keepdims=True)
    return accumulate_boxes(
        *compute_box_spans(boxes, size), jax.nn.one_hot(classes - 1, num_classes) / jnp.maximum(area, 1e-3)
    )


def halve_boxes_randomly(boxes: Array, key: Array) -> Array:
    """Halves the sides of each of `boxes` `[n, 4]` about its centre, with probability one half."""
    inset = jax.random.bernoulli(key, shape=(len(boxes), 1)) * (boxes[:, 2:] - boxes[:, :2]) / 4
    return boxes + jnp.concatenate([inset, -inset], axis=-1)
