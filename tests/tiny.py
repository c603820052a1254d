"""A run that is small enough for tests, and functions that start it and read its files."""

import json
import os
import sys

import numpy as np
import safetensors.numpy

from jboxseg import config
from jboxseg.main import main

CONFIG_OVERRIDES = {
    "data.num_masks": 4,
    "data.crop": "32x32",
    "model.name": "small_field",
    "method.name": "label_uncertainty",
    "train.steps": 60,
    "train.batch_size": 4,
    "train.learning_rate": 0.01,
    "train.head_rate": 2,
    "train.checkpoint_every": 20,
}
LABELLER_OVERRIDES = {
    "labeller.steps": 10,
    "labeller.batch_size": 2,
    "labeller.crop_side": 64,
    "labeller.whole_image_weight": -1,
}
EDGE_OVERRIDES = {"task": "edges", "data__num_masks": -1, "edges__protocol": "sbd_original"}


def _merge_overrides(root, changes):
    """In the keys of `changes`, two underscores stand for a dot."""
    changes = {name.replace("__", "."): value for name, value in changes.items()}
    labeller_overrides = LABELLER_OVERRIDES if changes.get("method.name") == "close_up" else {}
    return CONFIG_OVERRIDES | labeller_overrides | {"data.root": root} | changes


def make_tiny_config(root, **changes):
    return config.freeze_config(config.defaults(), _merge_overrides(root, changes))


def make_config_flags(root, **changes):
    return [f"--config.{name}={value}" for name, value in _merge_overrides(root, changes).items()]


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def make_process_arguments(*arguments, devices=2):
    """Returns the `subprocess` arguments that run a command in a new process."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return {"args": [sys.executable, "-m", "jboxseg.main", *map(str, arguments)], "env": environment}


def read_weights(workdir):
    return safetensors.numpy.load_file(workdir / "model" / "model.safetensors")


def read_metric(workdir, name):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return np.array([row[name] for row in rows if name in row])
