"""The layers that SAM's encoder and decoder share. Parameters are float32; arithmetic uses the input's dtype."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.ops.patches import matmul
from jboxseg.ops.platform import materialize


def _get_param(module: nn.Module, name: str, initializer: Callable[..., Array], shape: tuple[int, ...]) -> Array:
    """`module.param`, which would trace `initializer` even for an existing parameter. That doubles the tracing time."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, initializer, shape)


class Linear(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = _get_param(self, "kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        bias = _get_param(self, "bias", nn.initializers.zeros, (self.features,))
        return matmul(x, kernel.astype(x.dtype)) + jax.lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)


class LayerNorm(nn.Module):
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = jax.lax.broadcast_to_rank(_get_param(self, "scale", nn.initializers.ones, x.shape[-1:]), x.ndim)
        bias = jax.lax.broadcast_to_rank(_get_param(self, "bias", nn.initializers.zeros, x.shape[-1:]), x.ndim)
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        normalized = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + self.epsilon)
        return materialize((normalized * scale + bias).astype(x.dtype))


class Mlp(nn.Module):
    """Linear layers of the given `widths`, with `activation` between them."""

    widths: tuple[int, ...]
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        hidden_names = [f"layers_{index}" for index in range(len(self.widths) - 2)]
        for name, width in zip(["proj_in", *hidden_names], self.widths[:-1], strict=True):
            x = self.activation(Linear(width, name=name)(x))
        return Linear(self.widths[-1], name="proj_out")(x)
