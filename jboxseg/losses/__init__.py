"""Losses as pure functions. A method returns named `Mean`s; the training loss is the sum of their values.

A shape that starts with `...` allows any leading axes, also under `jax.vmap`. Other ranks are asserted.
"""

from jboxseg.losses.attenuated import faded_boxes, gaussian_error, regression_uncertainty, soft_bootstrap
from jboxseg.losses.edges import balanced_cross_entropy, direction_loss, edge_normals, nms_loss
from jboxseg.losses.plain import class_logits, dice_loss, filled_boxes, masks_only, partial_cross_entropy, recall
from jboxseg.losses.teacher import box_teacher, color_affinity, tightness
from jboxseg.losses.uncertainty import (
    flip_weight,
    flipped_labels,
    label_uncertainty,
    probit_cross_entropy,
    sampled_cross_entropy,
)
from jboxseg.structures.batch import Targets
from jboxseg.structures.statistics import Gaussian, Mean

__all__ = [
    "Gaussian",
    "Mean",
    "Targets",
    "balanced_cross_entropy",
    "box_teacher",
    "class_logits",
    "color_affinity",
    "dice_loss",
    "direction_loss",
    "edge_normals",
    "faded_boxes",
    "filled_boxes",
    "flip_weight",
    "flipped_labels",
    "gaussian_error",
    "label_uncertainty",
    "masks_only",
    "nms_loss",
    "partial_cross_entropy",
    "probit_cross_entropy",
    "recall",
    "regression_uncertainty",
    "sampled_cross_entropy",
    "soft_bootstrap",
    "tightness",
]
