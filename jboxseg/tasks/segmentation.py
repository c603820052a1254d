"""Segmentation from boxes and masks: the targets, the loss and the metrics."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jboxseg import config, losses
from jboxseg.errors import UserError
from jboxseg.losses.plain import Terms
from jboxseg.ops import augment
from jboxseg.ops.boxes import halve_boxes_randomly, rasterize_boxes
from jboxseg.ops.platform import materialize
from jboxseg.structures.batch import Batch, Targets
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.statistics import Mean
from jboxseg.tasks import methods
from jboxseg.tasks.outputs import OutputLayout, Outputs
from jboxseg.tasks.task import AugmentedBatch, LossInputs, augment_batch

_RECALL_WEIGHT = 0.2
"""The weight of `losses.recall`, relative to `method.overlap`."""
_MAX_BATCH_LOGITS = 1 << 24
"""The loss holds about 20 arrays of the size of the logits. Above this size, it takes one image at a time."""


def make_targets(
    mask: Array, has_mask: Array, boxes: Array, classes: Array, loose: Array, of: Classes, use_all_boxes: bool = False
) -> Targets:
    """Rasterizes the boxes, and merges them with the masks. `of` is the classes; the arrays are as in `Batch`.

    The boxes of an image that has a mask are ignored, unless `use_all_boxes` declares that the mask lacks them.
    """
    coverage = rasterize_boxes(boxes, classes, (mask.shape[1], mask.shape[2]), len(of.names))
    in_box = coverage.max(-1) > 0
    unlabelled = (mask == 0) & (~has_mask[:, None, None] | (in_box & use_all_boxes))
    weak = unlabelled & in_box
    possible = jnp.pad(coverage > 0, [(0, 0)] * 3 + [(1, 0)]) | ~jnp.asarray(of.boxed)[None, None, None]
    known = jax.nn.one_hot(mask, len(of.boxed), dtype=bool) | (mask == IGNORE)[..., None]
    allowed = jnp.where(unlabelled[..., None], possible, known)
    return Targets(jnp.where(weak, coverage.argmax(-1) + 1, mask), weak, allowed, has_mask, boxes, classes, loose)


def _map_images(function: Callable[[Any], Any], batch: Any) -> Any:
    """Calls `function` on batches of one image each, in sequence, and stacks the results."""
    return jax.lax.map(function, jax.tree.map(lambda x: x[:, None], batch))


@dataclass(frozen=True)
class Segmentation:
    classes: Classes
    crop: tuple[int, int]
    method_config: config.Method
    normalization: augment.ColorNormalization = augment.IMAGENET_NORMALIZATION
    has_regions = True

    def __post_init__(self) -> None:
        if self.method.one_class and len(self.classes.names) > 1:
            raise UserError(f"{self.method_name} segments one class. Choose it with data.classes.")

    @property
    def method_name(self) -> str:
        return self.method_config.name

    @property
    def method(self) -> methods.Method:
        return methods.get_method(self.method_config.name)

    @property
    def uses_boxes(self) -> bool:
        return self.method.uses_boxes

    @property
    def labels_boxes(self) -> bool:
        return self.method.labels_boxes

    @property
    def has_teacher(self) -> bool:
        return self.method.has_teacher

    @property
    def output_layout(self) -> OutputLayout:
        is_variance_log = self.method_config.variance == "exponential"
        return OutputLayout(len(self.classes.names), self.method.has_variance, is_variance_log=is_variance_log)

    def prepare_batch(self, batch: Batch, keys: Array) -> AugmentedBatch:
        image, clean, mask = augment_batch(batch, self.crop, self.normalization)
        boxes = jax.vmap(augment.warp_boxes)(batch.boxes, batch.warp)
        if self.method.halves_boxes:
            boxes = jax.vmap(halve_boxes_randomly)(boxes, keys)
        arrays = mask, batch.has_mask, boxes, batch.classes, batch.loose
        rasterize = functools.partial(make_targets, of=self.classes, use_all_boxes=True)
        if self._splits_batch(len(mask)):
            targets = jax.tree.map(lambda x: x[:, 0], _map_images(lambda row: rasterize(*row), arrays))
        else:
            targets = rasterize(*arrays)
        return materialize(AugmentedBatch(image, clean, targets))

    def _splits_batch(self, row_count: int) -> bool:
        return row_count * self.crop[0] * self.crop[1] * len(self.classes.boxed) > _MAX_BATCH_LOGITS

    def name_outputs(self, outputs: Array) -> Outputs:
        return self.output_layout.split_tensor(outputs)

    def compute_loss(self, inputs: LossInputs) -> Terms:
        if not self._splits_batch(len(inputs.targets.labels)):
            return self._compute_terms(inputs)
        compute_row = jax.checkpoint(lambda row: self._compute_terms(row._replace(progress=inputs.progress)))
        return jax.tree.map(jnp.sum, _map_images(compute_row, inputs._replace(progress=None)))  # type: ignore[arg-type]

    def _compute_terms(self, inputs: LossInputs) -> Terms:
        terms = self.method.loss(inputs, self.method_config)
        if self.method_config.overlap > 0:
            logits = inputs.outputs.class_logits
            total, count = losses.dice_loss(logits, inputs.targets)
            terms["overlap"] = Mean(self.method_config.overlap * total, count)
            if len(self.classes.names) > 1:
                total, count = losses.recall(logits, inputs.targets)
                terms["recall"] = Mean(_RECALL_WEIGHT * self.method_config.overlap * total, count)
        return terms

    def compute_metrics(self, outputs: Outputs, targets: Targets) -> Terms:
        """The fractions of box pixels that are predicted as an object (`box_fill`) and flipped (`flipped`)."""

        def compute_fraction(selected: Array) -> Mean:
            return Mean((selected & targets.weak).sum(dtype=jnp.float32), targets.weak.sum(dtype=jnp.float32))

        predicted = outputs.class_logits.argmax(-1)
        metrics = {"box_fill": compute_fraction(jnp.asarray(self.classes.boxed)[predicted])}
        if self.method.flips_labels:
            metrics["flipped"] = compute_fraction(self.find_flipped_pixels(outputs, targets))
        return metrics

    def find_flipped_pixels(self, outputs: Outputs, targets: Targets) -> Array:
        """The pixels whose box label `label_uncertainty` flips."""
        mean, variance = outputs.gaussian
        changed = losses.flipped_labels(mean, targets, margin=self.method_config.margin) != targets.labels
        return targets.weak & changed & (losses.flip_weight(variance, threshold=self.method_config.threshold) > 0)
