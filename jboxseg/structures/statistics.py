"""Normal distributions and exactly summable means."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jax import Array


class Gaussian(NamedTuple):
    """A normal distribution over each logit."""

    mean: Array
    variance: Array


class Mean(NamedTuple):
    """A mean stored as a sum and a count, so that it can be summed exactly over devices and steps."""

    total: Array
    count: Array  # type: ignore[assignment]  # Shadows the unused `tuple.count`.
