"""Multi-head attention, in the form that is fastest on the platform."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.ops.platform import use_cpu_forms

_LONG_SEQUENCE = 1024
"""From this many keys on, a CPU computes the attention matrix in chunks of queries, which fit its caches."""
_QUERY_CHUNK = 256


@functools.partial(jax.jit, static_argnames="head_count")
def attend(query: Array, key: Array, value: Array, *, head_count: int) -> Array:
    """`softmax(q kᵀ / sqrt(d)) v` for each head, with `query` `[N, T, C]`, and `key` and `value` `[N, S, C]`."""
    q, k, v = (x.reshape(*x.shape[:2], head_count, -1) for x in (query, key, value))
    if not use_cpu_forms():
        return jax.nn.dot_product_attention(q, k, v).reshape(query.shape)

    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))

    def attend_chunk(chunk: Array) -> Array:
        return jax.nn.softmax(chunk @ k.mT) @ v

    if key.shape[1] >= _LONG_SEQUENCE and query.shape[1] % _QUERY_CHUNK == 0:
        chunks = jnp.moveaxis(q.reshape(*q.shape[:2], -1, _QUERY_CHUNK, q.shape[-1]), 2, 0)
        attended = jnp.moveaxis(jax.lax.map(attend_chunk, chunks), 0, 2).reshape(q.shape)
    else:
        attended = attend_chunk(q)
    return attended.swapaxes(1, 2).reshape(query.shape)
