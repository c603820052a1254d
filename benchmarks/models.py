"""The default model beside a U-Net on the subjects benchmark: `python -m benchmarks.models DATA WORKDIR`.

DATA holds `subjects/` and `kitti-cityscapes/`. Each finished part is stored in WORKDIR, so the command resumes.

    few         `jboxseg train` with its defaults and 8 masked images, with an empty compilation cache
    all         the same network and loss, with all masks and so with no labeller
    unet        a U-Net with all masks, which trains for as long as `few` took to store its model
    unet_twice  the same for twice as long. If `few` is as good, it took half the U-Net's time to that IoU.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.subjects import SUBJECTS, build_config
from jboxseg import config
from jboxseg.io.files import write_json
from jboxseg.reports import tables
from jboxseg.stages import evaluate_model, resolve_config

_PARTS = {"few": "8 masks", "all": "all masks", "unet": "U-Net", "unet_twice": "U-Net, twice the time"}
_COLUMNS = {"class_iou": "mean class IoU", "mask_ap50": "mask AP50", "mask_ap": "mask AP", "seconds": "seconds"}


def _select_scores(results: dict[str, Any]) -> dict[str, float]:
    """In percent. `class_iou` leaves out the background, unlike `miou`."""
    ious = [iou for iou in list(results["iou"].values())[1:] if iou is not None]
    return {"class_iou": 100 * float(np.mean(ious))} | {key: 100 * results[key] for key in ("mask_ap50", "mask_ap")}


def _get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def score_default_model(run_config: config.Config, workdir: Path, is_cache_warm: bool) -> dict[str, Any]:
    """Runs `jboxseg train`. `seconds` ends when the model is stored, and `total_seconds` includes its scoring."""
    defaults = config.flatten_config(config.Config())
    flags = [
        f"--config.{key}={','.join(value) if isinstance(value, tuple) else value}"
        for key, value in config.flatten_config(run_config).items()
        if value != defaults[key]
    ]
    is_resumed, start, cpu_start = workdir.exists(), time.time(), _get_child_cpu_seconds()
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "jboxseg.main", "train", "--workdir", str(workdir), *flags]
        subprocess.run(command, check=True, env=os.environ | ({} if is_cache_warm else {"JBOXSEG_CACHE": cache}))
    total_seconds, labels = time.time() - start, workdir / "labels" / "0.zip"
    times = {
        "seconds": (workdir / "model" / "model.json").stat().st_mtime - start,
        "labelling_seconds": labels.stat().st_mtime - start if labels.exists() else 0,
        "total_seconds": total_seconds,
    }
    scores = _select_scores(json.loads((workdir / "results.json").read_bytes()))
    return scores | {"cpu_seconds": _get_child_cpu_seconds() - cpu_start} | ({} if is_resumed else times)


def score_unet(run_config: config.Config, seconds: float, counts_cpu_time: bool) -> dict[str, Any]:
    from benchmarks.unet import UNetBaseline

    run_config, data = resolve_config.resolve_config(run_config)
    baseline: Any = UNetBaseline(data, run_config)
    effort = baseline.train_network(seconds, time.process_time if counts_cpu_time else time.perf_counter)
    return _select_scores(evaluate_model.score_model(baseline, data, run_config)) | effort


def run_part(part: str, run_config: config.Config, directory: Path, flags: argparse.Namespace) -> dict[str, Any]:
    if part != "few":
        run_config = config.freeze_config(run_config, {"data.num_masks": -1})
    if part in ("few", "all"):
        return score_default_model(run_config, directory / part, flags.warm_cache)
    few = json.loads(path.read_bytes()) if (path := directory / "few.json").is_file() else {}
    if not (seconds := flags.unet_cpu_seconds or few.get("seconds")):
        raise SystemExit(f"{part} needs the time of an uninterrupted run. Delete {directory}/few*, and run part few.")
    return score_unet(run_config, seconds * (2 if part == "unet_twice" else 1), bool(flags.unet_cpu_seconds))


def format_table(results: dict[str, dict[str, Any]], parts: list[str], key: str) -> str:
    values = np.array([[result[part].get(key, np.nan) for part in parts] for result in results.values()])
    rows = zip([*results, "mean"], [*values, values.mean(0)], strict=True)
    header = [_COLUMNS[key], *(_PARTS[part] for part in parts)]
    return tables.format_markdown([header, *([name, *(f"{value:.1f}" for value in row)] for name, row in rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--warm-cache", action="store_true", help="reuse decoded images, labels and compiled code")
    parser.add_argument("--unet-cpu-seconds", type=float, help="the U-Net's budget on a busy machine")
    flags = parser.parse_args()
    results: dict[str, dict[str, Any]] = {subject: {} for subject in flags.subjects}
    for subject, result in results.items():
        run_config, directory = build_config(flags.data, subject), flags.workdir / subject
        for part in flags.parts:
            if not (path := directory / f"{part}.json").is_file():
                write_json(path, run_part(part, run_config, directory, flags))
            result[part] = json.loads(path.read_bytes())
            print(subject, part, {key: round(value, 1) for key, value in result[part].items()}, flush=True)
    print(*(format_table(results, flags.parts, key) for key in _COLUMNS), sep="\n\n")


if __name__ == "__main__":
    main()
