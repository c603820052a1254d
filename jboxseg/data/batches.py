"""Builds batches as a pure function of seed and step, so that a resumed run is exact."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jboxseg import config
from jboxseg.data.examples import Example, ignore_unlabelled_pixels
from jboxseg.io import images
from jboxseg.structures.batch import MEAN_COLOR, Batch
from jboxseg.structures.boxes import Boxes
from jboxseg.structures.classes import IGNORE

_LUMA = np.array([0.299, 0.587, 0.114])
_BOX_JITTER = 0.1
"""Each edge of a box crop's box moves by up to this fraction of the box size."""
_MIN_BOX_CAPACITY = 8
_MAX_SHARED_BOX_CAPACITY = 64
"""Padding up to this many boxes costs less than another compilation."""
_BOX_CAPACITY_GROWTH = 4


class _Crop(NamedTuple):
    """One row of a batch, before any pixel is read. Coordinates are x and y in the pixels of `example.image`."""

    example: Example
    start: np.ndarray
    stride: np.ndarray
    """The image pixels that one crop pixel spans."""
    boxes: Boxes
    """The boxes that intersect the crop and have no mask."""
    rng: np.random.Generator


@functools.lru_cache(maxsize=8)
def _compute_epoch_order(seed: int, pool: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, pool, epoch]).permutation(length)


class Sampler:
    """Selects each step's examples, copies a window from each, and samples the parameters of its augmentation.

    Images with and without masks are shuffled separately, each in their own epochs. Boxes are padded to the smallest
    of a few capacities that holds the boxes of each of the step's crops, so a crowded image slows only its own steps.

    Args:
        examples: the training set.
        seed: the run's seed.
        batch_size: the rows in a batch, over all devices.
        crop: the height and width that the network trains on.
        augment: the section `augment` of the config.
        mask_share: the minimum fraction of a batch that has masks. 0 samples all images uniformly.
        masks_first: the number of initial steps that use only images with masks.
        uses_boxes: whether the loss learns from a box that a dense mask lacks. If not, its pixels are ignored.
        lists_objects: whether batches have `objects`. The examples' `instances` must then be owner maps.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        seed: int,
        batch_size: int,
        crop: tuple[int, int],
        augment: config.Augment,
        mask_share: float = 0.0,
        masks_first: int = 0,
        uses_boxes: bool = False,
        lists_objects: bool = False,
    ) -> None:
        self.examples, self.lists_objects = examples, lists_objects
        self._seed, self._batch_size, self._augment, self._uses_boxes = seed, batch_size, augment, uses_boxes
        self._crop_size = np.array(crop[::-1])
        masked = [index for index, example in enumerate(examples) if example.has_mask]
        self.masks_first = masks_first if 0 < len(masked) < len(examples) else 0
        if len(masked) / len(examples) < mask_share and masked and batch_size > 1:
            self._mask_row_count = max(1, min(round(mask_share * batch_size), batch_size - (mask_share < 1)))
            others = [index for index, example in enumerate(examples) if not example.has_mask]
        else:
            self._mask_row_count, others = 0, list(range(len(examples)))
        self._pools = self._build_epoch(masked), self._build_epoch(others)
        self._box_capacities = _list_box_capacities(examples)
        height, width = np.max([example.image.shape[:2] for example in examples], axis=0).tolist()
        max_width, max_height = self._compute_max_extent()
        self._largest_shape = height, width
        self.window_shape = int(min(height, max_height)), int(min(width, max_width))
        self._has_instances = lists_objects or any(example.instances for example in examples)
        self._object_capacity = (
            1 << max(_MAX_SHARED_BOX_CAPACITY, *(len(e.boxes.labels) for e in examples)).bit_length()
        )

    def replace_examples(self, relabelled: Sequence[Example]) -> "Sampler":
        """Returns a sampler of the same images in the same order, with the labels of `relabelled`."""
        sampler = copy.copy(self)
        sampler.examples, sampler._box_capacities = relabelled, _list_box_capacities(relabelled)
        return sampler

    def _build_epoch(self, indices: list[int]) -> list[int]:
        """The indices of the examples that one epoch over a pool visits."""
        return indices

    def _compute_max_extent(self) -> np.ndarray:
        """The maximum number of image pixels, in x and y, that one crop reads."""
        return self._crop_size if self._augment.zoom == 1 else np.ceil(self._crop_size * self._augment.zoom) + 3

    def get_step_examples(self, step: int) -> list[Example]:
        return [self.examples[index] for index in self._get_step_indices(step)]

    def _get_step_indices(self, step: int) -> list[int]:
        early_steps, late_steps = min(step, self.masks_first), max(step - self.masks_first, 0)
        mask_row_count = self._batch_size if step < self.masks_first else self._mask_row_count
        row_counts = mask_row_count, self._batch_size - mask_row_count
        sample_counts = (
            early_steps * self._batch_size + late_steps * self._mask_row_count,
            late_steps * (self._batch_size - self._mask_row_count),
        )
        selected_indices = []
        for pool, indices in enumerate(self._pools):
            for position in range(sample_counts[pool], sample_counts[pool] + row_counts[pool]):
                epoch, offset = divmod(position, len(indices))
                order = _compute_epoch_order(self._seed, pool, epoch, len(indices))
                selected_indices.append(indices[order[offset]])
        return selected_indices

    def build_batch(self, step: int, rows: Sequence[int] | None = None) -> Batch:
        """Returns the step's batch, or only its `rows`. Reads no other image. The shapes depend on `step` alone."""
        batch, origins = self.plan_batch(step, rows)
        return batch._replace(**self._copy_windows(origins, self.window_shape))

    def plan_batch(self, step: int, rows: Sequence[int] | None = None) -> tuple[Batch, np.ndarray]:
        """Returns `build_batch` without pixels, and each window's example index, top and left, as int32 `[B, 3]`."""
        all_rows = range(self._batch_size)
        rows = all_rows if rows is None else rows
        indices = self._get_step_indices(step)
        crops = {
            row: self._sample_crop(self.examples[indices[row]], np.random.default_rng([self._seed, 2, step, row]))
            for row in (all_rows if len(self._box_capacities) > 1 else rows)
        }
        box_count = max(len(crop.boxes.labels) for crop in crops.values())
        capacity = next(capacity for capacity in self._box_capacities if capacity >= box_count)
        row_count = len(rows)
        batch = Batch(
            image=None,
            mask=None,
            has_mask=np.zeros(row_count, bool),
            boxes=np.zeros((row_count, capacity, 4), np.float32),
            classes=np.zeros((row_count, capacity), np.int32),
            loose=np.zeros((row_count, capacity), bool),
            warp=np.zeros((row_count, 2, 2), np.float32),
            color=np.zeros((row_count, 3, 4), np.float32),
            objects=np.zeros((row_count, self._object_capacity, 5), np.float32) if self.lists_objects else None,
        )
        origins = [(indices[row], *self._fill_row(batch, index, crops[row])) for index, row in enumerate(rows)]
        return batch, np.array(origins, np.int32)

    def _sample_crop(self, example: Example, rng: np.random.Generator) -> _Crop:
        corners = example.scaled_corners
        start, stride = self._sample_region(np.array(example.image.shape[1::-1]), corners, example.boxes.labels, rng)
        intersects = ((corners[:, 2:] > start[None]) & (corners[:, :2] < (start + stride * self._crop_size)[None])).all(
            1
        )
        boxes = example.boxes._replace(corners=corners).take(intersects & ~example.boxes.has_mask)
        return _Crop(example, start, stride, boxes, rng)

    def count_plane_bytes(self) -> int:
        """The size of `stack_planes`."""
        return len(self.examples) * math.prod(self._largest_shape) * (6 if self._has_instances else 4)

    def stack_planes(self) -> dict[str, np.ndarray]:
        """The per-pixel fields of `Batch` for all whole images, padded to the largest. Windows are slices of them."""
        return self._copy_windows([(index, 0, 0) for index in range(len(self.examples))], self._largest_shape)

    def _copy_windows(self, origins: Sequence[Any] | np.ndarray, shape: tuple[int, int]) -> dict[str, np.ndarray]:
        windows = {
            "image": np.empty((len(origins), *shape, 3), np.uint8),
            "mask": np.full((len(origins), *shape), IGNORE, np.uint8),
        } | ({"instances": np.zeros((len(origins), *shape), np.uint16)} if self._has_instances else {})
        for row, (index, top, left) in enumerate(origins):
            example = self.examples[index]
            height, width = map(min, example.image.shape, shape)
            if (height, width) != shape:
                images.fill_with_mean(windows["image"][row])
            for field, plane in self._load_planes(example).items():
                windows[field][row, :height, :width] = plane[top : top + height, left : left + width]
        return windows

    def _load_planes(self, example: Example) -> dict[str, np.ndarray]:
        mask = example.mask.load() if example.mask else np.broadcast_to(np.uint8(0), example.image.shape[:2])
        keep_boxes = self._uses_boxes or not example.is_dense
        planes = {"image": example.image.load(), "mask": ignore_unlabelled_pixels(example, mask, keep_boxes)}
        return planes | ({"instances": example.instances.load()} if example.instances else {})

    def _fill_row(self, batch: Batch, row: int, crop: _Crop) -> tuple[int, int]:
        """Returns the top and left of the row's window."""
        example, start, stride, boxes, rng = crop
        # The window contains the crop's part of the image, and the preceding pixel if interpolation reads it.
        max_origin = np.maximum(np.subtract(example.image.shape[:2], self.window_shape), 0)[::-1]
        origin = np.clip(np.floor(start) - np.any(stride != 1), 0, max_origin).astype(int)
        batch.has_mask[row] = example.is_dense
        if self.lists_objects:
            rows = slice(1, 1 + len(example.boxes.labels))
            batch.objects[row, rows, :4] = (example.scaled_corners - np.tile(origin, 2)) * ~example.boxes.loose[:, None]
            batch.objects[row, :, 4] = 1
            batch.objects[row, rows, 4] = 1 if example.scores is None else example.scores
        count = len(boxes.labels)
        batch.boxes[row, :count] = boxes.corners - np.tile(origin, 2)
        batch.classes[row, :count], batch.loose[row, :count] = boxes.labels, boxes.loose
        batch.warp[row] = np.column_stack([stride, start - origin])
        if self._augment.flip and rng.random() < 0.5:
            batch.warp[row, 0] = -stride[0], start[0] - origin[0] + stride[0] * self._crop_size[0]
        batch.color[row] = _sample_color_map(self._augment.color, rng)
        return origin[1], origin[0]

    def _sample_region(
        self, size: np.ndarray, corners: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `start` and `stride` of a `_Crop`."""
        stride = np.full(2, self._augment.zoom ** rng.uniform(-1, 1))
        extent = self._crop_size * stride
        low = np.minimum(size - extent, 0) - self._augment.shift
        high = np.maximum(size - extent, 0) + self._augment.shift
        start = rng.uniform(low - 0.5, high + 0.5)
        if len(corners) and rng.random() < self._augment.focus:
            box = _sample_box(corners, labels, rng)
            start = (box[:2] + box[2:]) / 2 - extent * rng.uniform(0.2, 0.8, 2)
        return np.round(np.clip(start, low, high)), stride


class BoxSampler(Sampler):
    """Samples crops that each frame one box, so that the crop itself tells the network where the object is."""

    def _build_epoch(self, indices: list[int]) -> list[int]:
        """Repeats an image in proportion to the sum of its box sides, which approximates its outline length."""
        sums = np.array([compute_box_sides(self.examples[index].scaled_corners).sum() for index in indices])
        return np.repeat(indices, np.ceil(8 * len(sums) * sums / sums.sum()).astype(int)).tolist()

    def _compute_max_extent(self) -> np.ndarray:
        return np.full(2, np.inf)

    def _sample_region(
        self, size: np.ndarray, corners: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        box = _sample_box(corners, labels, rng)
        # The jitter keeps the network from predicting the mask from position alone.
        region = compute_crop_region(box + np.tile(box[2:] - box[:2], 2) * rng.uniform(-_BOX_JITTER, _BOX_JITTER, 4))
        return region[:2], (region[2:] - region[:2]) / self._crop_size


def _list_box_capacities(examples: Sequence[Example]) -> list[int]:
    """The ascending box counts that batches are padded to. Each costs one compilation, if a step needs it."""
    counts = sorted(max(_MIN_BOX_CAPACITY, int((~example.boxes.has_mask).sum())) for example in examples)
    percentile_90 = counts[(len(counts) - 1) * 9 // 10]
    typical, largest = (1 << math.ceil(math.log2(count)) for count in (percentile_90, counts[-1]))
    if largest <= _MAX_SHARED_BOX_CAPACITY:
        return [largest]
    capacities = [min(typical, _MAX_SHARED_BOX_CAPACITY)]
    while capacities[-1] < largest:
        capacities.append(min(capacities[-1] * _BOX_CAPACITY_GROWTH, largest))
    return capacities


def compute_crop_region(box: np.ndarray) -> np.ndarray:
    """The region of a box crop: `box` fills the middle three quarters of each side."""
    margin = (box[2:] - box[:2]) / 6
    return box + np.concatenate([-margin, margin])


def compute_box_sides(corners: np.ndarray) -> np.ndarray:
    """The square root of each box's area."""
    return np.sqrt(np.prod(corners[..., 2:] - corners[..., :2], axis=-1, dtype=np.float64)) + 1e-6


def _sample_box(corners: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each class has the same probability. Within a class, the probability is proportional to the box side."""
    weights = compute_box_sides(corners)
    weights /= np.bincount(labels, weights)[labels]
    return corners[rng.choice(len(corners), p=weights / weights.sum())]


def _sample_color_map(strength: float, rng: np.random.Generator) -> np.ndarray:
    """A random change of brightness, contrast, saturation and white balance, for colours minus `MEAN_COLOR`."""
    brightness, contrast, saturation = 1 + rng.uniform(-strength, strength, 3)
    gain = brightness * (1 + rng.uniform(-strength, strength, 3) / 4)
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    return np.column_stack([gain[:, None] * matrix, (gain - 1) * MEAN_COLOR])
