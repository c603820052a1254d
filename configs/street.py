"""The street benchmark: cars in 160 + 40 KITTI images, in the Cityscapes layout. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.classes = ("car",)
    config.data.num_masks = 29
    return config
