"""Resizing as matrices that act on one axis."""

import jax.numpy as jnp
from jax import Array


def build_bicubic_matrix(input_size: int, output_size: int) -> Array:
    """float32 `[output_size, input_size]`: PyTorch's bicubic resize, with `align_corners=False` and no antialiasing.

    Its kernel has a = -0.75 and repeats the border, whereas that of `jax.image.resize` has a = -0.5.
    `output_size` may be symbolic.
    """
    positions = (jnp.arange(output_size) + 0.5) * input_size / jnp.asarray(output_size) - 0.5
    taps = jnp.floor(positions)[:, None] + jnp.arange(-1, 3)[None]
    d = jnp.abs(taps - positions[:, None])
    weights = jnp.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    is_tap = taps.clip(0, input_size - 1)[..., None] == jnp.arange(input_size)[None, None]
    return (weights[..., None] * is_tap).sum(1)
