"""The gain from correcting the worst-scored objects and labelling again, against that from correcting random ones.

The training images' withheld masks stand in for a person's corrections.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jboxseg import config
from jboxseg.data import dataset, examples
from jboxseg.data.examples import Example
from jboxseg.io.threads import map_with_prefetch
from jboxseg.metrics.objects import compute_patch_iou
from jboxseg.runs.directory import RunDirectory
from jboxseg.stages.label_dataset import label_example
from jboxseg.stages.train_labeller import train_labeller
from jboxseg.structures.annotations import ObjectSource
from jboxseg.structures.classes import Classes

_CORRECTION_COUNT = 50

ObjectKey = tuple[str, int]
"""An image's name, and a row of its boxes."""


def correct_example(example: Example, ground_truth: Example, keys: Collection[ObjectKey]) -> Example:
    """Returns `example` as `label --corrections` reads it, with the true masks of the objects in `keys`."""
    is_corrected = np.array([(example.name, row) in keys for row in range(len(example.boxes.labels))], bool)
    if not is_corrected.any():
        return example
    record, boxes = ground_truth.record, ground_truth.boxes
    if record.objects:
        indices = boxes.indices[is_corrected]
        sources = tuple(ObjectSource(is_corrected=index in indices) for index in range(len(record.objects.names)))
        record = dataclasses.replace(record, objects=record.objects._replace(sources=sources))
    return dataclasses.replace(ground_truth, record=record, boxes=boxes._replace(has_mask=is_corrected), has_mask=False)


def score_training_set(
    train: Sequence[Example],
    ground_truth: Mapping[str, Example],
    classes: Classes,
    run_config: config.Config,
    directory: RunDirectory,
) -> dict[ObjectKey, tuple[float, float]]:
    """Fits a labeller to `train`, and returns the IoU and the score of each single object that it then labels."""
    with directory.hold_lock():
        label_instances = functools.partial(
            label_example, train_labeller(train, classes, run_config, directory), classes
        )
    results = {}
    for example, instances in zip(train, map_with_prefetch(label_instances, train), strict=True):
        true_instances = examples.load_instances(ground_truth[example.name], classes)
        for row, (actual, expected) in enumerate(zip(instances, true_instances, strict=True)):
            if actual.bitmap and actual.score is not None and expected.bitmap and not example.boxes.loose[row]:
                iou = compute_patch_iou(actual.bitmap.rasterize(example.size), expected.bitmap.rasterize(example.size))
                results[example.name, row] = iou, actual.score
    return results


def measure_corrections(data: dataset.Dataset, run_config: config.Config, workdir: Path) -> dict[str, Any]:
    """Returns mean IoUs over the training objects that had no mask. A corrected object counts as 1."""
    all_masks = dataclasses.replace(run_config.data, num_masks=-1)
    ground_truth = {example.name: example for example in dataset.load_dataset(all_masks, run_config.seed).train}
    before = score_training_set(data.train, ground_truth, data.classes, run_config, RunDirectory(workdir / "labeller"))
    keys = list(before)
    orders = {
        "worst": sorted(keys, key=lambda key: before[key][1]),
        "random": [keys[index] for index in np.random.default_rng(0).permutation(len(keys))],
    }
    results = {"objects": len(keys), "before": np.mean([iou for iou, _ in before.values()])}
    for name, order in orders.items():
        corrected = set(order[:_CORRECTION_COUNT])
        train = [correct_example(example, ground_truth[example.name], corrected) for example in data.train]
        after = score_training_set(train, ground_truth, data.classes, run_config, RunDirectory(workdir / name))
        for label, scored in ((f"{name}, same labeller", before), (name, after)):
            results[label] = np.mean([1 if key in corrected else scored[key][0] for key in keys])
    return {name: round(float(value), 4) for name, value in results.items()}
