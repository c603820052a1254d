"""`check`: reports what was read, every problem that would stop training, and the labels that the loss receives."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jboxseg.commands import outputs
from jboxseg.config import Config, freeze_config
from jboxseg.data import dataset
from jboxseg.data.dataset import Dataset
from jboxseg.data.examples import Example, ignore_unlabelled_pixels
from jboxseg.errors import UserError
from jboxseg.io.files import write_json
from jboxseg.io.guard import guard_outputs
from jboxseg.ops import runtime
from jboxseg.ops.augment import COLOR_SCALE
from jboxseg.reports import charts, pages, pictures
from jboxseg.stages import resolve_config
from jboxseg.structures.annotations import Problem
from jboxseg.structures.batch import MEAN_COLOR

_GALLERY_SIZE = 8
_MAX_LISTED_PROBLEMS = 2000


def check_dataset(config: Config, output: Path, overwrite: bool = False) -> dict[str, Any]:
    """Writes `check.json` and `report.html` to the directory `output`, and returns the content of `check.json`."""
    outputs.check_output_outside_data(output, config.data)
    inputs = outputs.list_data_inputs(config.data)
    with guard_outputs(output, "check", ["check.json", "report.html"], overwrite, inputs):
        runtime.configure_runtime()
        data = dataset.inspect_dataset(config.data, config.seed, instances=config.needs_instances)
        config, data = resolve_config.resolve_max_side(config, data)
        problems, crops = list(data.problems), {}
        try:
            crops = _draw_crops(_build_checked_experiment(config, data))
        except UserError as error:
            # A fatal problem omits examples, which can be the cause of this error.
            if not any(problem.fatal for problem in problems):
                problems.append(Problem("config", str(error)))
        problems.sort(key=lambda problem: (not problem.fatal, problem.file))
        return _write_report(output, config.data.root or config.data.format, data, problems, crops)


def _build_checked_experiment(config: Config, data: Dataset) -> resolve_config.Experiment:
    """Runs the setup of `train`, except that default weights are not downloaded. Returns a segmentation experiment."""
    runtime.check_devices()
    run = resolve_config.build_experiment(config, data)
    if config.model.weights not in ("auto", "none", ""):
        run.load_initial_weights(run.create_abstract_state())
    if config.task == "segmentation":
        return run
    overrides = {"task": "segmentation", "method.name": "masks_only"}
    return resolve_config.build_experiment(freeze_config(config, overrides), data)


def _write_report(
    output: Path, title: str, data: Dataset, problems: Sequence[Problem], crops: dict[str, np.ndarray]
) -> dict[str, Any]:
    splits = {"train": data.train, "val": data.val, "test": data.test, "left_out": data.excluded}
    examples = [example for members in splits.values() for example in members]
    sides = _compute_box_sides(examples, data)
    summary = _count_examples(examples, data) | {
        "classes": data.classes.names,
        "classes_without_boxes": data.classes.unboxed,
        "splits": {name: _count_examples(members, data) for name, members in splits.items() if members},
        "box_sides": {name: np.percentile(values, [5, 50, 95]).round(1).tolist() for name, values in sides.items()},
        "problems": [
            {"file": problem.file, "message": problem.message, "fatal": problem.fatal} for problem in problems
        ],
    }
    write_json(output / "check.json", summary)

    groups = ([example for example in examples if example.has_mask == has_mask] for has_mask in (True, False))
    gallery = [example for group in groups for example in group[:: max(1, len(group) // _GALLERY_SIZE)][:_GALLERY_SIZE]]
    axis_label = "shorter side of each box, in pixels at the training scale"
    pages.write_page(
        output / "report.html",
        "check",
        title=f"Check of {title}",
        count_rows=format_count_rows(summary),
        size_histograms=charts.plot_histograms(sides, axis_label) if sides else None,
        problems=problems[:_MAX_LISTED_PROBLEMS],
        unlisted_count=max(0, len(problems) - _MAX_LISTED_PROBLEMS),
        legend=pictures.build_legend(data.classes),
        images={_format_caption(example): _draw_example(example) for example in gallery},
        crops=crops,
    )
    return summary


def _concatenate_labels(examples: Sequence[Example]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *(example.boxes.labels for example in examples)])


def _count_examples(examples: Sequence[Example], data: Dataset) -> dict[str, Any]:
    box_counts = np.bincount(_concatenate_labels(examples), minlength=len(data.classes.boxed))[1:].tolist()
    return {
        "images": len(examples),
        "images_with_masks": sum(example.has_mask for example in examples),
        "images_with_rough_masks": sum(example.is_coarse for example in examples),
        "boxes": dict(zip(data.classes.names, box_counts, strict=True)),
    }


def format_count_rows(summary: dict[str, Any]) -> list[list[str]]:
    columns = summary["splits"] | {"all": summary}
    keys = {"images": "images", "with masks": "images_with_masks"}
    if summary["images_with_rough_masks"]:
        keys["with coarse masks"] = "images_with_rough_masks"
    rows = {title: [counts[key] for counts in columns.values()] for title, key in keys.items()}
    rows |= {f"{name} boxes": [counts["boxes"][name] for counts in columns.values()] for name in summary["boxes"]}
    return [["", *columns], *([title, *map(str, values)] for title, values in rows.items())]


def _compute_box_sides(examples: Sequence[Example], data: Dataset) -> dict[str, np.ndarray]:
    """The shorter side of each box at the training scale, by class name."""
    corners = np.concatenate([np.zeros((0, 4)), *(example.scaled_corners for example in examples)])
    labels, sides = _concatenate_labels(examples), (corners[:, 2:] - corners[:, :2]).min(1)
    return {data.classes.names[label - 1]: sides[labels == label] for label in np.unique(labels)}


def _format_caption(example: Example) -> str:
    return f"{example.name} ({'mask' if example.has_mask else 'coarse mask' if example.is_coarse else 'boxes'})"


def _draw_example(example: Example) -> np.ndarray:
    image = pictures.draw_boxes(example.image.load(), example.scaled_corners, example.boxes.labels)
    mask = example.mask.load() if example.mask else np.zeros(example.image.shape[:2], np.uint8)
    return pictures.overlay_mask(image, ignore_unlabelled_pixels(example, mask, keep_boxes=True))


def _draw_crops(run: resolve_config.Experiment) -> dict[str, np.ndarray]:
    """Draws the last training batch, as the step's own augmentation produces it."""
    step = run.config.train.steps - 1
    batch = run.sampler.build_batch(step)
    keys = jax.random.split(jax.random.key(0), len(batch.image))
    augmented = jax.device_get(jax.jit(run.trainer.task.prepare_batch)(batch, keys))
    stripes = np.indices(run.config.data.crop).sum(0) % 6 < 2
    crops = {}
    for row, example in enumerate(run.sampler.get_step_examples(step)[:_GALLERY_SIZE]):
        image = (augmented.image[row] * COLOR_SCALE + MEAN_COLOR).clip(0, 255).astype(np.uint8)
        labels = np.where(augmented.targets.weak[row] & ~stripes, 0, augmented.targets.labels[row])
        crops[f"{row + 1}: {example.name}"] = pictures.overlay_mask(image, labels.astype(np.uint8))
    return crops
