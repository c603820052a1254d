"""Times candidates in alternation, so that load on the machine affects all of them alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jboxseg import config
from jboxseg.data import scenes
from jboxseg.inference import model_files
from jboxseg.io.files import get_cache_directory
from jboxseg.ops import runtime
from jboxseg.stages import resolve_config


def configure_benchmark() -> None:
    """Lets JAX and PyTorch share a GPU. Both get the allocator setting, so that it favours neither."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    runtime.configure_runtime()


def measure_median_times(
    candidates: Mapping[str, Callable[[int], Any]], rounds: int = 5, seconds: float = 1.0
) -> dict[str, float]:
    """Median seconds for one call. Each candidate takes a number of calls to make, and waits for the last."""

    def measure_call(run: Callable[[int], Any], calls: int) -> float:
        start_time = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start_time) / calls

    calls = {}
    for name, run in candidates.items():
        run(3)
        calls[name] = max(1, round(seconds / measure_call(run, 1)))
    times = [{name: measure_call(run, calls[name]) for name, run in candidates.items()} for _ in range(rounds)]
    return {name: statistics.median(round_times[name] for round_times in times) for name in candidates}


def print_times(title: str, times: Mapping[str, float]) -> None:
    """Prints each time, and its ratio to the first."""
    print(f"\n{title}")
    for name, value in times.items():
        print(f"  {name:38} {1000 * value:9.1f} ms  {value / next(iter(times.values())):6.2f}x", flush=True)


def generate_dataset(size: tuple[int, int], image_count: int = 12) -> Path:
    return scenes.write_scenes(
        get_cache_directory() / f"benchmark-{size[0]}x{size[1]}-{image_count}", image_count, 2, size
    )


def build_config(model: str, size: tuple[int, int], batch: int, classes: int, **changes: Any) -> config.Config:
    """The thesis's set-up on generated scenes, with boxes in every batch from the first step."""
    overrides = {
        "data.root": generate_dataset(size),
        "data.split": "given",
        "data.classes": scenes.CLASSES[:classes],
        "data.num_masks": 2,
        "data.crop": size,
        "data.max_side": max(size),
        "model.name": model,
        "model.weights": "none",
        "method.masks_first": 0,
        "train.batch_size": batch,
    }
    return config.freeze_config(config.load("cityscapes_car"), overrides | changes)


def write_random_model(directory: Path) -> Path:
    """Stores the default network with untrained weights, for the classes of `generate_dataset`."""
    overrides = {"data.root": generate_dataset((256, 256)), "method.name": "masks_only", "method.box_weight": 1}
    run = resolve_config.build_experiment(config.freeze_config(config.Config(), overrides))
    model_files.save_model(directory, run.model_metadata, run.create_random_state().variables)
    return directory


class TrainingStep:
    """The whole training step on one batch that stays on the device: augmentation, boxes, loss and Adam."""

    def __init__(self, run_config: config.Config, boxes: int = 0) -> None:
        from jboxseg.training import parallel

        self.run = resolve_config.build_experiment(run_config)
        self.state = parallel.replicate_tree(self.run.trainer.pack_state(self.run.create_random_state()))
        batch = self.run.sampler.build_batch(0)
        if boxes:
            repeated = np.arange(boxes) % batch.boxes.shape[1]
            batch = batch._replace(
                **{name: getattr(batch, name)[:, repeated] for name in ("boxes", "classes", "loose")}
            )
        self.batch = parallel.shard_batch(batch)
        self.compiled = parallel.compile_step(self.run.trainer.step, self.state, self.batch)

    def __call__(self, calls: int) -> None:
        for _ in range(calls):
            self.state, _ = self.compiled(self.state, self.batch)
        self.state.step.block_until_ready()
