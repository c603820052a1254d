"""SAM 2.1's prompt encoder, for boxes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.models.sam2.encoder import EMBEDDING_WIDTH, IMAGE_SIDE


class PromptEncoder(nn.Module):
    @nn.compact
    def __call__(self, boxes: Array, image_size: tuple[int, int]) -> tuple[Array, Array]:
        """Encodes `boxes` `[N, 4]`, as x0 y0 x1 y1 in the pixels of an image of `image_size`.

        Returns:
            Prompt tokens `[N, 3, C]` (two corners and a padding point), and the positional encoding
            `[H / 16 * W / 16, C]` of the image tokens. Both are float32.
        """
        frequencies = self.param("frequencies", nn.initializers.normal(1.0), (2, EMBEDDING_WIDTH // 2))
        point_types = self.param("point_types", nn.initializers.normal(1.0), (3, EMBEDDING_WIDTH))

        def encode_points(points: Array) -> Array:
            normalized = (2 * points - jnp.asarray([image_size[::-1]], jnp.float32)) / IMAGE_SIDE
            angles = 2 * jnp.pi * jnp.matmul(normalized, jax.lax.stop_gradient(frequencies), precision="highest")
            return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)

        corners = encode_points(boxes.reshape(-1, 2) + 0.5).reshape(len(boxes), 2, -1)
        y, x = 16 * (jnp.indices((image_size[0] // 16, image_size[1] // 16)) + 0.5)
        tokens = jnp.pad(corners, [(0, 0), (0, 1), (0, 0)]) + point_types[None]
        return tokens, encode_points(jnp.stack([x.ravel(), y.ravel()], -1))
