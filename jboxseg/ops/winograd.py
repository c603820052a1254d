"""Convolution by Winograd's F(4, 3) along one axis: six products give four outputs, instead of twelve.

The transforms are those of Lavin and Gray (2016), for the points 0, ±1, ±2 and ∞. A 3x3 kernel is
transformed along its rows and gathered as patches along its columns.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jboxseg.ops.patches import Pair, adjoint, matmul, outer, patches, shift
from jboxseg.ops.platform import materialize

TILE = 4
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def fits(shape: Sequence[int], size: Pair, dilation: Pair) -> bool:
    """Whether a kernel of this size has three taps along an axis that whole tiles cover."""
    axis = _get_transformed_axis(size)
    return size[axis] == 3 and shape[1 + axis] % (TILE * dilation[axis]) == 0


def _get_transformed_axis(size: Sequence[int]) -> int:
    return 0 if size[0] == 3 else 1


def _apply_transform(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    """`matrix @ parts`, written out so that zeros cost nothing and XLA fuses the rest."""
    rows = ([p if c == 1 else float(c) * p for c, p in zip(row, parts, strict=True) if c] for row in matrix)
    return [functools.reduce(jnp.add, terms) for terms in rows]


def _split_phases(x: Array, axis: int, dilation: int) -> list[Array]:
    """The four pixels of every tile, each `[before, tiles, dilation, after, C]`."""
    before, after = math.prod(x.shape[: 1 + axis]), math.prod(x.shape[2 + axis : 3])
    tiled = x.reshape(before, -1, TILE, dilation, after, x.shape[-1])
    return [tiled[:, :, i] for i in range(TILE)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv(x: Array, kernel: Array, dilation: Pair) -> Array:
    """A stride-1, same-size convolution for shapes that `fits` accepts."""
    return _forward(x, kernel, dilation)[0]


def _forward(x: Array, kernel: Array, dilation: Pair) -> tuple[Array, tuple[list[Array], Array]]:
    axis = _get_transformed_axis(kernel.shape)
    phases = _split_phases(materialize(x), axis, dilation[axis])
    inputs = _apply_transform(_INPUT, [shift(phases[-1], {1: -1}), *phases, shift(phases[0], {1: 1})])
    if (other_size := kernel.shape[1 - axis]) > 1:
        rows = (v.reshape(1, -1, *x.shape[2:]) for v in materialize(inputs))
        inputs = [patches(v, (1, other_size), 1, dilation) for v in rows]
    kernels = _apply_transform(_KERNEL, jnp.unstack(kernel, axis=axis))
    products = [matmul(v, u).reshape(*phases[0].shape[:2], 1, -1) for v, u in zip(inputs, kernels, strict=True)]
    # Broadcasting writes the four outputs of a tile in one pass; stacking them would take two.
    y = functools.reduce(
        jnp.add,
        (p * c.reshape(1, 1, TILE, 1).astype(x.dtype) for p, c in zip(products, _OUTPUT.T, strict=True)),
    )
    return materialize(y).reshape(*x.shape[:3], -1), (inputs, kernel)


def _backward(dilation: Pair, residuals: tuple[list[Array], Array], grad: Array) -> tuple[Array, Array]:
    inputs, kernel = residuals
    axis = _get_transformed_axis(kernel.shape)
    grad = materialize(grad)
    grads = _apply_transform(_OUTPUT.T, _split_phases(grad, axis, dilation[axis]))
    taps = _apply_transform(_KERNEL.T, [outer(v, g) for v, g in zip(inputs, grads, strict=True)])
    return conv(grad, adjoint(kernel), dilation), jnp.stack(taps).reshape(kernel.shape)


conv.defvjp(_forward, _backward)
