"""The interface between the trainer and a task, and the augmentation that segmentation and edges share."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from jboxseg.losses.plain import Terms
from jboxseg.ops import augment
from jboxseg.ops.platform import materialize
from jboxseg.structures.batch import Batch


class AugmentedBatch(NamedTuple):
    """The result of `Task.prepare_batch`."""

    image: Array
    """Standardized, `[B, H, W, 3]`."""
    clean: Array
    """The same with its colours unchanged, for a teacher."""
    targets: Any
    """The task's own record of the labels."""
    prompts: tuple[Array, ...] = ()
    """The network's positional arguments after the image."""


class LossInputs(NamedTuple):
    """The arguments of `Task.compute_loss`."""

    outputs: Any
    """The result of `Task.name_outputs`."""
    image: Array
    """Standardized, without the change of colours."""
    targets: Any
    keys: Array
    """One random key for each image."""
    progress: Array
    """The completed fraction of training."""
    teacher: Any
    """The teacher's outputs, for a task that has one."""


class Task(Protocol):
    @property
    def has_teacher(self) -> bool:
        """Whether training keeps a moving average of the weights."""

    def prepare_batch(self, batch: Any, keys: Array) -> AugmentedBatch: ...

    def name_outputs(self, outputs: Any) -> Any:
        """Converts the network's float32 return value to a record with named fields."""

    def compute_loss(self, inputs: LossInputs) -> Terms:
        """Named terms, whose values add up to the loss."""

    def compute_metrics(self, outputs: Any, targets: Any) -> Terms:
        """Values to log that are not part of the loss."""


def augment_batch(
    batch: Batch, crop: tuple[int, int], normalization: augment.ColorNormalization = augment.IMAGENET_NORMALIZATION
) -> tuple[Array, Array, Array]:
    """`AugmentedBatch.image`, `AugmentedBatch.clean`, and the mask on the same pixels."""
    image = jax.vmap(functools.partial(augment.warp_image, size=crop))(batch.image, batch.warp)
    mask = jax.vmap(functools.partial(augment.warp_mask, size=crop))(batch.mask, batch.warp)
    image, mask = materialize((image, mask))
    return (
        augment.standardize_colors(jax.vmap(augment.transform_colors)(image, batch.color), normalization),
        augment.standardize_colors(image, normalization),
        mask,
    )
