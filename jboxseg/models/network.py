"""The base class of the networks, and the edge head that each of them supports."""

import dataclasses
from collections.abc import Mapping

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jboxseg.models.layers import Conv
from jboxseg.ops.convolution import upsample

LAST_LAYERS = ("head", "side5", "fusion")
"""The names of the layers whose shapes depend on the classes."""
HEAD_LAYERS = ("head", "side5")
"""The names of the output layers, whose learning rate `train.head_rate` multiplies."""
FROZEN = "frozen"
"""The collection of the weights that never train."""
SHARED = "shared"
"""Where it is mutable, a forward pass stores the outputs of frozen layers here, for another pass to reuse."""


class Fusion(nn.Module):
    """CASENet's shared concatenation: a weighted sum of each class's side map and of maps from early features."""

    @nn.compact
    def __call__(self, side_edges: Array, early: Mapping[int, Array]) -> Array:
        early_maps = [upsample(Conv(1, (1, 1), name=f"side{stride}")(x), stride) for stride, x in early.items()]
        gain = self.param("gain", nn.initializers.ones, side_edges.shape[-1:]).astype(side_edges.dtype)
        return side_edges * gain[None, None, None] + Conv(side_edges.shape[-1], (1, 1), name="mix")(
            jnp.concatenate(early_maps, -1)
        )


class Network(nn.Module):
    """Maps standardized images `[N, H, W, 3]` to `[N, H, W, outputs]`.

    Attributes:
        outputs: the number of output channels.
        axis_name: the devices over which BatchNorm is synchronised.
        edges: the number of classes with edges. The outputs end with this many side maps, then as many fused maps.
        remat: keep only each residual block's input for the backward pass, and recompute the rest.
        position_resize: a key of `ops.tokens.POSITION_RESIZERS`, for a network with a position embedding.
    """

    outputs: int
    axis_name: str | None = None
    edges: int = dataclasses.field(default=0, kw_only=True)
    remat: bool = dataclasses.field(default=False, kw_only=True)
    position_resize: str = dataclasses.field(default="pytorch", kw_only=True)

    @property
    def head_outputs(self) -> int:
        return self.outputs - self.edges

    @nn.nowrap
    def append_fused_edges(self, outputs: Array, early: Mapping[int, Array]) -> Array:
        """The head's outputs, followed by the fused edges if there are any. `early` are features by their stride."""
        if not self.edges:
            return outputs
        return jnp.concatenate([outputs, Fusion(name="fusion")(outputs[..., -self.edges :], early)], -1)
