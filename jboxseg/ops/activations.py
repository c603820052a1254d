"""Activation functions."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
@jax.jit
def relu(x: Array) -> Array:
    """`max(x, 0)`. Its gradient reads the output, so the input need not be stored and can fuse into a convolution."""
    return jnp.maximum(x, 0)


# XLA would rewrite `y > 0` to `x > 0`, and store `x` after all.
relu.defjvps(lambda tangent, y, _: jnp.where(y != 0, tangent, 0))
