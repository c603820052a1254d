"""The losses of a dense box output, in which each pixel of an object predicts that object's box."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jboxseg.structures.statistics import Mean


def compute_log_iou(log_distances: Array, true_log_distances: Array) -> Array:
    """The logarithm of the IoU of two boxes that contain the same point.

    Args:
        log_distances: `[..., 4]`: the logarithms of the distances from the point to the left, top, right and bottom.
        true_log_distances: the same for the other box, in the same unit.

    Returns:
        `[...]`, at most 0. It is computed from logarithms, so it is finite for all finite inputs.
    """
    chex.assert_equal_shape([log_distances, true_log_distances])
    chex.assert_shape(log_distances, (..., 4))

    def compute_log_area(sides: Array) -> Array:
        left, top, right, bottom = jnp.unstack(sides, axis=-1)
        return jnp.logaddexp(left, right) + jnp.logaddexp(top, bottom)

    intersection = compute_log_area(jnp.minimum(log_distances, true_log_distances))
    area_sum = jnp.logaddexp(compute_log_area(log_distances), compute_log_area(true_log_distances))
    # The intersection is at most half of the sum, so the argument of log1p is at least -0.5.
    return intersection - area_sum - jnp.log1p(-jnp.exp(intersection - area_sum))


def dense_box_loss(log_distances: Array, quality: Array, true_log_distances: Array, weights: Array) -> dict[str, Mean]:
    """The weighted means of `-log IoU`, and of the cross-entropy between `sigmoid(quality)` and that IoU.

    The IoU is a constant in the second term, so that the boxes cannot get worse in order to be predictable.

    Args:
        log_distances: `[..., 4]`, as in `compute_log_iou`.
        quality: `[...]`: the logit of the predicted IoU.
        true_log_distances: `[..., 4]`. They must be finite even where the weight is 0.
        weights: `[...]`, 0 for a pixel that has no box.

    References:
        Yu et al., "UnitBox: An Advanced Object Detection Network", 2016, for the first term. Hou et al., "Real-Time
        Panoptic Segmentation from Dense Detections", 2020, for grouping pixels by their boxes.
    """
    chex.assert_equal_shape([quality, weights])
    log_iou = compute_log_iou(log_distances, true_log_distances)
    cross_entropy = optax.sigmoid_binary_cross_entropy(quality, jax.lax.stop_gradient(jnp.exp(log_iou)))
    count = weights.sum()
    return {"box": Mean(-(weights * log_iou).sum(), count), "quality": Mean((weights * cross_entropy).sum(), count)}
