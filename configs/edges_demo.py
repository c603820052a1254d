"""STEAL with ERFNet on generated scenes. Nothing is downloaded."""

from ml_collections import ConfigDict

from jboxseg.config import load


def get_config() -> ConfigDict:
    config = load("demo")
    config.task = "edges"
    config.data.num_masks = -1
    config.edges.protocol = "sbd"  # On images this small, Cityscapes' tolerance is under a pixel.
    config.train.steps = 600
    config.train.eval_every = 0
    return config
