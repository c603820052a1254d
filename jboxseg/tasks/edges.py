"""Semantic edges from masks: the targets and the loss."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jboxseg import config, losses
from jboxseg.losses.plain import Terms
from jboxseg.ops import augment, boundaries
from jboxseg.ops.platform import materialize
from jboxseg.structures.batch import Batch
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.statistics import Mean
from jboxseg.tasks.outputs import OutputLayout, Outputs
from jboxseg.tasks.task import AugmentedBatch, LossInputs, augment_batch


class EdgeTargets(NamedTuple):
    labels: Array
    """int32 `[B, H, W]`."""
    edges: Array
    """bool `[B, classes, H, W]`: the pixels within `edges.radius` of the other side of a boundary."""
    ridge: Array
    """The same for a radius of 1: the pixels at which the thinning losses require a maximum."""


@dataclass(frozen=True)
class Edges:
    """STEAL (Acuna, Kar and Fidler, 2019), with an additional output for regions."""

    classes: Classes
    crop: tuple[int, int]
    edges_config: config.Edges
    normalization: augment.ColorNormalization = augment.IMAGENET_NORMALIZATION
    method_name = "steal"
    has_teacher = False
    uses_boxes = False
    labels_boxes = False

    @property
    def has_regions(self) -> bool:
        """Whether the logits are trained."""
        return self.edges_config.regions > 0

    @property
    def output_layout(self) -> OutputLayout:
        return OutputLayout(len(self.classes.names), has_edges=True)

    def prepare_batch(self, batch: Batch, keys: Array) -> AugmentedBatch:
        image, clean, labels = augment_batch(batch, self.crop, self.normalization)
        instances = batch.instances
        if instances is not None:
            instances = materialize(
                jax.vmap(functools.partial(augment.warp_mask, size=self.crop))(instances, batch.warp)
            )
        edges, ridge = (
            boundaries.find_class_edges(
                labels, instances, len(self.classes.names), boundaries.list_disk_offsets(radius)
            )
            for radius in (self.edges_config.radius, 1)
        )
        return materialize(AugmentedBatch(image, clean, EdgeTargets(labels, edges, ridge)))

    def name_outputs(self, outputs: Array) -> Outputs:
        return self.output_layout.split_tensor(outputs)

    def compute_loss(self, inputs: LossInputs) -> Terms:
        """The edge terms are sums, as in the paper, each divided by the number of edge pixels."""
        edges_config, class_count = self.edges_config, len(self.classes.names)
        labels, edges, ridge = inputs.targets
        side, fused = materialize(
            [jnp.moveaxis(x, -1, 1) for x in (inputs.outputs.side_edges, inputs.outputs.fused_edges)]
        )
        labelled, edge_count = labels != IGNORE, edges.sum(dtype=jnp.float32)
        terms = {
            name: Mean(losses.balanced_cross_entropy(logits, edges, labelled).sum(), edge_count)
            for name, logits in (("side", side), ("edges", fused))
        }
        strength, normals = materialize(jax.nn.sigmoid(fused)), losses.edge_normals(ridge)
        if edges_config.nms:
            loss = losses.nms_loss(strength, normals, reach=edges_config.reach, temperature=edges_config.temperature)
            terms["nms"] = Mean(edges_config.nms * jnp.where(ridge, loss, 0).sum(), edge_count)
        if edges_config.direction:
            loss = losses.direction_loss(losses.edge_normals(strength), normals)
            terms["direction"] = Mean(edges_config.direction * jnp.where(ridge, loss, 0).sum(), edge_count)
        if edges_config.regions:
            allowed = jax.nn.one_hot(labels, class_count + 1, dtype=bool) | ~labelled[..., None]
            loss = losses.partial_cross_entropy(inputs.outputs.class_logits, allowed)
            terms["regions"] = Mean(edges_config.regions * loss.sum(), labelled.sum(dtype=jnp.float32))
        return terms

    def compute_metrics(self, outputs: Outputs, targets: EdgeTargets) -> Terms:
        return {}
