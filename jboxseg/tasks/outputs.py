"""The layout of the output tensor of segmentation and edge networks. No other module indexes its channels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jboxseg.losses.plain import class_logits
from jboxseg.structures.statistics import Gaussian

_MIN_VARIANCE = 1e-6
_MAX_LOG_VARIANCE = 15.0
"""The losses of flipping have no finite optimum for the variance, so its exponential needs a bound."""
BOX_DISTANCE_UNIT = 16.0
"""The distance in pixels that a raw box output of 0 stands for."""


class Outputs(NamedTuple):
    """The parts of an output tensor, as NumPy or JAX arrays with channels last. Absent parts are `None`."""

    logits: Any
    """One channel for a single class, as in the thesis. Otherwise one for background and one for each class."""
    raw_variance: Any = None
    """The variance of each logit, before the softplus."""
    log_variance: Any = None
    """Its logarithm, in place of `raw_variance`."""
    log_box_distances: Any = None
    """From the pixel's centre to the left, top, right and bottom of its object's box, over `BOX_DISTANCE_UNIT`."""
    box_quality: Any = None
    """One channel: the logit of the IoU between that box and the true one."""
    side_edges: Any = None
    """Each class's edge logits, from the last layer alone."""
    fused_edges: Any = None
    """Each class's edge logits after fusion with early features. These are the predicted edges."""

    @property
    def class_logits(self) -> Any:
        """`[..., classes + 1]`, for any class count."""
        return class_logits(self.logits)

    @property
    def gaussian(self) -> Gaussian:
        """The distribution of the logits."""
        if self.log_variance is not None:
            return Gaussian(self.logits, jnp.exp(jnp.minimum(self.log_variance, _MAX_LOG_VARIANCE)) + _MIN_VARIANCE)
        return Gaussian(self.logits, jax.nn.softplus(self.raw_variance) + _MIN_VARIANCE)


class OutputLayout(NamedTuple):
    """Which fields of `Outputs` a network has. They are concatenated in field order."""

    class_count: int
    """Without background."""
    has_variance: bool = False
    has_edges: bool = False
    has_boxes: bool = False
    is_variance_log: bool = False

    @property
    def widths(self) -> tuple[int, ...]:
        """The channel count of each field of `Outputs`."""
        logit_count = 1 if self.class_count == 1 else self.class_count + 1
        edge_count = self.class_count * self.has_edges
        variance_count = logit_count * self.has_variance
        variance_counts = (0, variance_count) if self.is_variance_log else (variance_count, 0)
        return logit_count, *variance_counts, 4 * self.has_boxes, self.has_boxes, edge_count, edge_count

    @property
    def channel_count(self) -> int:
        return sum(self.widths)

    def split_tensor(self, tensor: Any) -> Outputs:
        """Splits a NumPy or JAX array `[..., channel_count]`."""
        parts, start = [], 0
        for width in self.widths:
            parts.append(tensor[..., start : start + width] if width else None)
            start += width
        return Outputs(*parts)
