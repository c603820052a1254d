"""STEAL on Cityscapes' 19 classes at half size. Its masks are fine, so nothing is aligned. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import load


def get_config() -> ConfigDict:
    config = load("steal_sbd")
    config.edges.update(protocol="cityscapes", align_from=0)
    return config
