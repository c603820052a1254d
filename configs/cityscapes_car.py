"""The thesis's chapter 6: cars in Cityscapes, 500 masks and 2,280 box-only images. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.classes = ("car",)
    config.data.split = "thesis"
    config.data.num_masks = 500
    config.model.name = "erfnet"
    config.method.name = "label_uncertainty"
    config.method.overlap = 0.0
    config.train.batch_size = 6
    config.train.exact_batch = True
    config.train.learning_rate = 5e-4
    config.train.head_rate = 1.0
    config.train.weight_decay = 2e-4
    config.train.schedule = "plateau"

    # The thesis does not give these. They follow ERFNet: half size, flips, shifts of 2 pixels, 150 epochs.
    config.data.max_side = 1024
    config.data.crop = (512, 1024)
    config.augment.update(shift=2, zoom=1.0, color=0.0, focus=0.0)
    config.train.steps = 70_000
    config.train.eval_every = 2_000
    config.train.log_every = 50
    return config
