"""The default config. The step count and the crop size are derived from the data set."""

from ml_collections import ConfigDict

from jboxseg.config import defaults


def get_config() -> ConfigDict:
    return defaults()
