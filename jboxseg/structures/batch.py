"""A training batch, and the targets that the step derives from it.

Labels are 0 for background, 1.. for `data.classes` and `IGNORE` for pixels excluded from losses and scores. Boxes are
x0 y0 x1 y1 in pixels with far edges exclusive, and pixel i covers [i, i + 1).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jax import Array
MEAN_COLOR = (124, 116, 104)
"""ImageNet's mean. It pads images, and is subtracted from the networks' input."""


class Batch(NamedTuple):
    """Windows of cached images, and the parameters of their augmentation. Only `n` varies within a run.

    The fields are NumPy arrays on the host and JAX arrays in the step.
    """

    image: Any
    """uint8 `[B, h, w, 3]`."""
    mask: Any
    """uint8 `[B, h, w]`, `IGNORE` past the image's border. Background throughout for a box-only image."""
    has_mask: Any
    """bool `[B]`: whether `mask` labels the whole image."""
    boxes: Any
    """float32 `[B, n, 4]` in the window's pixels, padded with empty boxes: the crop's objects that `mask` lacks."""
    classes: Any
    """int32 `[B, n]`, 0 for padding."""
    loose: Any
    """bool `[B, n]`: the object need not reach its box's sides, as with a group."""
    warp: Any
    """float32 `[B, 2, 2]`: for x and y, (step, origin). Crop position p lies at origin + step * p in the window."""
    color: Any
    """float32 `[B, 3, 4]`: an affine map of RGB."""
    instances: Any = None
    """uint16 `[B, h, w]`: instance ids, for edges between instances. With `objects`, each pixel's row of it."""
    objects: Any = None
    """float32 `[B, m, 5]`: the box and the mask's score of all objects of the image, from row 1 on. The box is in the
    window's pixels. It is empty for a group, for padding, and in row 0, which stands for no object."""


class Targets(NamedTuple):
    """The label information for each pixel of an augmented batch."""

    labels: Array
    """int32 `[B, H, W]`: the mask's label; where `weak`, the box's."""
    weak: Array
    """bool `[B, H, W]`: pixels inside a box that no mask labels."""
    allowed: Array
    """bool `[B, H, W, classes + 1]`: the labels that the pixel may truly have. All of them where it is ignored."""
    has_mask: Array
    """bool `[B]`."""
    boxes: Array
    """float32 `[B, n, 4]` in the crop's pixels, not clipped to it."""
    classes: Array
    """int32 `[B, n]`, 0 for padding."""
    loose: Array
    """bool `[B, n]`."""
    weights: Array | None = None
    """float32 `[B, H, W]`: the weight of each pixel's label: in a box whose mask is model-made, that mask's score."""
    log_box_distances: Array | None = None
    """float32 `[B, H, W, 4]`: the box of each pixel's object, as in `Outputs`."""
    box_weights: Array | None = None
    """float32 `[B, H, W]`: the weight of that box, or 0 if the pixel has none."""
