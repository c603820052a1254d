"""CASENet (Yu et al., 2017): a ResNet of output stride 8, with an edge head."""

import functools

import flax.linen as nn
from jax import Array

from jboxseg.models.layers import BatchNorm, Conv
from jboxseg.models.network import Network
from jboxseg.models.resnet import ResNet
from jboxseg.ops.convolution import upsample


class CASENet(Network):
    """Sides must be multiples of 8. The stem has stride 1, and the last stage is dilated instead of strided."""

    depth: int = 101

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        norm = functools.partial(BatchNorm, train, self.axis_name)
        *early, _, top = ResNet(self.depth, norm, self.remat, dense=True, name="encoder")(x)
        outputs = upsample(Conv(self.head_outputs, (1, 1), name="side5")(top), 8)
        return self.append_fused_edges(outputs, dict(zip((1, 2, 4), early, strict=True)))
