"""Batch normalization with float32 statistics and a hand-derived backward pass."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jboxseg.ops.platform import materialize


def _compute_means(first: Array, second: Array, axis_name: str | None) -> tuple[Array, Array]:
    """Per-channel means of two `[N, H, W, C]` arrays, over all devices."""
    means = first.mean((0, 1, 2)), second.mean((0, 1, 2))
    return means if axis_name is None else lax.pmean(means, axis_name)


def _broadcast_channels(vector: Array) -> Array:
    return vector[None, None, None]


def normalize(x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, as one float32 multiply-add."""
    gain = scale * lax.rsqrt(variance + epsilon)
    return (x * _broadcast_channels(gain) + _broadcast_channels(bias - mean * gain)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def batch_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, axis_name: str | None
) -> tuple[Array, Array, Array]:
    """Normalizes `x` `[N, H, W, C]` by its own statistics.

    The backward pass keeps only `x`, in its own precision, and reads it twice.

    Returns:
        The output, and the batch's mean and variance, through which no gradient flows.
    """
    x32 = x.astype(jnp.float32)
    mean, mean_square = _compute_means(x32, x32 * x32, axis_name)
    variance = jnp.maximum(mean_square - mean * mean, 0)
    return normalize(x, scale, bias, mean, variance, epsilon), mean, variance


def _forward(
    x: Array, scale: Array, bias: Array, epsilon: float, axis_name: str | None
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    y, mean, variance = batch_norm(x, scale, bias, epsilon, axis_name)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _backward(
    epsilon: float, axis_name: str | None, residuals: tuple[Array, ...], grads: tuple[Array, ...]
) -> tuple[Array, Array, Array]:
    x, scale, mean, inverse_std = residuals
    grad = materialize(grads[0]).astype(jnp.float32)
    centred = x - _broadcast_channels(mean)
    local_means = _compute_means(grad, grad * centred, None)
    mean_grad, covariance = local_means if axis_name is None else lax.pmean(local_means, axis_name)
    dx = _broadcast_channels(scale * inverse_std) * (
        grad - _broadcast_channels(mean_grad) - centred * _broadcast_channels(covariance * inverse_std**2)
    )
    pixel_count = x.size // x.shape[-1]
    return dx.astype(x.dtype), local_means[1] * inverse_std * pixel_count, local_means[0] * pixel_count


batch_norm.defvjp(_forward, _backward)
