"""Zoom, flip, crop and colour on the device. `warp` and `color` are as in `Batch`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.classes import IGNORE


class ColorNormalization(NamedTuple):
    """The mean and standard deviation of each RGB channel, on the scale from 0 to 255."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


COLOR_SCALE = (58.395, 57.12, 57.375)
"""The standard deviation of ImageNet."""
IMAGENET_NORMALIZATION = ColorNormalization(MEAN_COLOR, COLOR_SCALE)


def _compute_sample_positions(warp: Array, length: int) -> Array:
    step, origin = warp
    return origin + step * (jnp.arange(length) + 0.5)


def _take_with_fill(x: Array, index: Array, axis: int, fill: int) -> Array:
    index = jnp.where(index < 0, x.shape[axis], index).astype(jnp.int32)
    return jnp.take(x, index, axis, mode="fill", fill_value=fill)


def warp_image(image: Array, warp: Array, size: tuple[int, int]) -> Array:
    """Samples uint8 `[h, w, 3]` bilinearly. Returns float32 minus the mean colour, zero outside."""
    x = image - jnp.asarray(MEAN_COLOR, jnp.float32)[None, None]
    for axis in (0, 1):
        position = _compute_sample_positions(warp[1 - axis], size[axis]) - 0.5
        low = jnp.floor(position)
        weight = jnp.expand_dims(position - low, (1 - axis, 2))
        x = (1 - weight) * _take_with_fill(x, low, axis, 0) + weight * _take_with_fill(x, low + 1, axis, 0)
    return x


def warp_mask(mask: Array, warp: Array, size: tuple[int, int]) -> Array:
    """Samples `[h, w]` at the nearest pixel, `IGNORE` outside."""
    for axis in (0, 1):
        mask = _take_with_fill(mask, jnp.floor(_compute_sample_positions(warp[1 - axis], size[axis])), axis, IGNORE)
    return mask.astype(jnp.int32)


def warp_boxes(boxes: Array, warp: Array) -> Array:
    """Moves `[n, 4]` boxes from the window's pixels to the crop's."""
    step, origin = warp.T[:, None, None]
    corners = (boxes.reshape(-1, 2, 2) - origin) / step
    return jnp.concatenate([corners.min(1), corners.max(1)], axis=-1)


def transform_colors(centred: Array, color: Array) -> Array:
    """Applies an affine map `[3, 4]` to the output of `warp_image`, clipped to the range of 8-bit pixels."""
    mean = jnp.asarray(MEAN_COLOR, jnp.float32)[None, None]
    mixed = sum(centred[..., i, None] * color[None, None, :, i] for i in range(3)) + color[None, None, :, 3]
    return jnp.clip(mixed, -mean, 255 - mean)


def standardize_colors(centred: Array, normalization: ColorNormalization = IMAGENET_NORMALIZATION) -> Array:
    """Standardizes `[..., 3]` colours from which `MEAN_COLOR` has been subtracted."""
    offset, std = (
        np.float32(x).reshape(*[1] * (centred.ndim - 1), 3)
        for x in (np.subtract(MEAN_COLOR, normalization.mean), normalization.std)
    )
    return (centred + offset if offset.any() else centred) / std
