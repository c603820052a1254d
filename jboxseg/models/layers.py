"""Linen layers over `jboxseg.ops`. Parameters are float32; the arithmetic follows the input's type."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jboxseg.ops import convolution, normalization

# PyTorch's default for convolutions, which the papers' training settings assume.
_KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _add_bias(module: nn.Module, y: Array, norm: nn.Module | None) -> Array:
    bias = module.param("bias", nn.initializers.zeros, y.shape[-1:])
    return y + bias.astype(y.dtype)[None, None, None] if norm is None else norm(y, offset=bias)


class Conv(nn.Module):
    features: int
    size: tuple[int, int] = (3, 3)
    stride: int = 1
    dilation: tuple[int, int] = (1, 1)
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array, norm: nn.Module | None = None) -> Array:
        """With `norm`, a `BatchNorm`, returns the normalized output, and spends no pass on the bias."""
        kernel = self.param("kernel", _KERNEL_INIT, (*self.size, x.shape[-1], self.features))
        y = convolution.conv(x, kernel.astype(x.dtype), stride=self.stride, dilation=self.dilation)
        if self.use_bias:
            return _add_bias(self, y, norm)
        return y if norm is None else norm(y)


class ConvTranspose(nn.Module):
    """A stride-2 transposed convolution."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: Array, norm: nn.Module | None = None) -> Array:
        """`norm` is as in `Conv`."""
        kernel = self.param("kernel", _KERNEL_INIT, (self.size, self.size, self.features, x.shape[-1]))
        return _add_bias(self, convolution.conv_transpose(x, kernel.astype(x.dtype)), norm)


class BatchNorm(nn.Module):
    """Batch normalization, synchronised over the devices of `axis_name`."""

    train: bool
    axis_name: str | None = None
    epsilon: float = 1e-5
    momentum: float = 0.9

    @nn.compact
    def __call__(self, x: Array, offset: Array | float = 0.0) -> Array:
        """Normalizes `x + offset`. A per-channel `offset` cancels in training, so only the running mean includes it."""
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        if not self.train:
            return normalization.normalize(x, scale, bias, mean.value - offset, variance.value, self.epsilon)
        y, batch_mean, batch_variance = normalization.batch_norm(x, scale, bias, self.epsilon, self.axis_name)
        if not self.is_initializing():
            for running, batch in ((mean, batch_mean + offset), (variance, batch_variance)):
                running.value = self.momentum * running.value + (1 - self.momentum) * batch
        return y
