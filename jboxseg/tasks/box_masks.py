"""One class-agnostic mask for each box: the labeller's part of the training step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jboxseg.losses.plain import Terms, compute_dice
from jboxseg.models.box_segmenter import BoxMask
from jboxseg.ops import augment
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.statistics import Mean
from jboxseg.tasks.task import AugmentedBatch, LossInputs

_SCORE_WEIGHT = 0.2


class CropBatch(NamedTuple):
    """Crops around single objects. The fields are NumPy arrays on the host and JAX arrays in the step."""

    image: Any
    """uint8 `[B, S, S, 3]`."""
    coverage: Any
    """uint8 `[B, S, S]`: the fraction of each pixel that the object covers, from 0 to 255."""
    boxes: Any
    """float32 `[B, 4]`, in the crop's pixels."""


def standardize_pixels(pixels: Array) -> Array:
    """Converts uint8 RGB `[N, H, W, 3]` to SAM's float32 input."""
    return augment.standardize_colors(pixels - jnp.asarray(MEAN_COLOR, jnp.float32)[None, None, None])


def _compute_iou(logits: Array, coverage: Array) -> Array:
    mask = logits > 0
    return (mask * coverage).sum((1, 2)) / (jnp.maximum(mask, coverage).sum((1, 2)) + 1)


def _average_rows(values: Array) -> Mean:
    return Mean(values.sum(), jnp.float32(len(values)))


@dataclass(frozen=True)
class BoxMasks:
    has_teacher = False

    def prepare_batch(self, batch: CropBatch, keys: Array) -> AugmentedBatch:
        image = standardize_pixels(batch.image)
        return AugmentedBatch(image, image, batch.coverage / 255, (batch.boxes,))

    def name_outputs(self, outputs: BoxMask) -> BoxMask:
        return outputs

    def compute_loss(self, inputs: LossInputs) -> Terms:
        """Cross-entropy and Dice for the mask, and squared error for its predicted IoU. Objects weigh alike."""
        (logits, predicted_iou), coverage = inputs.outputs, inputs.targets
        dice = compute_dice(jax.nn.sigmoid(logits)[..., None], coverage[..., None], smoothing=1)
        return {
            "labels": _average_rows(optax.sigmoid_binary_cross_entropy(logits, coverage).mean((1, 2))),
            "overlap": _average_rows(1 - dice),
            "score": _average_rows(_SCORE_WEIGHT * (predicted_iou - _compute_iou(logits, coverage)) ** 2),
        }

    def compute_metrics(self, outputs: BoxMask, targets: Array) -> Terms:
        return {"object_iou": _average_rows(_compute_iou(outputs.logits, targets))}
