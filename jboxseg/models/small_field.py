"""The thesis's network with a 17-pixel receptive field (section 4.1), which is too small to learn rectangles."""

import flax.linen as nn
from jax import Array

from jboxseg.models.layers import BatchNorm, Conv
from jboxseg.models.network import Network
from jboxseg.ops.activations import relu


class SmallField(Network):
    """Eight 3x3 convolutions. The thesis gives only the receptive field; the width of 16 is this project's choice."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        for i in range(8):
            x = relu(Conv(16, name=f"conv{i}")(x, BatchNorm(train, self.axis_name, name=f"bn{i}")))
        return self.append_fused_edges(Conv(self.head_outputs, (1, 1), name="head")(x), {1: x})
