"""The labeller beside SAM 2.1 on the subjects benchmark: `python -m benchmarks.subjects DATA WORKDIR`.

DATA holds `subjects/` and `kitti-cityscapes/`. Each finished part is stored in WORKDIR, so the command resumes.
"""

import argparse
import itertools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corrections, label_command
from jboxseg import config
from jboxseg.data import dataset, examples
from jboxseg.io.files import write_json
from jboxseg.labeller import Labeller, files
from jboxseg.metrics.objects import compute_patch_iou, summarize_objects
from jboxseg.ops import runtime
from jboxseg.reports import tables
from jboxseg.runs.directory import RunDirectory
from jboxseg.stages.train_labeller import train_labeller
from jboxseg.structures.shapes import Patch

SUBJECTS = ("nuclei", "ulcers", "tile_defects", "cracks", "aerial", "everyday", "street")
_MASKED_IMAGES = 8
_JITTER = 0.1
_COLUMNS = {
    "SAM": "sam",
    "no masks": "no_masks",
    "8 masks": "adapted",
    "SAM, loose boxes": "sam_loose",
    "8 masks, loose boxes": "adapted_loose",
}

Predictions = dict[str, tuple[list[Patch], list[float]]]


def build_config(data_directory: Path, subject: str) -> config.Config:
    overrides = {"data.root": data_directory / "subjects" / subject, "data.num_masks": _MASKED_IMAGES}
    if subject == "street":
        overrides |= {"data.root": data_directory / "kitti-cityscapes", "data.classes": "car"}
    return config.freeze_config(config.defaults(), overrides)


def score_validation_set(
    data: dataset.Dataset, predict: Callable[[np.ndarray, np.ndarray, np.ndarray], Predictions]
) -> dict[str, Any]:
    """`predict` takes an image, its boxes, and the same with each side moved by up to 10%. Groups are not scored."""
    rng, objects, pixel_counts = np.random.default_rng(0), {}, {}
    for example in (example for example in data.val if len(example.boxes.labels)):
        boxes, expected = example.boxes.corners.astype(float), examples.load_instances(example, data.classes)
        offsets = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.uniform(-_JITTER, _JITTER, boxes.shape)
        loose_boxes = (boxes + offsets).clip(0, example.size[::-1] * 2)
        true_mask = examples.load_full_mask(example, data.classes)
        for name, (patches, scores) in predict(examples.load_source_image(example), boxes, loose_boxes).items():
            union = np.zeros(example.size, bool)
            for patch, score, instance, is_group in zip(patches, scores, expected, example.boxes.loose, strict=True):
                union[patch.window] |= patch.pixels
                if instance.bitmap and not is_group:
                    iou = compute_patch_iou(patch, instance.bitmap.rasterize(example.size))
                    objects.setdefault(name, []).append((iou, score))
            actual, is_object = union[true_mask != 255], true_mask[true_mask != 255] > 0
            pixel_counts.setdefault(name, []).append(((actual & is_object).sum(), (actual | is_object).sum()))
    return {
        name: {"pairs": np.round(pairs, 4).tolist(), "pixel_iou": np.divide(*np.sum(pixel_counts[name], 0))}
        | summarize_objects(*np.transpose(pairs))
        for name, pairs in objects.items()
    }


def score_baseline(data: dataset.Dataset, run_config: config.Config, workdir: Path) -> dict[str, Any]:
    from benchmarks.sam import load_baseline

    def predict(pixels: np.ndarray, boxes: np.ndarray, loose_boxes: np.ndarray) -> Predictions:
        patches, scores = load_baseline().predict_patches(pixels, np.concatenate([boxes, loose_boxes]))
        count = len(boxes)
        return {"sam": (patches[:count], scores[:count]), "sam_loose": (patches[count:], scores[count:])}

    return score_validation_set(data, predict)


def score_without_masks(data: dataset.Dataset, run_config: config.Config, workdir: Path) -> dict[str, Any]:
    labeller = files.load_labeller()
    return score_validation_set(data, lambda pixels, boxes, _: {"no_masks": labeller.predict_patches(pixels, boxes)})


def fit_labeller(data: dataset.Dataset, run_config: config.Config, workdir: Path) -> Labeller:
    with (directory := RunDirectory(workdir / "labeller")).hold_lock():
        return train_labeller(data.train, data.classes, run_config, directory)


def score_labeller(data: dataset.Dataset, run_config: config.Config, workdir: Path) -> dict[str, Any]:
    labeller = fit_labeller(data, run_config, workdir)

    def predict(pixels: np.ndarray, boxes: np.ndarray, loose_boxes: np.ndarray) -> Predictions:
        return {
            "adapted": labeller.predict_patches(pixels, boxes),
            "adapted_loose": labeller.predict_patches(pixels, loose_boxes),
        }

    return score_validation_set(data, predict) | {"held_out": files.read_metadata(workdir / "labeller")._asdict()}


def time_labelling(data: dataset.Dataset, run_config: config.Config, workdir: Path) -> dict[str, Any]:
    fit_labeller(data, run_config, workdir)
    return {"time": label_command.measure_stored_labeller(data.val, workdir / "labeller")}


PARTS: dict[str, Callable[[dataset.Dataset, config.Config, Path], dict[str, Any]]] = {
    "sam": score_baseline,
    "no-masks": score_without_masks,
    "labeller": score_labeller,
    "corrections": lambda *arguments: {"corrections": corrections.measure_corrections(*arguments)},
    "time": time_labelling,
    "fit-time": lambda data, run_config, workdir: {"fit-time": label_command.measure_fitting(run_config.data)},
}


def format_table(results: dict[str, dict[str, Any]]) -> str:
    columns = {title: key for title, key in _COLUMNS.items() if all(key in result for result in results.values())}
    ious = np.array([[100 * result[key]["object_iou"] for key in columns.values()] for result in results.values()])
    pooled = summarize_objects(*np.concatenate([result["adapted"]["pairs"] for result in results.values()]).T)
    summaries = [*(result["adapted"] for result in results.values()), pooled]
    rows = [["subject", *columns, "under 50 IoU: in the worst-scored fifth"]]
    for name, values, summary in zip([*results, "mean, or pooled"], [*ious, ious.mean(0)], summaries, strict=True):
        rows.append(
            [
                name,
                *(f"{value:.1f}" for value in values),
                f"{summary['failures_in_worst_fifth']} of {summary['failures']}",
            ]
        )
    return tables.format_markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=("sam", "no-masks", "labeller"))
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jboxseg").setLevel(logging.INFO)
    runtime.configure_runtime()
    results: dict[str, dict[str, Any]] = {subject: {} for subject in flags.subjects}
    for subject, part in itertools.product(flags.subjects, flags.parts):
        run_config, workdir = build_config(flags.data, subject), flags.workdir / subject
        if not (path := workdir / f"{part}.json").is_file():
            write_json(path, PARTS[part](dataset.load_dataset(run_config.data, run_config.seed), run_config, workdir))
        results[subject] |= (stored := json.loads(path.read_bytes()))
        print(subject, {name: value.get("object_iou", value) for name, value in stored.items()}, flush=True)
    if "labeller" in flags.parts:
        print(format_table(results))
    if "time" in flags.parts:
        actual, baseline = (sum(item["time"][key] for item in results.values()) for key in ("seconds", "sam_seconds"))
        print(f"All subjects: {actual:.0f} s against SAM's {baseline:.0f} s, {baseline / actual:.1f}x.")


if __name__ == "__main__":
    main()
