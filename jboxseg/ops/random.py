"""Random keys that do not depend on how a batch is split over devices."""

import jax
import jax.numpy as jnp
from jax import Array


def make_row_keys(key: Array, rows: int, axis_name: str | None) -> Array:
    """One key for each of this device's `rows` examples, from its index in the global batch."""
    first_index = 0 if axis_name is None else jax.lax.axis_index(axis_name) * rows
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first_index + jnp.arange(rows))
