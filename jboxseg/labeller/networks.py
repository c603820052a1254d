"""The labeller's two networks, each of which maps an image and its boxes to one `LogitMap` for each box."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from jboxseg.labeller import crops, devices
from jboxseg.models.box_segmenter import BoxSegmenter
from jboxseg.models.sam2 import ImageFeatures, Sam2
from jboxseg.ops import platform, runtime
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.tasks.box_masks import standardize_pixels

_ACCELERATOR_BATCH_SIZE = 32


class LogitMap(NamedTuple):
    """One network's prediction for one box. Its size is the network's, whatever that of the box."""

    plane: np.ndarray
    """Square float32 logits that cover `region`."""
    region: np.ndarray
    predicted_iou: float


def _segment_crops(size: str, dtype: Any, params: Any, pixels: Array, boxes: Array) -> tuple[Array, Array]:
    with runtime.use_precision(dtype):
        return BoxSegmenter(size).apply({"params": params}, standardize_pixels(pixels).astype(dtype), boxes)  # type: ignore[return-value]


def _encode_context(size: str, dtype: Any, params: Any, pixels: Array) -> Any:
    with runtime.use_precision(dtype):
        return Sam2(size).apply({"params": params}, standardize_pixels(pixels).astype(dtype), method="encode_image")


def _decode_context(size: str, dtype: Any, params: Any, features: ImageFeatures, boxes: Array) -> tuple[Array, Array]:
    with runtime.use_precision(dtype):
        masks: Any = Sam2(size).apply({"params": params}, features, boxes, method="decode_boxes")
    return masks.logits[..., 0].astype(jnp.float32), masks.predicted_iou[:, 0]


class CropNetwork:
    """Sees a crop around each box. Crops of different images share batches."""

    def __init__(self, size: str, params: Any, crop_side: int, dtype: Any) -> None:
        # A CPU needs a batch only for small crops, whose matrix products have too few rows.
        cpu_batch_size = 4 if crop_side <= 128 else 1
        batch_size = cpu_batch_size if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_SIZE
        segment = devices.compile_on_demand(_segment_crops, size, dtype)
        self._batcher, self._side = devices.SharedBatcher(segment, devices.DevicePool(params), batch_size), crop_side

    def predict_logits(self, image: Image.Image, boxes: np.ndarray) -> list[LogitMap]:
        regions, side = [crops.compute_crop_region(box) for box in boxes], self._side
        rows = [
            (crops.resample_region(image, region, side, MEAN_COLOR), crops.to_region_pixels(box, region, side))
            for box, region in zip(boxes, regions, strict=True)
        ]
        outputs = zip(regions, self._batcher.run_rows(rows), strict=True)
        return [LogitMap(plane, region, float(predicted_iou)) for region, (plane, predicted_iou) in outputs]


class ContextNetwork:
    """SAM with its published weights, which sees the whole image, or a large tile of it."""

    def __init__(self, size: str, params: Any, dtype: Any) -> None:
        self._pool = devices.DevicePool(params)
        self._encode = devices.compile_on_demand(_encode_context, size, dtype)
        self._decode = devices.compile_on_demand(_decode_context, size, dtype)

    def predict_logits(self, image: Image.Image, boxes: np.ndarray) -> list[LogitMap]:
        maps, batch_size = {}, 1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_SIZE // 2
        for region, indices in crops.group_by_context(boxes, (image.height, image.width)):
            pixels = crops.resample_region(image, region, crops.CONTEXT_SIDE, MEAN_COLOR)
            with self._pool.acquire_params() as params:
                decode = functools.partial(self._decode, params, self._encode(params, pixels[None]))
                for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
                    rows = [(box,) for box in crops.to_region_pixels(boxes[batch], region, crops.CONTEXT_SIDE)]
                    outputs = devices.run_padded_batch(decode, rows, batch_size)
                    for index, (plane, predicted_iou) in zip(batch, outputs, strict=True):
                        maps[index] = LogitMap(plane, region, float(predicted_iou))
            # Small allocations fragment the encoder's freed buffer, so the heap would grow with each pass.
            platform.release_freed_memory()
        return [maps[index] for index in range(len(boxes))]
