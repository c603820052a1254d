"""SAM 2.1's mask decoder."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.models.sam2.encoder import EMBEDDING_WIDTH, ImageFeatures
from jboxseg.models.sam2.layers import LayerNorm, Linear, Mlp
from jboxseg.ops.attention import attend
from jboxseg.ops.convolution import depth_to_space
from jboxseg.ops.tokens import gelu

MASK_COUNT = 4
_EPSILON = 1e-5


class MaskOutputs(NamedTuple):
    logits: Array
    """float32 `[N, H / 4, W / 4, 4]`: the mask for an unambiguous prompt, then three alternatives."""
    predicted_iou: Array
    """float32 `[N, 4]`."""
    features: Array
    """`[N, H / 4, W / 4, 32]`, of which `logits` are linear combinations."""


class Attention(nn.Module):
    inner_width: int = EMBEDDING_WIDTH // 2

    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array) -> Array:
        """An input with batch size 1 is projected once and shared by the whole batch."""
        batch_size = max(len(query), len(key))
        projected = (
            Linear(self.inner_width, name=f"{n}_proj")(x) for n, x in zip("qkv", (query, key, value), strict=True)
        )
        attended = attend(*(jnp.broadcast_to(x, (batch_size, *x.shape[1:])) for x in projected), head_count=8)
        return Linear(EMBEDDING_WIDTH, name="o_proj")(attended)


class TwoWayBlock(nn.Module):
    """The prompt tokens attend to themselves and to the image, and then the image attends to them."""

    is_first: bool

    @nn.compact
    def __call__(self, tokens: Array, image: Array, prompt: Array, positions: Array) -> tuple[Array, Array]:
        def normalize(index: int, x: Array) -> Array:
            return LayerNorm(_EPSILON, name=f"layer_norm{index}")(x)

        query = tokens if self.is_first else tokens + prompt
        attended = Attention(EMBEDDING_WIDTH, name="self_attn")(query, query, tokens)
        tokens, keys = normalize(1, attended if self.is_first else tokens + attended), image + positions
        tokens = normalize(2, tokens + Attention(name="cross_attn_token_to_image")(tokens + prompt, keys, image))
        tokens = normalize(3, tokens + Mlp((2048, EMBEDDING_WIDTH), name="mlp")(tokens))
        return tokens, normalize(4, image + Attention(name="cross_attn_image_to_token")(keys, tokens + prompt, tokens))


class MaskDecoder(nn.Module):
    @nn.compact
    def __call__(self, features: ImageFeatures, prompt: Array, positions: Array) -> MaskOutputs:
        """Decodes one set of masks for each row of `prompt`. `features` has as many rows, or one for all."""
        width, (_, rows, columns, _) = EMBEDDING_WIDTH, features.stride16.shape
        dtype = features.stride16.dtype
        # The output tokens are the object score's, the IoU's, and one for each mask.
        outputs = self.param("output_tokens", nn.initializers.normal(1.0), (2 + MASK_COUNT, width))
        prompt = jnp.concatenate([jnp.broadcast_to(outputs, (len(prompt), *outputs.shape)), prompt], 1).astype(dtype)
        tokens, image = prompt, features.stride16.reshape(-1, rows * columns, width)
        positions = positions.astype(dtype)[None]
        for index in range(2):
            tokens, image = TwoWayBlock(index == 0, name=f"layers_{index}")(tokens, image, prompt, positions)
        tokens += Attention(name="final_attn_token_to_image")(tokens + prompt, image + positions, image)
        tokens = LayerNorm(_EPSILON, name="layer_norm_final_attn")(tokens)

        x = depth_to_space(Linear(width, name="upscale_conv1")(image.reshape(-1, rows, columns, width)))
        x = gelu(LayerNorm(name="upscale_layer_norm")(x + features.stride8))
        x = gelu(depth_to_space(Linear(width // 2, name="upscale_conv2")(x)) + features.stride4)
        weights = [
            Mlp((width, width, width // 8), name=f"output_hypernetworks_mlps_{index}")(tokens[:, 2 + index])
            for index in range(MASK_COUNT)
        ]
        logits = jnp.einsum("nhwc,ncm->nhwm", x, jnp.stack(weights, -1), preferred_element_type=jnp.float32)
        iou_logits = Mlp((width, width, MASK_COUNT), name="iou_prediction_head")(tokens[:, 1])
        return MaskOutputs(logits, jax.nn.sigmoid(iou_logits.astype(jnp.float32)), x)
