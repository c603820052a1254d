"""ERFNet (Romera et al., 2018): a small segmentation network of factorized residual blocks."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.models.layers import BatchNorm, Conv, ConvTranspose
from jboxseg.models.network import Network
from jboxseg.ops.activations import relu
from jboxseg.ops.convolution import max_pool
from jboxseg.ops.random import make_row_keys

Norm = Callable[..., nn.Module]


class Down(nn.Module):
    features: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        branches = [Conv(self.features - x.shape[-1], stride=2, name="conv")(x), max_pool(x, 2)]
        return relu(self.norm(name="bn")(jnp.concatenate(branches, axis=-1)))


class Up(nn.Module):
    features: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return relu(ConvTranspose(self.features, 3, name="conv")(x, self.norm(name="bn")))


class NonBottleneck(nn.Module):
    """Two 3x1 + 1x3 pairs, the second dilated, around a skip connection."""

    norm: Norm
    dilation: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Array, noise: Array | None = None) -> Array:
        """`noise` `[N, >= C]` is uniform in [0, 1): a channel is dropped where it is under `dropout`."""
        c, d = x.shape[-1], self.dilation
        y = relu(Conv(c, (3, 1), name="conv1")(x))
        y = relu(Conv(c, (1, 3), name="conv2")(y, self.norm(name="bn1")))
        y = relu(Conv(c, (3, 1), dilation=(d, 1), name="conv3")(y))
        y = Conv(c, (1, 3), dilation=(1, d), name="conv4")(y, self.norm(name="bn2"))
        if noise is not None:
            y *= ((noise[:, None, None, :c] >= self.dropout) / (1 - self.dropout)).astype(y.dtype)
        return relu(x + y)


class ERFNet(Network):
    """Sides must be multiples of 8. Training needs a `dropout` key, the same on every device."""

    dropout: bool = True

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        norm = functools.partial(BatchNorm, train, self.axis_name, epsilon=1e-3)
        noise: tuple[Array | None, ...] = (None,) * 13
        if train and self.dropout:
            keys = make_row_keys(self.make_rng("dropout"), x.shape[0], self.axis_name)
            noise = jnp.unstack(jax.vmap(lambda key: jax.random.uniform(key, (13, 128)))(keys), axis=1)

        block, features_by_stride = nn.remat(NonBottleneck) if self.remat else NonBottleneck, {}
        x = features_by_stride[2] = Down(16, norm, name="down1")(x)
        x = Down(64, norm, name="down2")(x)
        for i in range(5):
            x = features_by_stride[4] = block(norm, dropout=0.03, name=f"stage2_{i}")(x, noise[i])
        x = Down(128, norm, name="down3")(x)
        for i, dilation in enumerate((2, 4, 8, 16) * 2):
            x = features_by_stride[8] = block(norm, dilation, dropout=0.3, name=f"stage3_{i}")(x, noise[5 + i])
        for stage, features in ((4, 64), (5, 16)):
            x = Up(features, norm, name=f"up{stage}")(x)
            for i in range(2):
                x = block(norm, name=f"stage{stage}_{i}")(x)
        return self.append_fused_edges(ConvTranspose(self.head_outputs, 2, name="head")(x), features_by_stride)
