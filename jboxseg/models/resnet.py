"""ResNet encoders (He et al., 2016), named as in timm and torchvision, with a light decoder."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
from jax import Array

from jboxseg.models.layers import BatchNorm, Conv
from jboxseg.models.network import Network
from jboxseg.ops.activations import relu
from jboxseg.ops.convolution import max_pool, upsample

Norm = Callable[..., nn.Module]
_Conv = functools.partial(Conv, use_bias=False)
_BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class Block(nn.Module):
    """A basic block (3x3, 3x3) or a bottleneck (1x1, 3x3, 1x1)."""

    width: int
    stride: int
    dilation: int
    bottleneck: bool
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        w, s = self.width, self.stride
        layers = [(w, 1, 1), (w, 3, s), (4 * w, 1, 1)] if self.bottleneck else [(w, 3, s), (w, 3, 1)]
        y = x
        for i, (features, size, stride) in enumerate(layers, 1):
            y = _Conv(features, (size, size), stride, (self.dilation,) * 2, name=f"conv{i}")(y if i == 1 else relu(y))
            y = self.norm(name=f"bn{i}")(y)
        if x.shape[-1] != y.shape[-1]:
            x = self.norm(name="downsample_1")(_Conv(y.shape[-1], (1, 1), s, name="downsample_0")(x))
        return relu(x + y)


class ResNet(nn.Module):
    """Returns the features at strides 2, 4, 8, 16 and 32 or, if `dense`, at 1, 2, 4, 8 and 8."""

    depth: int
    norm: Norm
    remat: bool = False
    dense: bool = False
    stages: int = 4

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        features = [relu(self.norm(name="bn1")(_Conv(64, (7, 7), 1 if self.dense else 2, name="conv1")(x)))]
        x = max_pool(features[0], 3)
        block = nn.remat(Block) if self.remat else Block
        for stage, block_count in enumerate(_BLOCKS[self.depth][: self.stages]):
            dilation = 2 if self.dense and stage == 3 else 1
            for i in range(block_count):
                stride = 2 // dilation if stage and not i else 1
                x = block(64 << stage, stride, dilation, self.depth >= 50, self.norm, name=f"layer{stage + 1}_{i}")(x)
            features.append(x)
        return features


def index_by_stride(features: Sequence[Array]) -> dict[int, Array]:
    """The first three of a `ResNet`'s features."""
    return dict(zip((2, 4, 8), features, strict=False))


def apply_conv_block(norm: Norm, name: str, x: Array, features: int, size: int) -> Array:
    return relu(norm(name=f"{name}_bn")(_Conv(features, (size, size), name=name)(x)))


def decode_with_skips(norm: Norm, x: Array, skips: Sequence[Array], widths: Sequence[int]) -> Array:
    """Doubles the resolution for each skip, from the last: adds the skip, and reduces the channels to its width."""
    for i, (skip, width) in enumerate(zip(reversed(skips), widths, strict=True)):
        x = apply_conv_block(
            norm, f"merge{i}", upsample(x) + apply_conv_block(norm, f"lateral{i}", skip, x.shape[-1], 1), width, 3
        )
    return x


class ResNetSegmenter(Network):
    """Sides must be multiples of 32. The decoder upsamples to stride 2."""

    depth: int = 18

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        norm = functools.partial(BatchNorm, train, self.axis_name)
        *skips, x = ResNet(self.depth, norm, self.remat, name="encoder")(x)
        x = decode_with_skips(norm, apply_conv_block(norm, "top", x, 128, 1), skips, (64, 64, 16, 16))
        return self.append_fused_edges(
            upsample(Conv(self.head_outputs, (1, 1), name="head")(x)), index_by_stride(skips)
        )
