"""Segmentation into separate objects: beside its class, each pixel of an object predicts that object's box."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.losses.boxes import dense_box_loss
from jboxseg.losses.plain import Terms
from jboxseg.ops import augment
from jboxseg.ops.boxes import accumulate_boxes, compute_box_spans
from jboxseg.ops.platform import materialize
from jboxseg.structures.batch import Batch, Targets
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.statistics import Mean
from jboxseg.tasks.outputs import BOX_DISTANCE_UNIT, OutputLayout
from jboxseg.tasks.segmentation import Segmentation
from jboxseg.tasks.task import AugmentedBatch, LossInputs

_MIN_DISTANCE = 0.5
"""In pixels. It applies to a pixel of a mask that lies on or outside a side of its box."""


def add_box_targets(targets: Targets, owners: Array, objects: Array, classes: Classes) -> Targets:
    """Returns `targets` with `weights`, `log_box_distances` and `box_weights`.

    A pixel of a mask gets the box of its owner. A `weak` pixel gets the box that covers it, unless there are several.
    Boxes are not clipped to the crop, so the parts of a large object agree on one box.

    Args:
        targets: from `segmentation.make_targets`.
        owners: integers `[B, H, W]`: each pixel's row of `objects`.
        objects: as in `Batch`, in the crop's pixels.
        classes: a pixel of a class without boxes has no box, even inside one.
    """
    size = targets.labels.shape[1], targets.labels.shape[2]
    owned = jax.vmap(lambda table, rows: table.take(rows, 0, mode="clip"))(objects, owners)
    values = jnp.concatenate([targets.boxes * ~targets.loose[..., None], targets.classes[..., None] > 0], -1)
    sums = accumulate_boxes(*compute_box_spans(targets.boxes, size), values)
    boxes = jnp.where(targets.weak[..., None], sums[..., :4] * (sums[..., 4:] == 1), owned[..., :4])
    x0, y0, x1, y1 = jnp.unstack(materialize(boxes), axis=-1)
    x, y = jnp.arange(size[1])[None, None] + 0.5, jnp.arange(size[0])[None, :, None] + 0.5
    distances = jnp.maximum(jnp.stack([x - x0, y - y0, x1 - x, y1 - y], -1), _MIN_DISTANCE)
    weights, area = owned[..., 4], (x1 - x0) * (y1 - y0)
    is_object = (targets.labels != IGNORE) & jnp.asarray(classes.boxed).take(targets.labels, mode="clip") & (area > 0)
    return targets._replace(
        weights=weights,
        log_box_distances=jnp.log(distances / BOX_DISTANCE_UNIT),
        # An object's total weight grows with its side instead of its area, so large objects do not dominate.
        box_weights=jnp.where(is_object, weights * jax.lax.rsqrt(jnp.maximum(area, 1)), 0),
    )


@dataclass(frozen=True)
class InstanceSegmentation(Segmentation):
    """Adds `dense_box_loss` to the loss of any method."""

    @property
    def output_layout(self) -> OutputLayout:
        return super().output_layout._replace(has_boxes=True)

    def prepare_batch(self, batch: Batch, keys: Array) -> AugmentedBatch:
        augmented = super().prepare_batch(batch, keys)
        owners = jax.vmap(functools.partial(augment.warp_mask, size=self.crop))(batch.instances, batch.warp)
        objects = batch.objects.at[..., :4].set(jax.vmap(augment.warp_boxes)(batch.objects[..., :4], batch.warp))
        targets = add_box_targets(augmented.targets, owners, objects, self.classes)
        return augmented._replace(targets=materialize(targets))

    def compute_loss(self, inputs: LossInputs) -> Terms:
        outputs, targets = inputs.outputs, inputs.targets
        terms = dense_box_loss(
            outputs.log_box_distances, outputs.box_quality[..., 0], targets.log_box_distances, targets.box_weights
        )
        weight = self.method_config.box_weight
        return super().compute_loss(inputs) | {name: Mean(weight * x.total, x.count) for name, x in terms.items()}
