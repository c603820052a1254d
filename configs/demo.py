"""ERFNet on generated scenes, 12 of 200 with masks. Nothing is downloaded."""

from ml_collections import ConfigDict

from jboxseg.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.format = "scenes"
    config.data.num_masks = 12
    config.data.crop = (64, 64)
    config.augment.color = 0.1
    config.model.name = "erfnet"
    config.method.name = "label_uncertainty"
    config.method.overlap = 0.0
    config.train.steps = 1000
    config.train.batch_size = 8
    config.train.learning_rate = 4e-3
    config.train.head_rate = 5.0
    config.train.eval_every = 250
    return config
