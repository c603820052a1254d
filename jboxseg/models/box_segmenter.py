"""The labeller's crop network: SAM 2.1, and a small head that refines its mask at the crop's full resolution."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.models.layers import Conv
from jboxseg.models.sam2 import MaskOutputs, Sam2
from jboxseg.models.sam2.layers import Linear
from jboxseg.ops.activations import relu
from jboxseg.ops.convolution import depth_to_space, upsample
from jboxseg.ops.patches import matmul, patches

_HEAD_WIDTH = 32


class BoxMask(NamedTuple):
    logits: Array
    """float32 `[N, H, W]`."""
    predicted_iou: Array
    """float32 `[N]`."""


class RefinementHead(nn.Module):
    """SAM's masks have a quarter of the input's resolution, which loses thin objects. This head restores them.

    Its output layer starts at zero, so an untrained head returns SAM's own logits.
    """

    @nn.compact
    def __call__(self, image: Array, boxes: Array, masks: MaskOutputs) -> Array:
        side = image.shape[1]
        factor = side // masks.logits.shape[1]
        logits = upsample(masks.logits[..., :1], factor)
        centres = jnp.arange(side) + 0.5
        x, y, (x0, y0, x1, y1) = (
            centres[None, None, :, None],
            centres[None, :, None, None],
            boxes.T[..., None, None, None],
        )
        box_distance = jnp.minimum(jnp.minimum(x - x0, x1 - x), jnp.minimum(y - y0, y1 - y)) / side
        centred = image - image.mean((1, 2), jnp.float32, keepdims=True)
        normalized = centred * jax.lax.rsqrt((centred**2).mean((1, 2, 3), keepdims=True) + 0.01)
        inputs = jnp.concatenate([normalized, jnp.tanh(logits / 4), jnp.tanh(16 * box_distance)], -1)

        hidden = Linear(_HEAD_WIDTH, name="pixels")(patches(inputs.astype(image.dtype), (4, 4), 2))
        hidden = relu(hidden + upsample(Linear(_HEAD_WIDTH, name="features")(masks.features), factor // 2))
        for rate in (1, 2):
            hidden = relu(hidden + Conv(_HEAD_WIDTH, dilation=(rate, rate), use_bias=False, name=f"conv{rate}")(hidden))
        kernel = self.param("output", nn.initializers.zeros, (_HEAD_WIDTH, 8)).astype(hidden.dtype)
        shift, gain = jnp.unstack(depth_to_space(matmul(hidden, kernel)).astype(jnp.float32), axis=-1)
        return logits[..., 0] * (1 + jnp.tanh(gain)) + 4 * shift


class BoxSegmenter(nn.Module):
    """Maps standardized square crops `[N, S, S, 3]` and one box in each, `[N, 4]` in crop pixels, to masks.

    Attributes:
        size: the SAM variant.
    """

    size: str = "tiny"

    @nn.compact
    def __call__(self, image: Array, boxes: Array, *, train: bool = False) -> BoxMask:
        masks = Sam2(self.size, name="sam")(image, boxes - 0.5)  # SAM's pixel centres are at whole numbers.
        return BoxMask(RefinementHead(name="head")(image, boxes, masks), masks.predicted_iou[:, 0])
