"""For each `method.name`: its loss, its network outputs and its sampling defaults."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jboxseg import config, losses
from jboxseg.losses.plain import Terms
from jboxseg.registry import Registry
from jboxseg.structures.statistics import Gaussian
from jboxseg.tasks.task import LossInputs


class Method(NamedTuple):
    loss: Callable[[LossInputs, config.Method], Terms]
    uses_boxes: bool = True
    has_variance: bool = False
    """The network has a second output for each logit."""
    has_teacher: bool = False
    """Training keeps a moving average of the weights."""
    mask_share: float = 0.5
    """The default of `data.mask_share`."""
    masks_first: float = 0.25
    """The default of `method.masks_first`."""
    overlap: float = 0.3
    """The default of `method.overlap`."""
    labels_boxes: bool = False
    """The labeller converts the boxes to masks before training starts."""
    flips_labels: bool = False
    halves_boxes: bool = False
    one_class: bool = False


def _compute_label_uncertainty(inputs: LossInputs, method_config: config.Method) -> Terms:
    return losses.label_uncertainty(
        inputs.outputs.gaussian,
        inputs.targets,
        inputs.keys,
        threshold=method_config.threshold,
        blend=method_config.flip == "blend",
        margin=method_config.margin,
        samples=method_config.samples,
    )


def _compute_regression_uncertainty(inputs: LossInputs, method_config: config.Method) -> Terms:
    # The output is measured from 0.5, so that its sign decides the label, as a logit's does.
    mean, variance = inputs.outputs.gaussian
    return losses.regression_uncertainty(
        Gaussian(mean + 0.5, variance),
        inputs.targets,
        boxes_only=method_config.variance_in == "boxes",
        floor=method_config.variance_floor,
    )


def _compute_box_teacher(inputs: LossInputs, method_config: config.Method) -> Terms:
    assert inputs.teacher is not None
    return losses.box_teacher(
        inputs.outputs.logits,
        inputs.teacher.logits,
        inputs.image,
        inputs.targets,
        trust=jnp.minimum(inputs.progress / 0.3, 1),
        prior=method_config.prior,
        confidence=method_config.confidence,
        tightness_weight=method_config.tightness,
        affinity_weight=method_config.affinity,
    )


def _compute_filled_boxes(inputs: LossInputs, method_config: config.Method) -> Terms:
    return losses.filled_boxes(inputs.outputs.logits, inputs.targets)


_METHODS = {
    # The labeller has replaced every box by a mask, so this loss is the plain cross-entropy.
    "close_up": Method(_compute_filled_boxes, labels_boxes=True, mask_share=0.2, masks_first=0.0),
    "box_teacher": Method(_compute_box_teacher, has_teacher=True, mask_share=0.2, masks_first=0.0),
    "masks_only": Method(lambda inputs, _: losses.masks_only(inputs.outputs.logits, inputs.targets), uses_boxes=False),
    "filled_boxes": Method(_compute_filled_boxes),
    "halved_boxes": Method(_compute_filled_boxes, halves_boxes=True),
    "faded_boxes": Method(lambda inputs, _: losses.faded_boxes(inputs.outputs.logits, inputs.targets)),
    "soft_bootstrap": Method(
        lambda inputs, method_config: losses.soft_bootstrap(
            inputs.outputs.logits, inputs.targets, beta=method_config.beta
        )
    ),
    "regression_uncertainty": Method(_compute_regression_uncertainty, has_variance=True, overlap=0.0, one_class=True),
    "label_uncertainty": Method(_compute_label_uncertainty, has_variance=True, flips_labels=True),
}
_REGISTRY = Registry("method.name", _METHODS)
NAMES = _REGISTRY.built_in_names


def register_method(name: str, method: Method) -> None:
    """Makes `method.name=name` select `method`."""
    _REGISTRY.add_entry(name, method)


def get_method(name: str) -> Method:
    return _REGISTRY.get_entry(name)
