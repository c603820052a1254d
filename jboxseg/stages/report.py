"""Writes a run's `report.html`."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from jboxseg.config import flatten_config
from jboxseg.data import examples
from jboxseg.data.examples import Example
from jboxseg.inference.objects import decode_objects
from jboxseg.inference.predictor import Predictor, render_edge_maps
from jboxseg.inference.uncertainty import compute_uncertainty
from jboxseg.metrics.segmentation import compute_box_mask
from jboxseg.reports import charts, heat_maps, pages, pictures, tables
from jboxseg.stages.experiment import Experiment
from jboxseg.tasks.edges import Edges
from jboxseg.tasks.segmentation import Segmentation
from jboxseg.training.writers import MetricsRow

_IMAGE_COUNT = 4


def write_report(
    path: Path, experiment: Experiment, predictor: Predictor, results: dict[str, Any], rows: list[MetricsRow]
) -> None:
    dataset = experiment.data
    by_box_count = sorted(dataset.val or dataset.train, key=lambda example: -len(example.boxes.labels))
    candidates = by_box_count[: len(by_box_count) // 2 + 1]
    selected = candidates[:: max(1, len(candidates) // _IMAGE_COUNT)][:_IMAGE_COUNT]
    pages.write_page(
        path,
        "run",
        title=f"{experiment.config.model.name}, {results['protocol']['method']}",
        results=results,
        scores=tables.format_score_rows(results),
        curves=charts.plot_curves(rows),
        legend=pictures.build_legend(dataset.classes),
        panels_by_image={example.name: render_panels(experiment.task, example, predictor) for example in selected},
        precision_recall=charts.plot_precision_recall(results["curves"]) if results.get("curves") else None,
        config=flatten_config(experiment.config),
    )


@functools.singledispatch
def render_panels(task: object, example: Example, predictor: Predictor) -> dict[str, np.ndarray]:
    """Returns the task's four pictures of one example, by caption."""
    raise NotImplementedError(f"{type(task).__name__} has no report panels")


@render_panels.register
def _render_segmentation_panels(task: Segmentation, example: Example, predictor: Predictor) -> dict[str, np.ndarray]:
    image, corners, labels = np.array(example.image.load()), example.scaled_corners, example.boxes.labels
    size = image.shape[0], image.shape[1]
    maps = predictor.predict_pixel_maps(image, size)
    panels = {
        "boxes": pictures.draw_boxes(image, corners, labels),
        "prediction": pictures.draw_objects(image, decode_objects(maps, task.classes).instances, size),
    }
    is_in_box = compute_box_mask(corners, size)
    if not task.output_layout.has_variance:
        uncertainty, is_flipped = heat_maps.plot_heat_map(1 - maps.scores, "1 - score"), maps.labels == 0
    else:
        tensor = predictor.predict_outputs(image)
        learned = compute_uncertainty(predictor.model_metadata, task.method_config, tensor, corners, labels)
        uncertainty = heat_maps.plot_heat_map(learned.variance.max(0) * is_in_box, "variance in boxes")
        is_flipped = (learned.flipped_labels if task.method.flips_labels else maps.labels) != learned.box_labels
    flipped = pictures.highlight_pixels(image, is_flipped & is_in_box, is_in_box)
    return panels | {"uncertainty": uncertainty, "flipped pixels": flipped}


@render_panels.register
def _render_edge_panels(task: Edges, example: Example, predictor: Predictor) -> dict[str, np.ndarray]:
    image = np.array(example.image.load())
    edges, size = predictor.predict_maps(image).edges, (image.shape[0], image.shape[1])
    background = np.zeros(size, np.uint8)
    labels = examples.ignore_unlabelled_pixels(example, np.array(example.mask.load())) if example.mask else background
    return {
        "image": pictures.overlay_mask(image, background),
        "labels": pictures.overlay_mask(image, labels),
        "predicted edges": pictures.draw_edges(image, render_edge_maps(edges, size, nms=False)),
        "after test NMS": pictures.draw_edges(image, render_edge_maps(edges, size, nms=True)),
    }
