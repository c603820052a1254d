"""The wall-clock time of the `label` command, start-up included, beside that of SAM 2.1 in `transformers`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jboxseg import config
from jboxseg.data import examples
from jboxseg.data.examples import Example
from jboxseg.io.files import write_json
from jboxseg.labeller import files

_BASELINE_STRIDE = 5
"""The baseline runs on one of this many images, since its time is nearly the same for each."""


def time_label_command(*flags: str | Path) -> tuple[float, float]:
    """Returns the seconds and the peak gigabytes. Compiled programs are cached, but no image and no mask is."""
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "JBOXSEG_CACHE": cache,
            "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,  # type: ignore[attr-defined]
        }
        start = time.perf_counter()
        command = [sys.executable, "-m", "jboxseg.main", "label", "--output", output, *flags]
        _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        return round(time.perf_counter() - start, 1), round(1024 * usage.ru_maxrss / 1e9, 2)


def write_box_export(selected: Sequence[Example], destination: Path) -> None:
    """Writes the images and their boxes, as one class, in a COCO export."""
    document: dict[str, Any] = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "object"}]}
    for image_id, example in enumerate(selected):
        file_name, (height, width) = f"{image_id}{example.record.image.suffix}", example.size
        (destination / file_name).write_bytes(example.record.image.read_bytes())
        document["images"].append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for x0, y0, x1, y1 in example.boxes.corners.tolist():
            annotation = {"image_id": image_id, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            document["annotations"].append(annotation | {"id": len(document["annotations"])})
    write_json(destination / "annotations.json", document)


def time_stored_labeller(selected: Sequence[Example], directory: Path) -> float:
    with tempfile.TemporaryDirectory() as export:
        write_box_export(selected, Path(export))
        return time_label_command(f"--config.data.root={export}", "--workdir", directory)[0]


def time_baseline(ordered: Sequence[Example]) -> float:
    """Estimates the seconds for all images, which must be ordered by box count. Start-up is not included."""
    from benchmarks.sam import load_baseline

    baseline, sample = load_baseline(), ordered[_BASELINE_STRIDE // 2 :: _BASELINE_STRIDE]
    start = time.perf_counter()
    for example in sample:
        baseline.predict_patches(examples.load_source_image(example), np.float64(example.boxes.corners))
    return round((time.perf_counter() - start) * len(ordered) / len(sample), 1)


def measure_stored_labeller(validation_set: Sequence[Example], directory: Path) -> dict[str, Any]:
    """Times `label` with the labeller of `directory` on the median image by box count, and on all images."""
    ordered = sorted((e for e in validation_set if len(e.boxes.labels)), key=lambda example: len(example.boxes.labels))
    median_image = [ordered[len(ordered) // 2]]
    return {
        "images": len(ordered),
        "whole_image_weight": files.read_metadata(directory).whole_image_weight,
        # The first call fills the compilation cache.
        "one_image_seconds": [time_stored_labeller(median_image, directory) for _ in range(2)][-1],
        "seconds": time_stored_labeller(ordered, directory),
        "sam_seconds": time_baseline(ordered),
    }


def measure_fitting(data_config: config.Data) -> dict[str, Any]:
    """Times `label` from the export: it fits the labeller, and labels every box that has no mask."""
    values = {"root": data_config.root, "num_masks": data_config.num_masks, "classes": ",".join(data_config.classes)}
    seconds, peak = time_label_command(*(f"--config.data.{key}={value}" for key, value in values.items() if value))
    return {"seconds": seconds, "peak_gb": peak}
