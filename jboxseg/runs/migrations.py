"""Upgrades the content of `config.json` to the current format, one format at a time.

To add, remove or rename a config key, increment `FORMAT` and register a migration from the previous format.
"""

from collections.abc import Callable
from typing import Any

FORMAT = 5

StoredConfig = dict[str, Any]
"""The values of `config.json` by dotted key, such as `data.root` and `run.num_masks`."""


def _migrate_from_1(stored: StoredConfig) -> StoredConfig:
    added = {
        "task": "segmentation",
        "data.features": (),
        "data.rough": "",
        "model.remat": False,
        "train.accumulate": 1,
        "edges.instances": False,
        "edges.radius": 2.0,
        "edges.nms": 1.0,
        "edges.direction": 0.1,
        "edges.regions": 5.0,
        "edges.reach": 2,
        "edges.temperature": 0.1,
        "edges.align_from": 0,
        "edges.align_every": 1000,
        "edges.align_steps": 3,
        "edges.align_prior": 0.0,
        "edges.align_smoothing": 0,
        "edges.align_keeps_area": True,
        "edges.protocol": "cityscapes",
        "edges.test_nms": False,
        "run.method": stored.get("method.name"),
    }
    return added | stored


def _migrate_from_2(stored: StoredConfig) -> StoredConfig:
    """Format 3 changed no key of `config.json`."""
    return stored


def _migrate_from_3(stored: StoredConfig) -> StoredConfig:
    """Runs before format 4 had no Dice loss."""
    return stored | {"method.overlap": 0}


def _migrate_from_4(stored: StoredConfig) -> StoredConfig:
    added = {
        "data.mask_values": "classes",
        "data.void": "ignore",
        "data.empty_images": "background",
        "method.box_weight": 0.0,
        "compare.name": "table",
        "method.variance": "softplus",
        "edges.label_noise": 0.0,
        "edges.align_method": "level_set",
        "labeller.size": "tiny",
        "labeller.weights": "auto",
        "labeller.steps": -1,
        "labeller.batch_size": 0,
        "labeller.crop_side": 0,
        "labeller.learning_rate": 2e-4,
        "labeller.whole_image_weight": -1.0,
    }
    return added | stored


_MIGRATIONS: dict[int, Callable[[StoredConfig], StoredConfig]] = {
    1: _migrate_from_1,
    2: _migrate_from_2,
    3: _migrate_from_3,
    4: _migrate_from_4,
}


def migrate_config(stored: StoredConfig, version: int) -> StoredConfig:
    """Converts `stored` from format `version` to `FORMAT`."""
    for source_version, migrate in _MIGRATIONS.items():
        if source_version >= version:
            stored = migrate(stored)
    return stored
