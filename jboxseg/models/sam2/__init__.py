"""SAM 2.1 (Ravi et al., 2024) for single images and box prompts, in Flax Linen."""

from jboxseg.models.sam2.decoder import MaskOutputs
from jboxseg.models.sam2.encoder import VARIANTS, ImageFeatures
from jboxseg.models.sam2.model import Sam2

__all__ = ["VARIANTS", "ImageFeatures", "MaskOutputs", "Sam2"]
