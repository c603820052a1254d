"""The thesis's chapter 7: cars and persons in Cityscapes, with Monte Carlo sampling. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import load


def get_config() -> ConfigDict:
    config = load("cityscapes_car")
    config.data.classes = ("car", "person")
    return config
