"""The first stage: adapts the labeller to the masks, resumably, and stores it."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jboxseg import config
from jboxseg.data import examples
from jboxseg.data.examples import Example
from jboxseg.io import cache
from jboxseg.io.files import check_keys, read_versioned_json, remove_file, write_json
from jboxseg.io.manifest import compute_file_digest
from jboxseg.io.threads import map_with_prefetch
from jboxseg.labeller import adaptation, files, validation
from jboxseg.labeller.files import LabellerMetadata
from jboxseg.labeller.labeller import Labeller
from jboxseg.labeller.networks import ContextNetwork, CropNetwork
from jboxseg.labeller.published import PublishedWeights
from jboxseg.labeller.sampling import CropSampler, MaskedObject, extract_object
from jboxseg.ops import platform
from jboxseg.runs.directory import RunDirectory
from jboxseg.stages.fit import TrainingJob, fit_network
from jboxseg.stages.resolve_config import resolve_labeller_config
from jboxseg.structures.classes import Classes
from jboxseg.structures.shapes import Patch
from jboxseg.training import checkpoints, cluster
from jboxseg.training.state import TrainState

log = logging.getLogger(__name__)
_PROGRESS_FILE = "adaptation.json"
_PROGRESS_KEYS = ("format", "fingerprint", "steps", "batch_size", "crop_side", "weight", "held_out_ious")
_MAX_TRAINING_PIXELS = 1024 * 224**2
"""Bounds the number of objects that are kept in memory, at `crop_side` squared pixels each."""
_HELD_OUT_RATIO = 4
"""One of this many masked images is held out."""
_MAX_HELD_OUT_IMAGES, _MAX_HELD_OUT_OBJECTS = 12, 96
_MIN_COMPARED_IMAGES = 8
"""Unless crops clearly lead on the held-out images, the networks are compared on this many, or on all."""
_VALIDATION_FRACTION = 0.6
"""The held-out masks are scored after this fraction of the steps, and are then trained on too."""


def train_labeller(
    candidates: Sequence[Example], classes: Classes, run_config: config.Config, directory: RunDirectory
) -> Labeller:
    """Returns the labeller of `directory`, after fitting it to the masks among `candidates` unless it already is.

    The leader must hold the lock of `directory`.
    """
    published = PublishedWeights(run_config.labeller.size, run_config.labeller.weights)
    masked = sorted((e for e in candidates if _select_rows(e).any()), key=lambda example: example.file_digest)
    fingerprint = _compute_fingerprint(masked, run_config, published.path)
    if cluster.run_on_leader(lambda: _is_fitted(directory.path, fingerprint)):
        metadata = cluster.run_on_leader(lambda: files.read_metadata(directory.path))
        params = cluster.run_on_leader(lambda: files.read_adapted_params(directory.path, metadata))
    else:
        cluster.run_on_leader(lambda: _remove_stale_files(directory.path, fingerprint))
        adapted = None
        if masked and run_config.labeller.steps and run_config.labeller.whole_image_weight < 1:
            adapted = _Adaptation(masked, candidates, classes, run_config, published, directory, fingerprint).fit()
        metadata, params = adapted or _create_unadapted_labeller(run_config, published)
        metadata = metadata._replace(fingerprint=fingerprint, checksum=files.compute_checksum(metadata.size, params))
        cluster.run_on_leader(lambda: _store_labeller(directory, metadata, params))
    log.info("%s", files.describe_labeller(metadata))
    labeller = files.build_labeller(metadata, params, published, run_config.train.precision)
    platform.release_freed_memory()
    return labeller


def _create_unadapted_labeller(run_config: config.Config, published: PublishedWeights) -> tuple[LabellerMetadata, Any]:
    """The whole-image pass alone, unless `labeller.whole_image_weight` asks for crops."""
    if not 0 <= (weight := run_config.labeller.whole_image_weight) < 1:
        return LabellerMetadata(published.size), None
    crop_side = resolve_labeller_config(run_config.labeller, np.zeros((1, 4)), 0).crop_side
    params = adaptation.create_initial_params(published, run_config.seed)
    return LabellerMetadata(published.size, crop_side, weight), params


def _select_rows(example: Example) -> np.ndarray:
    """The boxes that are single objects with a true mask."""
    return example.boxes.has_mask & ~example.boxes.loose & (not example.is_coarse)


def _find_corrected_rows(example: Example) -> np.ndarray:
    if not (example.record.objects and example.record.has_corrections):
        return np.zeros_like(example.boxes.has_mask)
    return np.array([source.is_corrected for source in example.record.objects.sources])[example.boxes.indices]


def _compute_fingerprint(masked: Sequence[Example], run_config: config.Config, weights_path: Path) -> str:
    config_values = dataclasses.astuple(
        dataclasses.replace(run_config.labeller, weights=compute_file_digest(weights_path))
    )
    parts = ((e.file_digest + e.mask_digest).encode() + e.boxes.to_rows().tobytes() for e in masked)
    return cache.compute_digest(repr((config_values, run_config.seed, run_config.augment.flip)).encode(), *parts)


def _is_fitted(directory: Path, fingerprint: str) -> bool:
    return (directory / files.METADATA_FILE).is_file() and files.read_metadata(directory).fingerprint == fingerprint


def _read_progress(directory: Path) -> dict[str, Any] | None:
    if not (path := directory / _PROGRESS_FILE).is_file():
        return None
    stored = read_versioned_json(path, files.FORMAT)
    check_keys(path, stored, _PROGRESS_KEYS)
    return stored


def _remove_checkpoints(directory: Path) -> None:
    if (directory / _PROGRESS_FILE).is_file():  # Only this stage writes that file, so the checkpoints are its own.
        checkpoints.remove_checkpoints(directory / "checkpoints", checkpoints.list_steps(directory / "checkpoints"))
        remove_file(directory / _PROGRESS_FILE)


def _remove_stale_files(directory: Path, fingerprint: str) -> None:
    """Removes a labeller, and an interrupted adaptation, that were for other masks or another config."""
    for name in (files.METADATA_FILE, files.WEIGHTS_FILE):
        remove_file(directory / name)
    if (progress := _read_progress(directory)) and progress["fingerprint"] != fingerprint:
        _remove_checkpoints(directory)


def _store_labeller(directory: RunDirectory, metadata: LabellerMetadata, params: Any) -> None:
    files.save_labeller(directory.path, metadata, params)
    _remove_checkpoints(directory.path)
    directory.upload()


def _split_masked_images(masked: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Returns the held-out images, and the training images with the corrected ones first.

    Corrected objects are the hardest, so they would bias the held-out score.
    """
    corrected = [example for example in masked if example.record.has_corrections]
    others = [example for example in masked if not example.record.has_corrections]
    if len(others) < _HELD_OUT_RATIO:
        corrected, others = [], [*others, *corrected]
    count = min(len(others) // _HELD_OUT_RATIO, _MAX_HELD_OUT_IMAGES)
    return others[:count], [*corrected, *others[count:]]


class _Adaptation:
    """Trains without the held-out images, scores them, and finishes on all images."""

    def __init__(
        self,
        masked: Sequence[Example],
        candidates: Sequence[Example],
        classes: Classes,
        run_config: config.Config,
        published: PublishedWeights,
        directory: RunDirectory,
        fingerprint: str,
    ) -> None:
        self._classes, self._run_config, self._published, self._directory = classes, run_config, published, directory
        masked_labels = np.concatenate([example.boxes.labels[_select_rows(example)] for example in masked])
        self._object_count = len(masked_labels)
        self._held_out, self._training = _split_masked_images(masked)
        corners = np.concatenate([example.boxes.corners for example in candidates])
        resolved = resolve_labeller_config(run_config.labeller, corners, self._object_count)
        labels = np.concatenate([example.boxes.labels for example in candidates])
        self._weights = validation.list_candidate_weights(resolved.whole_image_weight, labels, masked_labels)
        stored = cluster.run_on_leader(lambda: _read_progress(directory.path))
        self._progress: dict[str, Any] = stored or {
            "format": files.FORMAT,
            "fingerprint": fingerprint,
            "steps": resolved.steps,
            "batch_size": resolved.batch_size,
            "crop_side": resolved.crop_side,
            "weight": self._weights[0],
            "held_out_ious": None,
        }
        # A resumed adaptation keeps its automatic values, which another machine might resolve differently.
        batch_size = math.ceil(self._progress["batch_size"] / jax.device_count()) * jax.device_count()
        self._config = dataclasses.replace(
            resolved, steps=self._progress["steps"], batch_size=batch_size, crop_side=self._progress["crop_side"]
        )
        self._validation_step = round(_VALIDATION_FRACTION * self._config.steps) if self._held_out else 0

    def fit(self) -> tuple[LabellerMetadata, Any] | None:
        labeller_config, precision = self._config, self._run_config.train.precision
        if not self._training_objects:  # Outlines can be too small to cover any pixel.
            return None
        log.info(
            "Adapting SAM 2.1 to %d masks in %d images: %d steps of %d crops of %d pixels.",
            self._object_count,
            len(self._held_out) + len(self._training),
            labeller_config.steps,
            labeller_config.batch_size,
            labeller_config.crop_side,
        )
        self._write_progress()
        trainer = adaptation.build_trainer(labeller_config, precision)
        create_state = functools.partial(
            adaptation.create_initial_state, trainer, self._published, self._run_config.seed
        )
        variables = fit_network(TrainingJob(trainer, create_state, create_state, self._prepare_phase), self._directory)

        ious = self._progress["held_out_ious"] or []
        metadata = LabellerMetadata(
            labeller_config.size,
            labeller_config.crop_side,
            self._progress["weight"],
            object_iou=float(np.mean(ious)) if ious else None,
            held_out_object_count=len(ious),
            image_digests=tuple(example.file_digest for example in (*self._held_out, *self._training)),
        )
        return metadata, adaptation.interpolate_params(variables["params"], self._published)

    def _write_progress(self) -> None:
        cluster.run_on_leader(lambda: write_json(self._directory.path / _PROGRESS_FILE, self._progress))

    def _prepare_phase(self, state: TrainState) -> tuple[CropSampler, int]:
        objects, last_step = self._training_objects, self._validation_step
        if state.step >= self._validation_step:
            if self._validation_step and self._progress["held_out_ious"] is None:
                self._progress |= cluster.run_on_leader(lambda: self._validate_networks(state))
                self._write_progress()
            objects, last_step = objects + self._extract_objects(self._held_out), self._config.steps
        labeller_config, run_config = self._config, self._run_config
        return CropSampler(
            objects, run_config.seed, labeller_config.batch_size, labeller_config.crop_side, run_config.augment.flip
        ), last_step

    def _load_masks(self, example: Example, max_count: int) -> tuple[Image.Image, np.ndarray, list[Patch]]:
        """Returns the source image, and the boxes and masks of its corrected objects and up to `max_count` others."""
        instances = examples.load_instances(example, self._classes)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(_select_rows(example)))
        is_corrected = _find_corrected_rows(example)[rows]
        bitmaps = ((row, instances[row].bitmap) for row in (*rows[is_corrected], *rows[~is_corrected][:max_count]))
        masks = {
            row: mask for row, bitmap in bitmaps if bitmap and (mask := bitmap.rasterize(example.size)).pixels.any()
        }
        image = Image.fromarray(examples.load_source_image(example))
        return image, example.boxes.corners[list(masks)].astype(float), list(masks.values())

    @functools.cached_property
    def _training_objects(self) -> list[MaskedObject]:
        return self._extract_objects(self._training)

    def _extract_objects(self, selected: Sequence[Example]) -> list[MaskedObject]:
        side = self._config.crop_side
        max_objects = _MAX_TRAINING_PIXELS // side**2
        image_count = min(len(self._training) + len(self._held_out), max_objects)

        def extract(example: Example) -> list[MaskedObject]:
            image, boxes, masks = self._load_masks(example, max_objects // image_count)
            return [
                extract_object(example.name, image, mask, box, side) for box, mask in zip(boxes, masks, strict=True)
            ]

        return [item for items in map_with_prefetch(extract, selected[:max_objects]) for item in items]

    def _validate_networks(self, state: TrainState) -> dict[str, Any]:
        """Returns the progress entries `weight` and `held_out_ious`, the latter at that weight."""
        size, dtype = self._config.size, platform.compute_dtype(self._run_config.train.precision)
        context_network = ContextNetwork(size, self._published.params, dtype)

        def score_images(params: Any, selected: Sequence[Example]) -> dict[float, list[float]]:
            max_count = _MAX_HELD_OUT_OBJECTS // len(selected)
            return validation.measure_ious(
                CropNetwork(size, params, self._config.crop_side, dtype),
                context_network,
                (validation.HeldOutImage(*self._load_masks(example, max_count)) for example in selected),
                self._weights,
            )

        params = adaptation.interpolate_params(state.variables["params"], self._published)
        ious, weight = score_images(params, self._held_out), self._weights[0]
        if ious[weight] and len(self._weights) > 1:
            log.info("Object IoU on held-out masks: %s.", validation.describe_ious(ious))
            weight = validation.select_weight(ious)
            missing_count = _MIN_COMPARED_IMAGES - len(self._held_out)
            if missing_count > 0 and validation.bound_gain(ious[0], ious[1]) <= 0:
                # A few images may be atypical. The others can be scored only with weights that have not seen them.
                more_ious = score_images(
                    adaptation.create_initial_params(self._published, 0), self._training[-missing_count:]
                )
                log.info("Object IoU on the other masks, before adaptation: %s.", validation.describe_ious(more_ious))
                weight = validation.select_weight({key: ious[key] + more_ious[key] for key in ious})
        return {"weight": weight, "held_out_ious": ious[weight]}
