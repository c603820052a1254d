"""Reduces an output tensor on its device, so that the host receives a few bytes a pixel for any class count."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jboxseg.inference.tiling import Span
from jboxseg.tasks.outputs import BOX_DISTANCE_UNIT, OutputLayout, Outputs

MAX_LOG_DISTANCE = math.log(60000 / BOX_DISTANCE_UNIT)
"""Keeps box distances finite in float16."""
_SIDE_MULTIPLE = 256
"""Upsampled labels are padded to multiples of this side, so that few shapes are compiled."""
_CPU_STRIP_VALUES, _ACCELERATOR_STRIP_VALUES = 1 << 18, 1 << 25
"""Logits are upsampled in strips of at most this many values."""


def compute_labels(logits: Array) -> Array:
    """The uint8 argmax of `Outputs.logits`."""
    return (logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1)).astype(jnp.uint8)


def compute_box_distances(outputs: Outputs) -> Array:
    """The distances in pixels that `Outputs.log_box_distances` stands for."""
    return BOX_DISTANCE_UNIT * jnp.exp(jnp.minimum(outputs.log_box_distances, MAX_LOG_DISTANCE))


@functools.partial(jax.jit, static_argnums=0)
def compute_object_maps(
    layout: OutputLayout, tensor: Array, labels: Array, is_boxed: Array
) -> tuple[Array, Array | None]:
    """Returns the `scores` and `box_distances` of `objects.PixelMaps`. `is_boxed` is `Classes.boxed`."""
    outputs = layout.split_tensor(tensor)
    logits = outputs.class_logits
    probability = 1 / jnp.exp(logits - logits.max(-1, keepdims=True)).sum(-1)
    if not layout.has_boxes:
        return probability, None
    quality = jnp.where(is_boxed[labels], jax.nn.sigmoid(outputs.box_quality[..., 0]), 1)
    return probability * quality, compute_box_distances(outputs).astype(jnp.float16)


def compute_sample_positions(span: Span, scale: float) -> np.ndarray:
    """Returns the centres of `span.output` in the tile's pixel indices. `scale` is the working over the output side."""
    length = span.output.stop - span.output.start
    indices = span.output.start + np.arange(max(1, math.ceil(length / _SIDE_MULTIPLE)) * _SIDE_MULTIPLE)
    positions = ((indices + 0.5) * scale - 0.5).clip(span.read.start, span.read.stop - 1)
    return (positions - span.read.start).astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def upsample_labels(layout: OutputLayout, tensor: Array, rows: Array, columns: Array) -> Array:
    """Returns uint8 `[N, rows, columns]`: the argmax of the logits, sampled bilinearly at those positions."""

    def interpolate_axis(values: Array, positions: Array, axis: int) -> Array:
        indices = positions.astype(jnp.int32)
        before, after = (jnp.take(values, indices + offset, axis, mode="clip") for offset in (0, 1))
        weights = jnp.expand_dims(positions - indices, [other for other in range(4) if other != axis])
        return before + weights * (after - before)

    def label_strip(strip_rows: Array) -> Array:
        logits = layout.split_tensor(interpolate_axis(tensor, strip_rows, 1)).logits
        return compute_labels(interpolate_axis(logits, columns, 2))

    max_values = _CPU_STRIP_VALUES if jax.default_backend() == "cpu" else _ACCELERATOR_STRIP_VALUES
    max_height = max_values // (len(tensor) * len(columns) * layout.widths[0])
    strip_height = max(height for height in range(1, max(1, min(max_height, len(rows))) + 1) if len(rows) % height == 0)
    strips = jax.lax.map(label_strip, rows.reshape(-1, strip_height))
    return jnp.moveaxis(strips, 0, 1).reshape(len(tensor), len(rows), len(columns))
