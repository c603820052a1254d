"""The second stage: a mask for every box."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jboxseg.config import Config
from jboxseg.data import examples, owners
from jboxseg.data.batches import Sampler
from jboxseg.data.dataset import Dataset
from jboxseg.data.examples import Example
from jboxseg.inference import model_files
from jboxseg.inference.predictor import Predictor
from jboxseg.io import cache, images
from jboxseg.labeller import close_up
from jboxseg.labeller.labeller import Labeller
from jboxseg.runs.directory import RunDirectory, get_close_up_directory
from jboxseg.stages.stored_labels import LabelFunction, replace_sampler_labels
from jboxseg.stages.train_labeller import train_labeller
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap
from jboxseg.training import cluster

_CACHE_VERSION = 1
"""Increment it when a labeller with the same `digest` would compute other masks."""

InstanceLabeller = Callable[[Example], list[Instance]]
"""Returns one instance for each of an example's boxes: the user's own mask, or a predicted one with its score."""


def label_example(labeller: Labeller, classes: Classes, example: Example) -> list[Instance]:
    """An `InstanceLabeller`, given the first two arguments. Results are cached, so an interrupted command resumes."""
    instances = examples.load_instances(example, classes)
    rows = [row for row, instance in enumerate(instances) if instance.bitmap is None]
    boxes = example.boxes.corners[rows].astype(float)

    def predict_masks() -> tuple[None, cache.Metadata]:
        known_masks = [instance.bitmap.rasterize(example.size) for instance in instances if instance.bitmap]
        patches, scores = labeller.predict_patches(examples.load_source_image(example), boxes, known_masks)
        bitmaps = map(Bitmap.from_patch, patches)
        return None, {"masks": [[b.left, b.top, b.size, b.counts.decode()] for b in bitmaps], "scores": scores}

    if rows:
        inputs = example.file_digest, example.image_digest, example.mask_digest, boxes.tobytes()
        _, stored = cache.load_or_decode(("box masks", _CACHE_VERSION, labeller.digest, inputs), predict_masks)
        for row, (left, top, (height, width), counts), score in zip(
            rows, stored["masks"], stored["scores"], strict=True
        ):
            bitmap = Bitmap(left, top, (height, width), counts.encode())
            instances[row] = instances[row]._replace(bitmap=bitmap, score=round(score, 4))
    return instances


def rasterize_instances(example: Example, instances: Sequence[Instance], classes: Classes) -> np.ndarray:
    """The class mask at the source size. Small objects cover large ones, and the user's labels cover all."""
    mask = np.zeros(example.size, np.uint8)
    predicted = [(i.bitmap.rasterize(example.size), i.label) for i in instances if i.bitmap and i.score is not None]
    for patch, label in sorted(predicted, key=lambda item: -np.count_nonzero(item[0].pixels)):
        mask[patch.window][patch.pixels] = label
    if example.mask:
        user_mask = examples.load_full_mask(example, classes)
        np.copyto(mask, user_mask, where=user_mask > 0)
    return mask


def fill_unboxed_classes(mask: np.ndarray, example: Example, classes: Classes, predictor: Predictor) -> None:
    """Replaces the background of `mask` by the classes without boxes that `predictor` finds, joined by name."""
    model_classes = predictor.model_metadata.classes
    logits = predictor.predict_named_outputs(example.image.load()).class_logits
    names = model_classes.names_with_background
    labels = np.array([classes.names.index(name) + 1 if name in classes.unboxed else 0 for name in names], np.uint8)
    predicted = labels[np.where(model_classes.boxed, -np.inf, logits).argmax(-1)]
    np.copyto(mask, images.resize_mask(predicted, example.size), where=mask == 0)


def load_close_up_labeller(workdir: Path, run_config: Config, classes: Classes) -> InstanceLabeller | None:
    """Returns the close-up model that a run of format 2 to 4 stored, if there is one that knows all `classes`."""
    directory = get_close_up_directory(workdir, run_config)
    if not cluster.run_on_leader((directory / "model.json").is_file):
        return None
    metadata, variables = cluster.run_on_leader(lambda: model_files.load_model(directory))
    if not set(classes.names) <= set(metadata.classes.names):
        return None
    return functools.partial(close_up.label_example, Predictor(metadata, variables), classes)


def label_training_set(sampler: Sampler, data: Dataset, config: Config, directory: RunDirectory, step: int) -> Sampler:
    """Returns `sampler` with a mask for every box. At step 0 this fits the labeller and runs it."""
    selected = {index: example for index, example in enumerate(sampler.examples) if not example.boxes.has_mask.all()}

    def create_label_function() -> LabelFunction:
        label_instances = load_close_up_labeller(directory.path, config, data.classes)
        if label_instances is None:
            subdirectory = directory.get_subdirectory("labeller")
            labeller = train_labeller(data.train_without_coarse, data.classes, config, subdirectory)
            label_instances = functools.partial(label_example, labeller, data.classes)

        def compute_labels(example: Example) -> list[np.ndarray]:
            instances = label_instances(example)
            mask = rasterize_instances(example, instances, data.classes)
            labels = [images.resize_mask(mask, (example.image.shape[0], example.image.shape[1]))]
            if sampler.lists_objects:
                scores = np.array([[1.0 if instance.score is None else instance.score for instance in instances]])
                labels += [owners.rasterize_owners(example, instances), images.quantize_to_uint8(scores)]
            return labels

        return compute_labels

    if not selected:
        return sampler
    return replace_sampler_labels(sampler, selected, create_label_function, directory.path / "labels", 0, step)
