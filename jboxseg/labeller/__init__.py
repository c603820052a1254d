"""The labeller, which computes one mask and one score for each box."""

from jboxseg.labeller.files import load_labeller
from jboxseg.labeller.labeller import Labeller

__all__ = ["Labeller", "load_labeller"]
