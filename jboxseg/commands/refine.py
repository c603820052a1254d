"""`refine`: moves the boundaries of coarse or noisy masks onto the edges that an edge run predicts."""

import heapq
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage

from jboxseg import config, load
from jboxseg.commands import outputs
from jboxseg.data import dataset, examples
from jboxseg.data.examples import Example
from jboxseg.data.stored_split import StoredSplit
from jboxseg.errors import UserError
from jboxseg.inference import contours
from jboxseg.inference.predictor import Predictor
from jboxseg.io import images
from jboxseg.io.guard import guard_outputs
from jboxseg.io.progress import track_progress
from jboxseg.io.threads import map_with_prefetch
from jboxseg.reports import pages, pictures
from jboxseg.structures.classes import Classes

log = logging.getLogger(__name__)
_GALLERY_SIZE = 30


def refine_masks(
    workdir: Path,
    image_directory: Path,
    mask_directory: Path,
    output_directory: Path,
    kind: str,
    steps: int | None,
    overwrite: bool = False,
) -> None:
    """Writes each mask at the size of its image, and a gallery of those that changed most."""
    for flag, directory in (("--input", image_directory), ("--masks", mask_directory)):
        if not directory.is_dir():
            raise UserError(f"{flag}: there is no directory {directory}.")
        if output_directory.resolve().is_relative_to(directory.resolve()):
            raise UserError(f"--output {output_directory} is inside {flag} {directory}. Choose a path outside it.")
    if steps is not None and not 1 <= steps <= 1000:
        raise UserError(f"--steps must be from 1 to 1000, got {steps}.")
    outputs.check_output_outside_run_data(workdir, output_directory)
    predictor = load(workdir)
    metadata = predictor.model_metadata
    if not metadata.has_edges:
        raise UserError(f"{workdir} predicts no edges. Train a run with --config.task=edges.")
    data_config = config.Data(
        str(image_directory),
        "folder",
        masks=str(mask_directory),
        classes=metadata.classes.names,
        max_side=metadata.max_side,
    )
    intensity_scale = StoredSplit({}, metadata.intensity_max)  # It lists no images, so it only sets the scale.
    data = dataset.inspect_dataset(data_config, 0, stored_split=intensity_scale)
    dataset.raise_for_problems([problem for problem in data.problems if problem.fatal])
    # Model-labelled masks, such as those of `roughen`, are read as coarse masks.
    all_examples = (*data.train, *data.val, *data.test, *data.excluded)
    candidates = (example if example.is_dense else example.coarse for example in all_examples)
    named_examples = outputs.index_by_output_name([example for example in candidates if example])

    def refine_example(name: str) -> tuple[str, float]:
        labels, changed_fraction = _refine_mask(named_examples[name], data.classes, predictor, kind, steps)
        images.write_mask(output_directory / f"{name}.png", labels)
        return name, changed_fraction

    names = [*(f"{name}.png" for name in named_examples), "classes.txt", "gallery.html"]
    with guard_outputs(output_directory, "refine", names, overwrite, outputs.list_data_inputs(data_config, data)):
        results = map_with_prefetch(refine_example, named_examples)
        changed_fractions = dict(track_progress(results, "Refining", "image", len(named_examples)))
        outputs.write_class_list(output_directory, metadata.classes)
        _write_gallery(output_directory, named_examples, changed_fractions, metadata.classes)
    log.info("Wrote %d masks and gallery.html to %s.", len(named_examples), output_directory)


def _refine_mask(
    example: Example, classes: Classes, predictor: Predictor, kind: str, steps: int | None
) -> tuple[np.ndarray, float]:
    """Returns the refined mask at the image's size, and the fraction of its pixels that changed."""
    assert example.mask is not None
    input_labels, maps = np.asarray(example.mask.load()), predictor.predict_maps(example.image.load())
    if kind == "coarse":
        labels = contours.grow_labels(input_labels, maps, steps or contours.COARSE_STEPS)
    else:
        edges_config = config.Edges(align_steps=steps or config.Edges().align_steps)
        labels = contours.align_labels(input_labels, maps, edges_config)
    is_changed = labels != input_labels
    if labels.shape != example.size:  # Unchanged regions keep their full resolution.
        is_near_change = images.resize_mask(ndimage.maximum_filter(is_changed.view(np.uint8), 3), example.size) > 0
        full_mask = examples.load_full_mask(example, classes)
        labels = np.where(is_near_change, images.resize_mask(labels, example.size), full_mask)
    return labels, float(is_changed.mean())


def _write_gallery(
    output_directory: Path,
    named_examples: Mapping[str, Example],
    changed_fractions: Mapping[str, float],
    classes: Classes,
) -> None:
    gallery = {}
    for name in heapq.nlargest(_GALLERY_SIZE, changed_fractions, key=changed_fractions.__getitem__):
        example = named_examples[name]
        assert example.mask is not None
        with images.open_image(output_directory / f"{name}.png") as refined_mask:
            masks = {"before": np.asarray(example.mask.load()), "after": np.asarray(refined_mask)}
        gallery[f"{name} ({changed_fractions[name]:.1%} of its pixels changed)"] = {
            caption: pictures.overlay_mask(example.image.load(), mask) for caption, mask in masks.items()
        }
    pages.write_page(
        output_directory / "gallery.html",
        "refine",
        title="Refined masks",
        total=len(named_examples),
        legend=pictures.build_legend(classes),
        images=gallery,
    )
