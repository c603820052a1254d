"""SAM 2.1's three parts, joined."""

import flax.linen as nn
from jax import Array

from jboxseg.models.sam2.decoder import MaskDecoder, MaskOutputs
from jboxseg.models.sam2.encoder import VARIANTS, ImageEncoder, ImageFeatures
from jboxseg.models.sam2.prompt import PromptEncoder


class Sam2(nn.Module):
    """Standardized images `[N, H, W, 3]` and boxes `[N, 4]` to masks. Sides must be multiples of 32, up to 1024.

    Attributes:
        size: a key of `VARIANTS`.
    """

    size: str = "tiny"

    def setup(self) -> None:
        self.encoder = ImageEncoder(VARIANTS[self.size])
        self.prompt_encoder = PromptEncoder()
        self.decoder = MaskDecoder()

    def encode_image(self, image: Array) -> ImageFeatures:
        return self.encoder(image)

    def decode_boxes(self, features: ImageFeatures, boxes: Array) -> MaskOutputs:
        """`features` has one row for each of `boxes`, or one row for all of them."""
        _, rows, columns, _ = features.stride16.shape
        return self.decoder(features, *self.prompt_encoder(boxes, (16 * rows, 16 * columns)))

    def __call__(self, image: Array, boxes: Array) -> MaskOutputs:
        return self.decode_boxes(self.encode_image(image), boxes)
