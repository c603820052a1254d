"""The labeller's speed, with random weights and generated images."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import timing
from benchmarks.sam import SamBaseline
from jboxseg import config
from jboxseg.data import scenes
from jboxseg.io.threads import map_with_prefetch
from jboxseg.labeller import Labeller, adaptation
from jboxseg.labeller.networks import ContextNetwork, CropNetwork
from jboxseg.labeller.published import compute_parameter_shapes
from jboxseg.ops import platform
from jboxseg.stages.resolve_config import resolve_labeller_config
from jboxseg.tasks.box_masks import CropBatch
from jboxseg.training import parallel

_SIDE, _BOX_COUNT = 512, 8


def _sample_params() -> Any:
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.02, x.shape).astype(np.float32), compute_parameter_shapes("tiny"))


def measure_labelling() -> None:
    """From host pixels to host masks. All candidates run in threads, as `label` does."""
    rng, params, dtype = np.random.default_rng(0), _sample_params(), platform.compute_dtype("auto")
    pixels, starts = scenes.generate_scene(rng, (_SIDE, _SIDE))[0], rng.uniform(0, 400, (_BOX_COUNT, 2))
    boxes = np.hstack([starts, starts + rng.uniform(20, 100, starts.shape)])
    crop_network, context_network = (
        CropNetwork("tiny", params, 224, dtype),
        ContextNetwork("tiny", params["sam"], dtype),
    )

    is_cpu = jax.default_backend() == "cpu"
    image_count = 1 if is_cpu else 32  # Enough to keep every thread busy, and so to fill the batches.

    def label_images(predict_patches: Callable[..., Any], calls: int) -> None:
        list(map_with_prefetch(lambda _: predict_patches(pixels, boxes), range(calls * image_count)))

    candidates = {
        "jboxseg, crops alone": Labeller({crop_network: 1.0}, ""),
        "jboxseg, both networks": Labeller({crop_network: 0.5, context_network: 0.5}, ""),
        "SAM 2.1 in transformers": SamBaseline(pretrained=False),
    }
    runners = {name: functools.partial(label_images, labeller.predict_patches) for name, labeller in candidates.items()}
    times = timing.measure_median_times(runners, rounds=1 if is_cpu else 5)
    box_times = {name: seconds / (image_count * _BOX_COUNT) for name, seconds in times.items()}
    timing.print_times(f"Labelling, for each box, with {_BOX_COUNT} in an image of {_SIDE} x {_SIDE}", box_times)


def measure_adaptation_step() -> None:
    labeller_config = resolve_labeller_config(config.Labeller(crop_side=224), np.array([[0, 0, 100, 100]]), 100)
    trainer, rng = (
        adaptation.build_trainer(dataclasses.replace(labeller_config, steps=10**6), "auto"),
        np.random.default_rng(0),
    )
    state = jax.device_get(jax.jit(trainer.create_state)({"params": _sample_params()}, jax.random.PRNGKey(0)))
    shape = labeller_config.batch_size, 224, 224
    boxes = np.tile(np.float32([30, 30, 190, 190]), (labeller_config.batch_size, 1))
    batch = parallel.shard_batch(
        CropBatch(rng.integers(0, 256, (*shape, 3), np.uint8), rng.integers(0, 256, shape, np.uint8), boxes)
    )
    state = parallel.replicate_tree(trainer.pack_state(state))
    step = parallel.compile_step(trainer.step, state, batch)

    def run_steps(calls: int) -> None:
        nonlocal state
        for _ in range(calls):
            state, _ = step(state, batch)
        state.step.block_until_ready()

    timing.print_times(
        f"Adaptation step, {labeller_config.batch_size} crops of 224",
        timing.measure_median_times({"jboxseg": run_steps}),
    )
