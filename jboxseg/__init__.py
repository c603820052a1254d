"""Pixel-accurate segmentation from boxes and a few masks. `jboxseg.losses` and `jboxseg.models` are public too."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from jboxseg.config import Config
    from jboxseg.inference.predictor import Predictor
    from jboxseg.labeller import Labeller

__all__ = ["load", "load_labeller", "train"]
_PUBLIC_MODULES = ("config", "losses", "models")


def train(config: ConfigDict | Config, workdir: str | Path, overwrite: bool = False) -> dict[str, Any]:
    """Trains or resumes the run in `workdir`, and returns the content of its `results.json`.

    Without `overwrite`, it refuses to replace a file that it did not write or that has changed since.
    """
    from jboxseg.commands.train import run_training
    from jboxseg.config import freeze_config

    return run_training(freeze_config(config), workdir, overwrite)


def load(folder: str | Path) -> Predictor:
    """Returns the trained model of a run directory or a model directory, which uses all local accelerators."""
    from jboxseg.inference import model_files
    from jboxseg.inference.predictor import Predictor
    from jboxseg.io import storage
    from jboxseg.ops import runtime

    runtime.configure_runtime()
    runtime.check_devices()
    metadata, variables = model_files.load_model(directory := storage.fetch_run(folder))
    if not (metadata.output_layout.has_variance and (directory / "config.json").is_file()):
        return Predictor(metadata, variables)
    from jboxseg.runs.directory import read_run_config

    return Predictor(metadata, variables, method_config=read_run_config(directory)[0].method)


def load_labeller(source: str | Path | None = None) -> Labeller:
    """Returns the labeller of a run, an output of `label` or a labeller directory, or by default the pretrained one."""
    from jboxseg import labeller

    return labeller.load_labeller(source)


def __getattr__(name: str) -> ModuleType:
    """Imports a public module on first use, so that importing the package does not import JAX."""
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
