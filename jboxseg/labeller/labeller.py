"""Masks and scores from an image and its boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from jboxseg.errors import UserError
from jboxseg.io.image_arguments import ImageArgument, load_pixels, validate_boxes
from jboxseg.labeller import crops, merging
from jboxseg.labeller.networks import ContextNetwork, CropNetwork
from jboxseg.structures.shapes import Patch

_BOXES_PER_CHUNK = 256
"""Bounds the logits that are held at once."""
_MAX_MASK_BYTES = 4 << 30


class MaskPredictions(NamedTuple):
    masks: np.ndarray
    """bool `[n, H, W]`. Each mask is inside its box, and none is empty."""
    scores: np.ndarray
    """float32 `[n]`: each mask's estimated IoU with its object."""


class Labeller:
    """A weighted ensemble of networks. `jboxseg.load_labeller` returns one. It is thread-safe.

    Attributes:
        digest: identifies the weights and metadata, for caching results.
    """

    def __init__(self, networks: dict[CropNetwork | ContextNetwork, float], digest: str) -> None:
        self._networks, self.digest = networks, digest

    def predict_masks(self, image: ImageArgument, boxes: ArrayLike) -> MaskPredictions:
        """Returns one mask and one score for each box.

        Args:
            image: a path, a Pillow image, or a uint8 or uint16 array `[H, W]` or `[H, W, 3]` in RGB order.
            boxes: `[n, 4]`, as x0, y0, x1, y1 in pixels, after any EXIF rotation. The far edges are exclusive.
        """
        pixels = load_pixels(image)
        corners = validate_boxes(boxes, pixels.shape)
        if (byte_count := len(corners) * pixels[..., 0].size) > _MAX_MASK_BYTES:
            raise UserError(
                f"{len(corners)} masks of the image's size need {byte_count / 2**30:.0f} GiB, and the limit is "
                f"{_MAX_MASK_BYTES >> 30}. Call predict_patches, whose masks are only as large as their boxes."
            )
        patches, scores = self.predict_patches(pixels, corners)
        masks = np.zeros((len(patches), *pixels.shape[:2]), bool)
        for mask, patch in zip(masks, patches, strict=True):
            mask[patch.window] = patch.pixels
        return MaskPredictions(masks, np.array(scores, np.float32))

    def predict_patches(
        self, image: ImageArgument, boxes: ArrayLike, known_masks: Sequence[Patch] = ()
    ) -> tuple[list[Patch], list[float]]:
        """`predict_masks`, with each mask only as large as its box.

        `known_masks` are those of the image's other objects, which the new masks avoid.
        """
        pixels = load_pixels(image)
        boxes = validate_boxes(boxes, pixels.shape)
        source, weights, candidates = Image.fromarray(pixels), list(self._networks.values()), {}
        # Boxes of one context region stay together, so that chunks rarely encode a region twice.
        order = [index for _, indices in crops.group_by_context(boxes, pixels.shape[:2]) for index in indices]
        for start in range(0, len(order), _BOXES_PER_CHUNK):
            chunk = order[start : start + _BOXES_PER_CHUNK]
            network_maps = [network.predict_logits(source, boxes[chunk]) for network in self._networks]
            for index, *maps in zip(chunk, *network_maps, strict=True):
                window = crops.compute_box_window(boxes[index], pixels.shape[:2])
                candidates[index] = merging.combine_logits(maps, weights, window)
        ordered = [candidates[index] for index in range(len(boxes))]
        return merging.resolve_overlaps(ordered, known_masks), [candidate.score for candidate in ordered]
