"""The networks, as Linen modules from standardized images `[N, H, W, 3]` to `[N, H, W, outputs]`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from jboxseg.models.casenet import CASENet
from jboxseg.models.dinov2 import DINOv2Segmenter
from jboxseg.models.erfnet import ERFNet
from jboxseg.models.network import Network
from jboxseg.models.pretrained import DINOV2_SMALL, RESNETS, Backbone
from jboxseg.models.pyramid import DINOv2Pyramid
from jboxseg.models.resnet import ResNetSegmenter
from jboxseg.models.small_field import SmallField
from jboxseg.ops.augment import IMAGENET_NORMALIZATION, ColorNormalization
from jboxseg.registry import Registry

__all__ = [
    "Architecture",
    "Backbone",
    "CASENet",
    "DINOv2Pyramid",
    "DINOv2Segmenter",
    "ERFNet",
    "Network",
    "ResNetSegmenter",
    "SmallField",
    "architecture",
    "register_architecture",
]


class Architecture(NamedTuple):
    build: Callable[..., Network]
    """Takes the attributes of `Network`."""
    stride: int
    """Image sides must be multiples of this."""
    backbones: tuple[Backbone, ...] = ()
    """The pretrained modules, in the order in which `model.weights` lists them."""
    repeats_border: bool = False
    """Images are padded with their last row and column, since a transformer can predict an outline at the border of
    constant padding. Otherwise they are padded with the mean colour, which equals a convolution's zero padding."""
    crop_scales: tuple[float, ...] = (1.0,)
    """The sizes at which a stored close-up model predicts box crops, relative to the training size."""
    trains_decoder_only: bool = False
    """Its backbones are frozen, so it learns from fewer pixels, and has a shorter default schedule on a CPU."""

    @property
    def normalization(self) -> ColorNormalization:
        """All backbones of a network share its input, so they must have the same normalization."""
        (normalization,) = {backbone.normalization for backbone in self.backbones} or {IMAGENET_NORMALIZATION}
        return normalization


_ARCHITECTURES = {
    "dinov2": Architecture(
        DINOv2Segmenter,
        16,
        (DINOV2_SMALL, RESNETS[18]),
        repeats_border=True,
        crop_scales=(0.3, 0.6, 1.0, 1.5),
    ),
    "erfnet": Architecture(ERFNet, 8),
    "dinov2_pyramid": Architecture(
        DINOv2Pyramid, 16, (DINOV2_SMALL, RESNETS[18]), repeats_border=True, trains_decoder_only=True
    ),
    "resnet18": Architecture(ResNetSegmenter, 32, (RESNETS[18],)),
    "resnet50": Architecture(functools.partial(ResNetSegmenter, depth=50), 32, (RESNETS[50],)),
    **{
        f"casenet{depth}": Architecture(functools.partial(CASENet, depth=depth), 8, (RESNETS[depth],))
        for depth in (18, 50, 101)
    },
    "small_field": Architecture(SmallField, 1),
}
_REGISTRY = Registry("model.name", _ARCHITECTURES)
NAMES = _REGISTRY.built_in_names


def register_architecture(name: str, entry: Architecture) -> None:
    """Makes `model.name=name` select `entry`."""
    if name in _REGISTRY and name not in NAMES:
        jax.clear_caches()  # The compiled forward pass of the replaced entry is cached by its name.
    _REGISTRY.add_entry(name, entry)


def architecture(name: str) -> Architecture:
    return _REGISTRY.get_entry(name)
