"""Whole epochs from a directory of large PNGs, against PyTorch with a DataLoader on all cores."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import jboxseg
from benchmarks import timing, torch_baseline
from jboxseg.config import Config
from jboxseg.data import dataset
from jboxseg.data.examples import Example


class ImageDataset(torch.utils.data.Dataset):
    """Decodes, halves and flips. The boxes are given, and only a mask image decodes a second file."""

    def __init__(self, examples: list[Example], size: tuple[int, int]) -> None:
        self.examples, self.size = examples, size

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, i: int) -> tuple[np.ndarray, ...]:
        example = self.examples[i]
        pixels = np.array(Image.open(example.record.image).reduce(2))
        labels = np.zeros(self.size, np.uint8)
        if example.has_mask:
            labels = (np.array(Image.open(example.record.mask.path))[::2, ::2] == 1).astype(np.uint8)
        else:
            for x0, y0, x1, y1 in example.scaled_corners.astype(int):
                labels[y0:y1, x0:x1] = 1
        arrays = pixels, labels, (labels > 0) & (not example.has_mask)
        return tuple(x[:, ::-1].copy() for x in arrays) if torch.rand(()) < 0.5 else arrays


def _write_dataset(directory: Path, size: tuple[int, int], image_count: int) -> None:
    source = timing.generate_dataset((2 * size[0], 2 * size[1]))
    shutil.copytree(source, directory)
    for kind in ("images", "masks"):
        originals = sorted((directory / kind / "train").iterdir())
        for i in range(len(originals), image_count):
            shutil.copy(originals[i % len(originals)], directory / kind / "train" / f"copy_{i}.png")


def _measure_baseline_step(run_config: Config, variant: str, epochs: int) -> float:
    image_dataset = ImageDataset(dataset.load_dataset(run_config.data, 0).train, run_config.data.crop)
    options = {"num_workers": os.cpu_count(), "persistent_workers": True, "multiprocessing_context": "spawn"}
    on_gpu = torch_baseline.DEVICE == "cuda"
    loader = torch.utils.data.DataLoader(image_dataset, 6, shuffle=True, drop_last=True, pin_memory=on_gpu, **options)
    baseline = torch_baseline.TorchBaseline("erfnet", 2, torch_baseline.VARIANTS[variant])
    for epoch in range(epochs + 1):
        if epoch == 1:
            torch_baseline.synchronize_device()
            start_time = time.perf_counter()
        for batch in loader:
            baseline.step(*batch)
    torch_baseline.synchronize_device()
    return (time.perf_counter() - start_time) / (epochs * len(loader))


def measure_epochs(size: tuple[int, int], image_count: int, variants: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_dataset(Path(scratch, "data"), size, image_count)
        changes = {"data.root": Path(scratch, "data"), "data.num_masks": image_count * 18 // 100, "train.log_every": 10}
        run_config = timing.build_config("erfnet", size, 6, 1, **changes, **{"train.steps": 5 * image_count // 6})
        previous = os.environ.get("JBOXSEG_CACHE", "")
        os.environ["JBOXSEG_CACHE"] = str(Path(scratch, "cache"))
        start_time = time.perf_counter()
        dataset.load_dataset(run_config.data, 0)
        decode_seconds = (time.perf_counter() - start_time) / (image_count / 6)

        jboxseg.train(run_config, Path(scratch, "run"))
        rows = [json.loads(line) for line in Path(scratch, "run", "metrics.jsonl").read_text().splitlines()][1:]
        step_seconds = 6 * sum(row["seconds"] for row in rows) / sum(row["images"] for row in rows)
        times = {
            "jboxseg, cache warm": step_seconds,
            "jboxseg, first epoch with decoding": step_seconds + decode_seconds,
        }
        times |= timing.measure_median_times({"jboxseg, bare step": timing.TrainingStep(run_config)})
        times |= {f"PyTorch {variant}": _measure_baseline_step(run_config, variant, 2) for variant in variants}
        os.environ["JBOXSEG_CACHE"] = previous
    timing.print_times(f"One step of an epoch, {image_count} PNGs of {2 * size[1]}x{2 * size[0]}, batch 6", times)
