"""The regions of an image that the networks see, and the resampling into and out of them.

Boxes and regions are x0 y0 x1 y1 in source pixels. A region may extend past the image.
"""

import math

import numpy as np
from PIL import Image

from jboxseg.structures.image_size import Size

Window = tuple[slice, slice]

CONTEXT_SIDE = 1024
"""SAM's input size, to which a context region is resized."""
_CROP_SCALE = 1.3
"""A crop's sides are this many times the box's."""
_MIN_ASPECT_RATIO = 0.5
_MIN_CROP_PIXELS = 40
_MIN_CONTEXT_PIXELS = 640
_MIN_CONTEXT_RATIO = 6
_MAX_CONTEXT_RATIO = 40
"""A context region longer than `_MIN_CONTEXT_PIXELS` is at most this many times as long as a box in it."""


def compute_crop_region(box: np.ndarray) -> np.ndarray:
    sides = _CROP_SCALE * (box[2:] - box[:2])
    extent = np.maximum(sides, max(_MIN_ASPECT_RATIO * sides.max(), _MIN_CROP_PIXELS))
    return np.tile((box[:2] + box[2:]) / 2, 2) + np.concatenate([-extent, extent]) / 2


def group_by_context(boxes: np.ndarray, size: Size) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns regions of the image, each with the indices of the boxes that one encoder pass over it serves.

    The region is the whole image, except for boxes that would be too small in it. Those get tiles of their own scale.
    """
    limit, groups = np.array(size[::-1]), dict[tuple[float, ...], list[int]]()
    for index, box in enumerate(boxes):
        ratio = max(_MAX_CONTEXT_RATIO * (box[2:] - box[:2]).max() / _MIN_CONTEXT_PIXELS, 1)
        extent = np.minimum(_MIN_CONTEXT_PIXELS << int(math.log2(ratio)), limit)
        # Tiles overlap by a quarter, so the tile whose centre is nearest contains any box of under a quarter tile.
        stride = 0.75 * extent
        start = np.round(((box[:2] + box[2:]) / 2 - extent / 2) / stride) * stride
        start = np.clip(start, 0, limit - extent)
        if (box[:2] < start).any() or (box[2:] > start + extent).any():
            start, extent = np.zeros(2), limit
        groups.setdefault((*start, *(start + extent)), []).append(index)
    whole_image = (0, 0, *limit)
    return [
        (
            np.array(region) if region == whole_image else _shrink_tile(np.array(region), boxes[indices]),
            np.array(indices),
        )
        for region, indices in groups.items()
    ]


def _shrink_tile(tile: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Returns the part of `tile` around its `boxes`, so that sparse boxes are seen at a higher resolution."""
    lower, upper = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    side = max(
        _CROP_SCALE * (upper - lower).max(), _MIN_CONTEXT_RATIO * (boxes[:, 2:] - boxes[:, :2]).max(), _MIN_CROP_PIXELS
    )
    extent = np.minimum(side, tile[2:] - tile[:2])
    start = np.clip((lower + upper - extent) / 2, tile[:2], tile[2:] - extent)
    return np.concatenate([start, start + extent])


def to_region_pixels(boxes: np.ndarray, region: np.ndarray, side: int) -> np.ndarray:
    """Converts `boxes` to the pixels of `region` resized to `side` x `side`."""
    return np.float32((boxes - np.tile(region[:2], 2)) / np.tile(region[2:] - region[:2], 2) * side)


def resample_region(image: Image.Image, region: np.ndarray, side: int, fill: int | tuple[int, ...]) -> np.ndarray:
    """Resizes `region` of `image` to `side` x `side`, with antialiasing. Pixels outside the image get `fill`."""
    scale = np.tile((region[2:] - region[:2]) / side, 2)
    origin = np.tile(region[:2], 2)
    left, top, right, bottom = np.round((np.array([0, 0, *image.size]) - origin) / scale).clip(0, side).astype(int)
    crop = Image.new(image.mode, (side, side), fill)
    if right > left and bottom > top:
        source = (origin + np.array([left, top, right, bottom]) * scale).clip(0, image.size * 2)
        crop.paste(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(source)), (left, top))
    return np.asarray(crop)


def compute_box_window(box: np.ndarray, size: Size) -> Window:
    """The pixels whose centres are inside `box`, and at least one pixel."""
    x0, y0, x1, y1 = (math.ceil(edge - 0.5) for edge in box.tolist())
    x0, y0 = min(x0, size[1] - 1), min(y0, size[0] - 1)
    return slice(y0, max(y1, y0 + 1)), slice(x0, max(x1, x0 + 1))


def sample_window(plane: np.ndarray, region: np.ndarray, window: Window) -> np.ndarray:
    """Samples the square float32 `plane`, which covers `region`, at the source pixels of `window`."""
    rows, columns = window
    bounds = np.array([columns.start, rows.start, columns.stop, rows.stop])
    source = to_region_pixels(bounds, region, len(plane)).clip(0, len(plane))
    size = columns.stop - columns.start, rows.stop - rows.start
    return np.array(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR, tuple(source.tolist())))
