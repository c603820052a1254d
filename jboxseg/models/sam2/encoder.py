"""SAM 2.1's image encoder: Hiera (Ryali et al., 2023) and a feature pyramid."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jboxseg.models.sam2.layers import LayerNorm, Linear, Mlp
from jboxseg.ops.attention import attend
from jboxseg.ops.convolution import max_pool
from jboxseg.ops.patches import patches
from jboxseg.ops.platform import materialize
from jboxseg.ops.resize import build_bicubic_matrix
from jboxseg.ops.tokens import gelu

EMBEDDING_WIDTH = 256
STRIDE = 32
"""Input sides must be multiples of this."""
IMAGE_SIDE = 1024
"""The side of the images that SAM was trained on. A smaller input gets the position embeddings of their centre.

Resizing the embeddings to it instead costs several points of object IoU.
"""


class Variant(NamedTuple):
    """One size of Hiera. `width` and `head_count` are those of the first stage, and double in each later one."""

    width: int
    head_count: int
    stage_depths: tuple[int, ...]
    global_blocks: tuple[int, ...]
    window_sides: tuple[int, ...] = (8, 4, 14, 7)
    position_side: int = 7


VARIANTS = {
    "tiny": Variant(96, 1, (1, 2, 7, 2), (5, 7, 9)),
    "small": Variant(96, 1, (1, 2, 11, 2), (7, 10, 13)),
    "base_plus": Variant(112, 2, (2, 3, 16, 3), (12, 16, 20), position_side=14),
    "large": Variant(144, 2, (2, 6, 36, 4), (23, 33, 43), window_sides=(8, 4, 16, 8)),
}


class ImageFeatures(NamedTuple):
    """Feature maps `[N, H / stride, W / stride, C]`, with 32, 64 and 256 channels."""

    stride4: Array
    stride8: Array
    stride16: Array


def _split_windows(x: Array, height: int, width: int) -> Array:
    """`[N, H, W, C]` to `[N * windows, height, width, C]`, zero-padded at the bottom and right."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % height), (0, -x.shape[2] % width), (0, 0)])
    n, h, w, c = x.shape
    return x.reshape(n, h // height, height, w // width, width, c).swapaxes(2, 3).reshape(-1, height, width, c)


def _merge_windows(windows: Array, shape: tuple[int, ...]) -> Array:
    """Inverts `_split_windows` for a result of `shape`."""
    (n, h, w, c), (_, height, width, _) = shape, windows.shape
    rows, columns = -(-h // height), -(-w // width)
    x = windows.reshape(n, rows, columns, height, width, c).swapaxes(2, 3)
    return x.reshape(n, rows * height, columns * width, c)[:, :h, :w]


class Block(nn.Module):
    """A transformer block with windowed attention. One that widens its input also pools its queries by 2.

    A window larger than the feature map is reduced to the map, which at SAM's own input size never happens.
    """

    width: int
    head_count: int
    window_side: int | None
    """None attends globally."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        pools = x.shape[-1] != self.width
        y = LayerNorm(name="layer_norm1")(x)
        height, width = (min(side, self.window_side or side) for side in x.shape[1:3])
        if pools:
            x = max_pool(Linear(self.width, name="proj")(y), 2)
        query, key, value = jnp.split(Linear(3 * self.width, name="attn_qkv")(_split_windows(y, height, width)), 3, -1)
        if pools:
            query = max_pool(query, 2)
        sequences = (part.reshape(len(part), -1, self.width) for part in (query, key, value))
        attended = attend(*sequences, head_count=self.head_count).reshape(query.shape)
        x = materialize(x + Linear(self.width, name="attn_proj")(_merge_windows(attended, x.shape)))
        return materialize(x + Mlp((4 * self.width, self.width), gelu, name="mlp")(LayerNorm(name="layer_norm2")(x)))


class ImageEncoder(nn.Module):
    variant: Variant

    @nn.compact
    def __call__(self, image: Array) -> ImageFeatures:
        """Encodes standardized images `[N, H, W, 3]`."""
        variant = self.variant
        x = Linear(variant.width, name="patch_embed")(patches(image, (7, 7), 4))
        x += self._embed_positions(*x.shape[1:3]).astype(x.dtype)[None]
        stage_outputs, index = [], 0
        for stage, depth in enumerate(variant.stage_depths):
            for block in range(depth):
                # A stage's first block pools, and its window is that of the stage before.
                window_side = variant.window_sides[stage if block else max(stage - 1, 0)]
                x = Block(
                    variant.width << stage,
                    variant.head_count << stage,
                    None if index in variant.global_blocks else window_side,
                    name=f"blocks_{index}",
                )(x)
                index += 1
            stage_outputs.append(x)
        widths = (EMBEDDING_WIDTH // 8, EMBEDDING_WIDTH // 4, EMBEDDING_WIDTH, EMBEDDING_WIDTH)
        stride4, stride8, stride16, stride32 = (
            Linear(width, name=f"neck_{stage}")(output)
            for stage, (width, output) in enumerate(zip(widths, stage_outputs, strict=True))
        )
        return ImageFeatures(stride4, stride8, stride16 + stride32.repeat(2, 1).repeat(2, 2))

    def _embed_positions(self, height: int, width: int) -> Array:
        side, window_side, channels = self.variant.position_side, self.variant.window_sides[0], self.variant.width
        coarse = self.param("pos_embed", nn.initializers.zeros, (side, side, channels))
        window = self.param("pos_embed_window", nn.initializers.zeros, (window_side, window_side, channels))
        matrix = build_bicubic_matrix(side, IMAGE_SIDE // 4)
        rows, columns = (matrix[(len(matrix) - size) // 2 :][:size] for size in (height, width))
        resized = jnp.einsum("hi,ijc,wj->hwc", rows, coarse, columns)
        return resized + jnp.tile(window, (height // window_side, width // window_side, 1))
