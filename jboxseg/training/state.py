"""Everything that changes during training. A checkpoint is exactly this."""

from typing import Any

from flax import struct
from jax import Array

from jboxseg.models.network import FROZEN

Variables = dict[str, Any]


def select_trainable(variables: Variables) -> Variables:
    """The collections that a step changes."""
    return {name: collection for name, collection in variables.items() if name != FROZEN}


def select_mutable(variables: Variables) -> Variables:
    """The collections that the forward pass updates, such as `batch_stats`."""
    return {name: collection for name, collection in select_trainable(variables).items() if name != "params"}


@struct.dataclass
class TrainState:
    step: Array
    key: Array
    """The run's raw key. Each step folds its own number in, so it never changes."""
    variables: Variables
    """The network's collections: `params`, and any of `batch_stats` and `frozen`."""
    optimizer: Any
    teacher: Variables | None
    """A moving average of the trainable variables, for methods that have a teacher."""
    skipped: Array
    """The number of consecutive steps whose loss or gradient was not finite."""
