"""A vision transformer's operations. A sequence is an image of one row, `[N, 1, T, C]`.

The ONNX export identifies the jitted functions by name: see `export.onnx_tokens.OPERATIONS`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.ops.attention import attend
from jboxseg.ops.platform import materialize
from jboxseg.ops.resize import build_bicubic_matrix

HEAD_CHANNELS = 64
"""The channels of each attention head."""
EPSILON = 1e-6
WINDOW = 16
"""The maximum side of an attention window, in cells."""


def _plan_windows(length: int) -> tuple[int, int, Array, Array]:
    """Returns the count and the side of the evenly spaced windows that cover an axis, and two index arrays.

    The first lists the cells of all windows in order. The second gives each cell's index in the first.
    """
    count, side, cells = (length + WINDOW - 1) // WINDOW, jax.core.min_dim(length, WINDOW), jnp.arange(length)
    gaps = jax.core.max_dim(count - 1, 1)
    starts = (jnp.arange(count) * (length - side) + gaps // 2) // gaps
    window_indices = (2 * cells + 1) * count // (2 * length)
    return (
        count,
        side,
        (starts[:, None] + jnp.arange(side)[None]).ravel(),
        window_indices * side + cells - starts[window_indices],
    )


@jax.jit
def to_windows(grid: Array) -> Array:
    """Splits `[N, h, w, C]` into a batch of windows, which overlap where their side does not divide the grid's."""
    n, h, w, c = grid.shape
    (row_count, height, rows, _), (column_count, width, columns, _) = _plan_windows(h), _plan_windows(w)
    tiles = (
        grid.take(rows, 1, mode="clip")
        .take(columns, 2, mode="clip")
        .reshape(n, row_count, height, column_count, width, c)
    )
    return tiles.swapaxes(2, 3).reshape(n * row_count * column_count, height, width, c)


@jax.jit
def from_windows(windows: Array, like: Array) -> Array:
    """Inverts `to_windows(like)`."""
    n, h, w, _ = like.shape
    (row_count, height, _, rows), (column_count, width, _, columns), c = (
        _plan_windows(h),
        _plan_windows(w),
        windows.shape[-1],
    )
    tiles = (
        windows.reshape(n, row_count, column_count, height, width, c)
        .swapaxes(2, 3)
        .reshape(n, row_count * height, column_count * width, c)
    )
    return tiles.take(rows, 1, mode="clip").take(columns, 2, mode="clip")


@jax.jit
def resize_positions_pytorch(embedding: Array, like: Array) -> Array:
    """Resizes a position embedding `[1, g, g, C]` to the height and width of `like`, as DINOv2's authors do."""
    rows, columns = (build_bicubic_matrix(embedding.shape[axis], like.shape[axis]) for axis in (1, 2))
    return jnp.einsum("wj,nhjc->nhwc", columns, jnp.einsum("hi,nijc->nhjc", rows, embedding)).astype(like.dtype)


@jax.jit
def resize_positions_keys(embedding: Array, like: Array) -> Array:
    """As `resize_positions_pytorch`, with Keys' cubic kernel (a = -0.5)."""
    return jax.image.resize(embedding, (1, *like.shape[1:]), "bicubic", antialias=False).astype(like.dtype)


POSITION_RESIZERS = {"pytorch": resize_positions_pytorch, "keys": resize_positions_keys}


@jax.jit
def to_sequence(grid: Array, class_token: Array) -> Array:
    """Flattens `grid` `[N, h, w, C]`, and prepends `class_token` `[1, 1, 1, C]`."""
    n, h, w, c = grid.shape
    class_tokens = jnp.broadcast_to(class_token.astype(grid.dtype), (n, 1, 1, c))
    return jnp.concatenate([class_tokens, grid.reshape(n, 1, h * w, c)], 2)


@jax.jit
def to_grid(sequence: Array, like: Array) -> Array:
    """Drops the class token, and reshapes the others to the height and width of `like`."""
    return sequence[:, :, 1:].reshape(*like.shape[:3], sequence.shape[-1])


@jax.jit
def layer_norm(x: Array) -> Array:
    """Gives each token mean 0 and variance 1."""
    centred = x - x.mean(-1, jnp.float32, keepdims=True)
    return materialize((centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + EPSILON)).astype(x.dtype))


def gelu(x: Array) -> Array:
    return materialize(0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)))


@jax.jit
def attention(qkv: Array) -> Array:
    """Self-attention, from queries, keys and values concatenated along the channels."""
    return attend(*jnp.split(qkv[:, 0], 3, -1), head_count=qkv.shape[-1] // 3 // HEAD_CHANNELS)[:, None]
