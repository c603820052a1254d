"""The labeller's training batches, as a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from jboxseg.labeller import crops
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.shapes import Patch
from jboxseg.tasks.box_masks import CropBatch

_BOX_JITTER = 0.1
_BOX_JITTER_PROBABILITY = 0.3
_ROTATION_DEGREES = 30
_ROTATION_PROBABILITY = 0.5
_ZOOM = 0.1
_COLOR_JITTER = 0.2
_MARGIN = 1.8
"""The stored region of an object, relative to its crop. It contains the crop under any augmentation."""


class MaskedObject(NamedTuple):
    """An object and its surroundings, cut from the source image and reduced to about the crop's resolution."""

    name: str
    """The name of its image."""
    image: Image.Image
    coverage: Image.Image
    source_scale: float
    """Source pixels per pixel of `image`."""
    box_margins: np.ndarray
    """The offsets of the annotated box's sides from the mask's bounding box, as fractions of its sides."""


def extract_object(name: str, image: Image.Image, mask: Patch, box: np.ndarray, crop_side: int) -> MaskedObject:
    height, width = mask.pixels.shape
    mask_box = np.array([mask.left, mask.top, mask.left + width, mask.top + height], float)
    region = crops.compute_crop_region(np.append(np.minimum(box, mask_box)[:2], np.maximum(box, mask_box)[2:]))
    extent, centre = (region[2:] - region[:2]).max(), (region[:2] + region[2:]) / 2
    bounds = np.round(np.tile(centre, 2) + _MARGIN * extent / 2 * np.array([-1, -1, 1, 1]))
    left, top, right, bottom = bounds.clip(0, image.size * 2).astype(int).tolist()
    coverage = Image.new("L", (right - left, bottom - top))
    coverage.paste(Image.fromarray(mask.pixels * np.uint8(255)), (mask.left - left, mask.top - top))
    factor = max(1, int(extent / (1.5 * crop_side)))
    margins = (box - mask_box) / (width, height, width, height)
    return MaskedObject(
        name, image.reduce(factor, (left, top, right, bottom)), coverage.reduce(factor), factor, margins
    )


class CropSampler:
    """Draws objects uniformly, in shuffled epochs, and augments each one's crop."""

    def __init__(self, objects: Sequence[MaskedObject], seed: int, batch_size: int, crop_side: int, flip: bool) -> None:
        self._objects, self._seed, self._batch_size, self._side, self._flip = objects, seed, batch_size, crop_side, flip

    def get_step_examples(self, step: int) -> list[MaskedObject]:
        count, first = len(self._objects), step * self._batch_size
        positions = (divmod(position, count) for position in range(first, first + self._batch_size))
        return [
            self._objects[np.random.default_rng([self._seed, epoch]).permutation(count).item(i)]
            for epoch, i in positions
        ]

    def build_batch(self, step: int, rows: Sequence[int]) -> CropBatch:
        objects = self.get_step_examples(step)
        samples = (self._augment_object(objects[row], np.random.default_rng([self._seed, step, row])) for row in rows)
        return CropBatch(*map(np.stack, zip(*samples, strict=True)))

    def _augment_object(self, item: MaskedObject, rng: np.random.Generator) -> CropBatch:
        image, coverage, margins = item.image, item.coverage, item.box_margins
        if rng.random() < _ROTATION_PROBABILITY:
            degrees = rng.uniform(-_ROTATION_DEGREES, _ROTATION_DEGREES)
            image = image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=MEAN_COLOR)
            coverage = coverage.rotate(degrees, Image.Resampling.BILINEAR, expand=True)
        threshold = math.ceil(np.asarray(coverage).max() / 2)
        box = np.array(coverage.point(lambda value: 255 * (value >= threshold)).getbbox(), float)
        if rng.random() < _BOX_JITTER_PROBABILITY:
            margins = margins + rng.uniform(-_BOX_JITTER, _BOX_JITTER, 4)
        box += margins * np.tile(box[2:] - box[:2], 2)

        region = crops.compute_crop_region(box * item.source_scale) / item.source_scale
        region += np.tile(region[2:] - region[:2], 2) * rng.uniform(-_ZOOM / 2, _ZOOM / 2, 4)
        pixels = _jitter_colors(crops.resample_region(image, region, self._side, MEAN_COLOR), rng)
        mask, prompt = (
            crops.resample_region(coverage, region, self._side, 0),
            crops.to_region_pixels(box, region, self._side),
        )
        if self._flip and rng.random() < 0.5:
            pixels, mask = pixels[:, ::-1], mask[:, ::-1]
            prompt[[0, 2]] = self._side - prompt[[2, 0]]
        return CropBatch(pixels, mask, prompt)


def _jitter_colors(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    brightness, contrast, saturation = 1 + rng.uniform(-_COLOR_JITTER, _COLOR_JITTER, 3)
    image = ImageEnhance.Contrast(ImageEnhance.Color(Image.fromarray(pixels)).enhance(saturation)).enhance(contrast)
    return np.asarray(ImageEnhance.Brightness(image).enhance(brightness))
