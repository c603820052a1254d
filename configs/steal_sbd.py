"""STEAL on SBD: CASENet-101, all three losses and active alignment. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.task = "edges"
    config.model.name = "casenet101"
    config.edges.update(instances=True, nms=10.0, direction=1.0, regions=0.0, protocol="sbd")

    # The slides do not give these. The crop is CASENet's; the rest is this project's choice.
    config.data.crop = (472, 472)
    config.augment.update(color=0.0, focus=0.0)
    config.edges.update(align_method="level_set", align_from=30_000, align_every=5_000)
    config.model.remat = True
    config.train.update(steps=70_000, batch_size=8, learning_rate=1e-4, log_every=50)
    config.train.head_rate = 1.0  # One learning rate for all layers.
    return config
