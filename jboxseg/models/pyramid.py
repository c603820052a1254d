"""The default network: a trained feature pyramid over a frozen DINOv2 and a frozen ResNet's first stages."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.models.dinov2 import Transformer
from jboxseg.models.layers import BatchNorm, Conv, ConvTranspose
from jboxseg.models.network import FROZEN, Network
from jboxseg.models.resnet import ResNet, apply_conv_block, index_by_stride
from jboxseg.ops.activations import relu
from jboxseg.ops.convolution import upsample
from jboxseg.ops.platform import materialize

_HEAD_INPUT_SUM = 8
"""Each level's features are scaled by this over their count, so that Adam moves all levels' outputs equally fast."""


class FrozenResNet(nn.Module):
    """ResNet-18's features at strides 2, 4 and 8. Its parameters and statistics are all in the collection `FROZEN`."""

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        resnet = ResNet(18, functools.partial(BatchNorm, False), stages=2, parent=None)

        def create_variables() -> Any:
            shapes = jax.eval_shape(resnet.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
            return jax.tree.map(jnp.zeros_like, shapes)

        features: Any = resnet.apply(self.variable(FROZEN, "resnet", create_variables).value, x)
        return materialize(features)


class PyramidHead(nn.Module):
    """The sum of a linear output from each level, coarsest first, at the resolution of the last."""

    outputs: int

    @nn.compact
    def __call__(self, levels: Sequence[Array]) -> Array:
        outputs = (
            Conv(self.outputs, (1, 1), name=f"level{index}")(x * (_HEAD_INPUT_SUM / x.shape[-1]))
            for index, x in enumerate(levels)
        )
        return functools.reduce(lambda coarse, fine: upsample(coarse) + fine, outputs)


class DINOv2Pyramid(Network):
    """Sides must be multiples of 16. The backward pass covers only the pyramid, which has 1.2 million parameters."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        norm = functools.partial(BatchNorm, train, self.axis_name)
        block = functools.partial(apply_conv_block, norm)
        early = index_by_stride(FrozenResNet(name="encoder")(x))
        x = block("top", Transformer(position_resize=self.position_resize, name="transformer")(x), 256, 1)
        x += block("expand16", block("context16", x, 96, 3), 256, 3)
        x = relu(norm(name="spread8_bn")(ConvTranspose(128, 2, name="spread8")(x)))
        x8 = block("context8", block("merge8", x + block("lateral8", early[8], 128, 1), 96, 3), 64, 3)
        x4 = block("context4", block("merge4", upsample(x8) + block("lateral4", early[4], 64, 1), 48, 3), 32, 3)
        x = ConvTranspose(16, 2, name="spread2")(x4) + Conv(16, (1, 1), use_bias=False, name="lateral2")(early[2])
        x2 = block("merge2", relu(norm(name="spread2_bn")(x)), 16, 3)
        return self.append_fused_edges(upsample(PyramidHead(self.head_outputs, name="head")([x8, x4, x2])), early)
