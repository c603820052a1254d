"""Scores a model on the held-out examples, and describes the evaluation protocol."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jboxseg.config import Config
from jboxseg.data import examples
from jboxseg.data.dataset import Dataset
from jboxseg.data.examples import Example
from jboxseg.io import images
from jboxseg.io.threads import map_with_prefetch
from jboxseg.metrics import mask_ap
from jboxseg.metrics.diagnosis import diagnose_failures
from jboxseg.metrics.segmentation import Counts, compute_scores, count_pixels, sum_counts
from jboxseg.stages import edge_scores
from jboxseg.structures.classes import IGNORE, Classes

if TYPE_CHECKING:
    from jboxseg.inference.predictor import Predictor


def score_model(predictor: Predictor, data: Dataset, config: Config, box_fill: float | None = None) -> dict[str, Any]:
    """Returns scores and warnings. Each process of a job counts its own shard, and the exact counts are summed."""
    from jboxseg.training import cluster

    def predict_edges(example: Example) -> np.ndarray:
        return images.quantize_to_uint8(predictor.predict_maps(example.image.load()).edges)

    def score_example(example: Example) -> tuple[Counts, list[mask_ap.MatchGroup]]:
        truth = _load_truth(example, data.classes)
        objects = predictor.find_objects(example.image.load(), example.size)
        predicted = [instance for instance in objects.instances if data.classes.boxed[instance.label]]
        true_instances = examples.load_instances(example, data.classes)
        groups = mask_ap.group_matches(predicted, true_instances, example.boxes.loose.tolist(), truth == IGNORE)
        return _count_example(example, objects.class_mask, truth, data.classes), groups

    def score_shard() -> tuple[Counts | None, list[mask_ap.MatchGroup]]:
        counts, groups = None, []
        for example_counts, example_groups in map_with_prefetch(score_example, shard):
            counts = sum_counts([counts, example_counts])
            groups += example_groups
        return counts, groups

    shard, results, warnings = cluster.get_process_shard(data.scored_examples), {}, []
    if config.task == "edges":
        results = edge_scores.score_edges(shard, predict_edges, data.classes, config.edges, cluster.gather_results)
    if predictor.model_metadata.has_regions:
        shard_counts, shard_groups = zip(*cluster.gather_results(score_shard), strict=True)
        counts = sum_counts(shard_counts)
        results |= compute_scores(counts, data.classes) | mask_ap.compute_mask_ap(itertools.chain(*shard_groups))
        warnings = diagnose_failures(counts, data.classes, box_fill) if config.task == "segmentation" else []
    if not data.scored_examples:
        warnings.append(
            "Nothing was scored: no validation image has a mask. A mask is held out only if there are at least four, "
            "and its classes occur in another."
        )
    return results | {"warnings": warnings}


def count_predictions(
    data: Dataset, scored_examples: Sequence[Example], predict: Callable[[Example], np.ndarray]
) -> Counts | None:
    def count_example(example: Example) -> Counts:
        return _count_example(example, predict(example), _load_truth(example, data.classes), data.classes)

    return sum_counts(map_with_prefetch(count_example, scored_examples))


def _load_truth(example: Example, classes: Classes) -> np.ndarray:
    return examples.ignore_unlabelled_pixels(example, examples.load_full_mask(example, classes))


def _count_example(example: Example, predicted: np.ndarray, truth: np.ndarray, classes: Classes) -> Counts:
    return count_pixels(predicted, truth, example.boxes.corners[example.boxes.has_mask], classes)


def describe_split_protocol(config: Config, data: Dataset, split: str = "val") -> dict[str, Any]:
    if config.data.split != "given":
        description = config.data.split if split == "val" else f"{config.data.split} {split}"
    elif all(example.record.split == split for example in data.scored_examples):
        description = split
    else:
        description = "held out of train"
    return {
        "split": description,
        "images": len(data.scored_examples),
        "resolution": "each label's own" if config.task == "segmentation" else "edges at the training scale",
    } | (edge_scores.describe_edge_protocol(config.edges) if config.task == "edges" else {})


def describe_protocol(
    config: Config, data: Dataset, run_metadata: Mapping[str, Any], split: str = "val"
) -> dict[str, Any]:
    """The values that must be equal for two scores to be comparable."""
    return describe_split_protocol(config, data, split) | {
        "max_side": config.data.max_side,
        "num_masks": run_metadata["num_masks"],
        "objects": run_metadata["objects"],
        "initial_weights": run_metadata["initial_weights"],
        "model": config.model.name,
        "method": run_metadata["method"],
        "seed": config.seed,
        "steps": config.train.steps,
        "batch_size": config.train.batch_size,
        "requested_batch_size": run_metadata["requested_batch_size"],
    }
