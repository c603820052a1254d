"""Convolution as one matrix product over shifted copies of the input."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

Pair = tuple[int, int]


def shift(x: Array, offsets: dict[int, int], fill: float = 0.0) -> Array:
    """`y[i] = x[i + offset]` along each given axis, and `fill` where that lies outside."""
    config = [(-offsets.get(axis, 0), offsets.get(axis, 0), 0) for axis in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), config)


def windows(x: Array, size: Pair, stride: int, dilation: Pair = (1, 1), fill: float = 0.0) -> list[Array]:
    """One `[N, H / stride, W / stride, C]` view for each tap of a centred window, row by row."""
    n, h, w, c = x.shape
    phases = x.reshape(n, h // stride, stride, w // stride, stride, c)
    rows, columns = (
        [divmod((tap - (k - 1) // 2) * d, stride) for tap in range(k)] for k, d in zip(size, dilation, strict=True)
    )
    return [shift(phases[:, :, i, :, j], {1: dy, 2: dx}, fill) for dy, i in rows for dx, j in columns]


def patches(x: Array, size: Pair, stride: int = 1, dilation: Pair = (1, 1)) -> Array:
    return jnp.concatenate(windows(x, size, stride, dilation), axis=-1)


def matmul(x: Array, kernel: Array) -> Array:
    """Contracts the last axis of `x` with all but the last of `kernel`, as a product of two matrices."""
    y = x.reshape(-1, x.shape[-1]) @ kernel.reshape(x.shape[-1], -1)
    return y.reshape(*x.shape[:-1], -1)


def outer(x: Array, y: Array) -> Array:
    """Sums the outer product of the channels of `x` and `y` over all pixels."""
    return jnp.einsum("pi,po->io", x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1]))


def adjoint(kernel: Array) -> Array:
    """The kernel that carries a stride-1 convolution's gradient back to its input."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv(x: Array, kernel: Array, dilation: Pair) -> Array:
    """A stride-1 convolution whose backward pass gathers patches too, instead of scattering them."""
    return _forward(x, kernel, dilation)[0]


def _forward(x: Array, kernel: Array, dilation: Pair) -> tuple[Array, tuple[Array, Array]]:
    columns = patches(x, (kernel.shape[0], kernel.shape[1]), 1, dilation)
    return matmul(columns, kernel), (columns, kernel)


def _backward(dilation: Pair, residuals: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    columns, kernel = residuals
    return conv(grad, adjoint(kernel), dilation), outer(columns, grad).reshape(kernel.shape)


conv.defvjp(_forward, _backward)
