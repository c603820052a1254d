"""Labels boxes with the close-up model that a run of format 2 to 4 stored. It predicts class maps on box crops."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from PIL import Image
from scipy import special

from jboxseg.data import examples
from jboxseg.data.batches import compute_box_sides, compute_crop_region
from jboxseg.data.examples import Example
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.inference.predictor import Predictor
from jboxseg.labeller import crops
from jboxseg.labeller.merging import compute_expected_iou
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap, Patch

_ENLARGEMENT = 6
_MIN_PEAK_LOGIT = 0.5
_MAX_LOGIT_OFFSET = 30
"""The logit offset is at most this value divided by `sqrt(box area)` in training-scale pixels."""


def label_example(predictor: Predictor, classes: Classes, example: Example) -> list[Instance]:
    """Returns one instance for each box. `classes` are the example's, and are joined to the model's by name."""
    model_classes, boxes = predictor.model_metadata.classes, example.boxes
    instances = examples.load_instances(example, classes)
    rows = np.flatnonzero([instance.bitmap is None for instance in instances])
    windows = {row: crops.compute_box_window(boxes.corners[row], example.size) for row in rows.tolist()}
    class_mask, best_margin = np.zeros(example.size, np.uint8), np.zeros(example.size, np.float32)
    fallback_masks, scores = {}, {}
    for index, logits in _predict_crops(np.asarray(example.image.load()), example.scaled_corners[rows], predictor):
        row, label = int(rows[index]), boxes.labels[rows[index]]
        channel = model_classes.names_with_background.index(classes.names[label - 1])
        margin = logits[..., channel] - logits[..., ~np.array(model_classes.boxed)].max(-1)
        margin = crops.sample_window(margin, compute_crop_region(boxes.corners[row]), windows[row])
        margin += _compute_logit_offset(margin, example.scaled_corners[row])
        scores[row] = round(compute_expected_iou(special.expit(margin)), 4)
        margin += max(0, _MIN_PEAK_LOGIT - margin.max())
        fallback_masks[row] = margin > 0
        np.copyto(class_mask[windows[row]], np.uint8(label), where=margin > best_margin[windows[row]])
        np.maximum(best_margin[windows[row]], margin, out=best_margin[windows[row]])

    owners = _assign_pixels(class_mask, boxes.labels, windows)
    for row, window in windows.items():
        pixels = owners[window] == row
        patch = Patch(window[1].start, window[0].start, pixels if pixels.any() else fallback_masks[row])
        instances[row] = instances[row]._replace(bitmap=Bitmap.from_patch(patch), score=scores[row])
    return instances


def _compute_logit_offset(margin: np.ndarray, box: np.ndarray) -> float:
    """The log odds to add, so that the object is in every row and column of its box."""
    weakest = min(margin.max(0).min(), margin.max(1).min())
    return float(np.clip(_MIN_PEAK_LOGIT - weakest, 0, _MAX_LOGIT_OFFSET / np.maximum(compute_box_sides(box), 1)))


def _select_crop_side(box: np.ndarray, metadata: ModelMetadata) -> int:
    """The smallest crop size of at least `_ENLARGEMENT * sqrt(box area)`, or the largest size if none qualifies."""
    spec = metadata.architecture_spec
    sides = [math.ceil(scale * metadata.box_crop_side / spec.stride) * spec.stride for scale in spec.crop_scales]
    return next((side for side in sides if side >= _ENLARGEMENT * compute_box_sides(box)), sides[-1])


def _predict_crops(pixels: np.ndarray, corners: np.ndarray, predictor: Predictor) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each box's index, and the logits `[side, side, classes + 1]` of its crop."""
    image, metadata = Image.fromarray(pixels), predictor.model_metadata
    sides = np.array([_select_crop_side(box, metadata) for box in corners])
    batch_pixels = 1 << 13 if jax.default_backend() == "cpu" else 1 << 17
    for side in np.unique(sides).tolist():
        indices, batch_size = np.flatnonzero(sides == side), max(1, batch_pixels // side**2)
        for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
            inputs = np.zeros((batch_size, side, side, 3), np.uint8)
            for crop, box in zip(inputs, corners[batch], strict=False):
                extent = tuple(compute_crop_region(box).tolist())
                crop[:] = np.asarray(
                    image.transform(
                        (side, side), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR, fillcolor=MEAN_COLOR
                    )
                )
            _, outputs = predictor.run_network(inputs)
            yield from zip(batch, metadata.output_layout.split_tensor(np.asarray(outputs)).class_logits, strict=False)


def _assign_pixels(class_mask: np.ndarray, labels: np.ndarray, windows: dict[int, crops.Window]) -> np.ndarray:
    """Returns for each pixel the box of its class whose centre is nearest, relative to that box's sides, or -1."""
    nearest, owners = np.full(class_mask.shape, np.inf, np.float32), np.full(class_mask.shape, -1, np.int32)
    for row, window in windows.items():
        dy, dx = (np.linspace(-1, 1, 2 * (span.stop - span.start) + 1, dtype=np.float32)[1::2] for span in window)
        distance = dy[:, None] ** 2 + dx**2
        is_nearer = (class_mask[window] == labels[row]) & (distance < nearest[window])
        nearest[window][is_nearer], owners[window][is_nearer] = distance[is_nearer], row
    return owners
