"""Every speed figure, on generated data and with no download: `python -m benchmarks.speed PART...`.

It runs on a GPU if JAX has one, else on the CPU at smaller sizes. Each part aims to take under 10 minutes.
"""

import argparse
import collections
import functools
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import torch
from scipy import ndimage
from skimage.segmentation import morphological_geodesic_active_contour

from benchmarks import commands, epochs, labelling, timing, torch_baseline
from benchmarks.floor import measure_lower_bounds
from jboxseg.config import Model
from jboxseg.inference.predictor import Predictor
from jboxseg.ops import level_set
from jboxseg.ops.platform import compiler_options, plain_forms
from jboxseg.stages import resolve_config
from jboxseg.training import parallel

Flags = argparse.Namespace


def run_checks(flags: Flags) -> None:
    """The numerical tests on this device, and a demo run, which must learn in this device's precision."""
    names = "ops", "models", "gpu_forms", "feeding", "pyramid", "losses", "boundaries"
    tests = [f"tests/test_{name}.py" for name in names]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "auto", "--accelerator", *tests], check=True)
    import jboxseg

    with tempfile.TemporaryDirectory() as workdir:
        miou = jboxseg.train(jboxseg.config.load("demo"), workdir)["miou"]
    print(f"The demo scores {miou:.3f} mIoU.")
    if miou < 0.8:
        raise SystemExit("That is under 0.8.")


def measure_step(flags: Flags, model: str, batch: int, classes: int) -> None:
    run_config = timing.build_config(model, flags.size, batch, classes)
    training_step = timing.TrainingStep(run_config)
    candidates: dict[str, Callable[[int], None]] = {"jboxseg": training_step}
    if flags.cpu and (model, classes) == ("erfnet", 1):
        with plain_forms(True):
            candidates["JAX with lax.conv"] = timing.TrainingStep(run_config)
    host_batch = training_step.run.sampler.build_batch(0)
    targets = jax.jit(training_step.run.trainer.task.prepare_batch)(
        host_batch, jax.random.split(jax.random.key(0), batch)
    ).targets
    data = [torch.tensor(np.array(x)) for x in (host_batch.image, targets.labels % 255, targets.weak)]
    for name in flags.variants:
        baseline = torch_baseline.TorchBaseline(
            model, training_step.run.model_metadata.output_count, torch_baseline.VARIANTS[name]
        )
        candidates[f"PyTorch {name}"] = baseline.make_step_runner(*data)
    times = timing.measure_median_times(candidates) | measure_lower_bounds(
        model, host_batch.image.shape, training_step.run.trainer.dtype, 3
    )
    timing.print_times(f"Training step, {model}, batch {batch} at {flags.size}, {classes} object classes", times)


def measure_prediction(flags: Flags, model: str) -> None:
    run = resolve_config.build_experiment(timing.build_config(model, flags.size, 1, 1))
    predictor = Predictor(run.model_metadata, run.create_random_state().variables)
    for batch in (1, 16):
        pixels = np.random.default_rng(0).integers(0, 256, (batch, *flags.size, 3), np.uint8)
        candidates = {"jboxseg": lambda calls, pixels=pixels: [predictor.predict(pixels) for _ in range(calls)]}
        for name in flags.variants:
            baseline = torch_baseline.TorchBaseline(
                model, run.model_metadata.output_count, torch_baseline.VARIANTS[name]
            )
            candidates[f"PyTorch {name}"] = baseline.make_prediction_runner(torch.tensor(pixels))
        times = timing.measure_median_times(candidates, seconds=0.5) | measure_lower_bounds(
            model, pixels.shape, run.trainer.dtype, 1
        )
        timing.print_times(f"Prediction from host to host, {model}, batch {batch} at {flags.size}", times)


def measure_losses(flags: Flags) -> None:
    methods = ("filled_boxes", "label_uncertainty")
    candidates = {
        m: timing.TrainingStep(timing.build_config("erfnet", flags.size, 6, 2, **{"method.name": m})) for m in methods
    }
    timing.print_times("The whole step by loss, 2 object classes", timing.measure_median_times(candidates, rounds=9))


def measure_box_counts(flags: Flags) -> None:
    """The step as the boxes in a image grow, with a small network that does not hide their cost."""
    candidates = {
        f"{n} boxes": timing.TrainingStep(timing.build_config("small_field", flags.size, 6, 1), boxes=n)
        for n in (10, 100, 1000)
    }
    timing.print_times("The step by boxes in each image", timing.measure_median_times(candidates))


def measure_edge_step(flags: Flags) -> None:
    model, size, batch = ("casenet18", (64, 96), 6) if flags.cpu else ("casenet101", (472, 472), 8)
    loss_overrides = {"BCE alone": {"edges.nms": 0, "edges.direction": 0}, "all three losses": {}}
    candidates = {
        name: timing.TrainingStep(timing.build_config(model, size, batch, 2, task="edges", **changes))
        for name, changes in loss_overrides.items()
    }
    timing.print_times(f"Edge training step, {model}, batch {batch} at {size}", timing.measure_median_times(candidates))


def measure_level_set(flags: Flags) -> None:
    """Ten steps of the level set with a balloon, on two images of eight classes, from host to host."""
    noise = np.random.default_rng(0).random((2, 2, 8, *flags.size))
    cost, blobs = ndimage.gaussian_filter(noise, (0, 0, 0, 4, 4)).astype(np.float32)
    evolve = jax.jit(
        lambda u, g: level_set.evolve_regions(u, level_set.Field(g, grow=g > 0.5), 10),
        compiler_options=compiler_options(),
    )

    def run_baseline(calls: int) -> None:
        for _, index in itertools.product(range(calls), np.ndindex(2, 8)):
            morphological_geodesic_active_contour(cost[index], 10, blobs[index] > 0.5, 1, 0.5, 1)

    candidates = {
        "jboxseg": lambda calls: [np.asarray(evolve(blobs > 0.5, cost)) for _ in range(calls)],
        "scikit-image": run_baseline,
    }
    timing.print_times(f"Level set, 2 x 8 planes at {flags.size}", timing.measure_median_times(candidates, rounds=3))


def profile_step(flags: Flags) -> None:
    """The time of each kind of kernel in one ERFNet step. Kernels on the CPU overlap unless it has one core."""
    training_step = timing.TrainingStep(timing.build_config("erfnet", flags.size, 6, 1))
    training_step(3)
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            training_step(5)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    kernel_times: collections.Counter[str] = collections.Counter()
    for plane in trace.planes:
        for line in plane.lines if flags.cpu or plane.name.startswith("/device:") else ():
            for event in line.events:
                if "hlo_op" in dict(event.stats) and (flags.cpu or line.name.startswith("Stream")):
                    kernel_times[re.sub(r"[._]\d+|\.clone", "", event.name)[:90]] += event.duration_ns / 5e6
    print(f"\nKernels of one step: {kernel_times.total():.1f} ms")
    for name, milliseconds in kernel_times.most_common(30):
        print(f"  {milliseconds:8.2f} ms  {name}")


PARTS: dict[str, Callable[[Flags], None]] = {
    "check": run_checks,
    **{
        f"step-{batch}x{classes}": functools.partial(measure_step, model="erfnet", batch=batch, classes=classes)
        for batch in (6, 32)
        for classes in (1, 2)
    },
    "step-resnet18": functools.partial(measure_step, model="resnet18", batch=6, classes=1),
    "step-default": functools.partial(measure_step, model=Model.name, batch=6, classes=1),
    "predict-default": functools.partial(measure_prediction, model=Model.name),
    "predict": functools.partial(measure_prediction, model="erfnet"),
    "predict-resnet18": functools.partial(measure_prediction, model="resnet18"),
    "epochs": lambda flags: epochs.measure_epochs(flags.size, 48 if flags.cpu else 600, flags.variants[-2:]),
    "label": lambda flags: labelling.measure_labelling(),
    "adapt": lambda flags: labelling.measure_adaptation_step(),
    "start-up": lambda flags: commands.time_start_up(),
    "loss": measure_losses,
    "boxes": measure_box_counts,
    "edge-step": measure_edge_step,
    "level-set": measure_level_set,
    "profile": profile_step,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "all"])
    parser.add_argument("--size", help="HxW (default: 512x1024, or 128x256 on the CPU)")
    parser.add_argument("--variants", nargs="*", choices=torch_baseline.VARIANTS, help="which PyTorch versions to time")
    flags = parser.parse_args()
    timing.configure_benchmark()
    flags.cpu = jax.default_backend() == "cpu"
    if flags.cpu != (torch_baseline.DEVICE == "cpu"):
        raise SystemExit("Only one of JAX and PyTorch sees the GPU. Install the CUDA build of both.")
    flags.size = tuple(map(int, (flags.size or ("128x256" if flags.cpu else "512x1024")).split("x")))
    if flags.variants is None:
        flags.variants = list(torch_baseline.VARIANTS)[: 2 if flags.cpu else None]
    print(f"{parallel.describe_devices()}, jax {jax.__version__}, torch {torch.__version__}")
    for name in PARTS if "all" in flags.parts else flags.parts:
        PARTS[name](flags)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
