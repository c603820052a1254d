"""The variance that a model has learned, and the box labels that it would flip."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jboxseg import config, losses
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.losses.plain import class_logits
from jboxseg.tasks.segmentation import Segmentation, make_targets


class Uncertainty(NamedTuple):
    """The maps of one image, at its working size."""

    variance: np.ndarray
    """float32 `[classes + 1, h, w]`: σ² of each label's logit. With one class, that of background is 0."""
    box_labels: np.ndarray
    """uint8 `[h, w]`: the filled boxes."""
    flipped_labels: np.ndarray
    """uint8 `[h, w]`: `box_labels` after the flips of `label_uncertainty`."""

    @property
    def flipped(self) -> np.ndarray:
        """bool `[classes + 1, h, w]`: the pixels of each label's boxes that are flipped to another label."""
        is_changed = self.box_labels != self.flipped_labels
        return is_changed & (self.box_labels == np.arange(len(self.variance))[:, None, None])


def compute_uncertainty(
    metadata: ModelMetadata, method_config: config.Method, tensor: np.ndarray, corners: np.ndarray, labels: np.ndarray
) -> Uncertainty:
    """`tensor` is `[h, w, outputs]` and has variances. `corners` `[n, 4]` are in its pixels, and `labels` from 1."""
    padding = 64 - len(labels) % 64  # So that images share a compilation.
    corners, labels = np.pad(corners, ((0, padding), (0, 0))), np.pad(labels, (0, padding))
    maps = _compute_maps(metadata, method_config, tensor[None], np.float32(corners[None]), np.int32(labels[None]))
    return Uncertainty(*(np.array(values)[0] for values in maps))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_maps(
    metadata: ModelMetadata, method_config: config.Method, tensor: Array, corners: Array, labels: Array
) -> tuple[Array, Array, Array]:
    mask, loose = jnp.zeros(tensor.shape[:3], int), jnp.zeros(labels.shape, bool)
    targets = make_targets(mask, jnp.zeros(1, bool), corners, labels, loose, metadata.classes)
    outputs = metadata.output_layout.split_tensor(tensor)
    task = Segmentation(metadata.classes, (mask.shape[1], mask.shape[2]), method_config)
    is_flipped = task.find_flipped_pixels(outputs, targets) & task.method.flips_labels
    new_labels = losses.flipped_labels(outputs.logits, targets, margin=method_config.margin)
    return (
        jnp.moveaxis(class_logits(outputs.gaussian.variance), -1, 1),
        jnp.uint8(targets.labels),
        jnp.uint8(jnp.where(is_flipped, new_labels, targets.labels)),
    )
