"""STEAL on the cars of the street benchmark, or with data.root and data.classes on CamVid. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.task = "edges"
    config.data.classes = ("car",)
    config.data.crop = (96, 160)
    config.augment.focus = 0.8
    config.model.name = "resnet18"
    config.train.steps = 800
    config.edges.align_every = 160
    return config
