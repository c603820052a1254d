"""A frozen DINOv2 (Oquab et al., 2024) for semantic features, and a ResNet's first stages for outlines."""

import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.models.layers import BatchNorm, Conv, ConvTranspose
from jboxseg.models.network import FROZEN, SHARED, Network
from jboxseg.models.resnet import ResNet, apply_conv_block, decode_with_skips, index_by_stride
from jboxseg.ops import tokens
from jboxseg.ops.activations import relu
from jboxseg.ops.convolution import upsample
from jboxseg.ops.platform import materialize

PATCH_SIDE = 16
_LAYERS = {"qkv": (1, 3), "out": (1, 1), "fc1": (1, 4), "fc2": (4, 1)}
"""A block's linear layers, with their input and output sizes as multiples of the width."""


@jax.jit
def _apply_block(x: Array, weights: Mapping[str, tuple[Array, Array]]) -> Array:
    def apply_linear(name: str, x: Array) -> Array:
        kernel, bias = weights[name]
        return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)[None, None, None]

    x += apply_linear("out", tokens.attention(apply_linear("qkv", tokens.layer_norm(x))))
    return materialize(x + apply_linear("fc2", tokens.gelu(apply_linear("fc1", tokens.layer_norm(x)))))


class Transformer(nn.Module):
    """The patch tokens after each quarter of the blocks, normalized and concatenated: `[N, H / 16, W / 16, 4 width]`.

    It attends within windows, so that its time is linear in the area, and a large image resembles a training crop.
    It is frozen, so `pretrained` folds the scales of each norm and branch into the adjacent linear layer.
    """

    width: int = 384
    depth: int = 12
    position_side: int = 37
    position_resize: str = "pytorch"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.has_variable(SHARED, "tokens"):
            return self.get_variable(SHARED, "tokens")

        def get_weight(name: str, *shape: int) -> Array:
            return self.variable(FROZEN, name, jnp.zeros, shape).value

        c, features = self.width, []
        kernel = get_weight("patch", PATCH_SIDE, PATCH_SIDE, 3, c).astype(x.dtype)
        grid = jax.lax.conv_general_dilated(x, kernel, (PATCH_SIDE,) * 2, "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
        windows = tokens.to_windows(grid)
        # "places" and "first" are stored keys.
        position_embedding = get_weight("places", 1, self.position_side, self.position_side, c)
        class_token = get_weight("first", 1, 1, 1, c)
        positions = tokens.POSITION_RESIZERS[self.position_resize](position_embedding, windows)
        x = tokens.to_sequence(windows + positions, class_token)
        for block in range(self.depth):
            layers = {
                name: (get_weight(f"{name}{block}", i * c, o * c), get_weight(f"{name}{block}_bias", o * c))
                for name, (i, o) in _LAYERS.items()
            }
            x = _apply_block(x, layers)
            if (block + 1) % (self.depth // 4) == 0:
                features.append(tokens.to_grid(tokens.layer_norm(x), windows))
        result = tokens.from_windows(jnp.concatenate(features, -1), grid)
        if self.is_mutable_collection(SHARED) and not self.is_initializing():
            self.put_variable(SHARED, "tokens", result)
        return result


class DINOv2Segmenter(Network):
    """Sides must be multiples of 16. A transposed convolution upsamples the tokens to stride 8 for the decoder."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        norm = functools.partial(BatchNorm, train, self.axis_name)
        early = ResNet(18, norm, self.remat, stages=2, name="encoder")(x)
        x = Transformer(position_resize=self.position_resize, name="transformer")(x)
        x = apply_conv_block(norm, "top", x, 256, 1)
        x = relu(norm(name="spread_bn")(ConvTranspose(128, 2, name="spread")(x)))
        x = apply_conv_block(norm, "merge", x + apply_conv_block(norm, "lateral", early[2], 128, 1), 64, 3)
        x = decode_with_skips(norm, x, early[:2], (32, 16))
        return self.append_fused_edges(
            upsample(Conv(self.head_outputs, (1, 1), name="head")(x)), index_by_stride(early)
        )
