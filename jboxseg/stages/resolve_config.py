"""Resolves every automatic config value, and builds the `Experiment` that the result describes."""

import dataclasses
import functools
import logging
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jboxseg import models
from jboxseg.config import Config, Labeller, Model, Train, flatten_config, freeze_config
from jboxseg.data import dataset, owners, scale
from jboxseg.data.batches import BoxSampler, Sampler
from jboxseg.data.dataset import Dataset
from jboxseg.data.stored_split import StoredSplit
from jboxseg.errors import UserError
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.io.threads import map_with_prefetch
from jboxseg.ops import platform
from jboxseg.runs.history import RunHistory
from jboxseg.stages.experiment import Experiment
from jboxseg.tasks import methods
from jboxseg.tasks.edges import Edges
from jboxseg.tasks.instances import InstanceSegmentation
from jboxseg.tasks.segmentation import Segmentation
from jboxseg.training import optimizer, parallel
from jboxseg.training.step import Trainer

log = logging.getLogger(__name__)
_BOX_WEIGHT = 0.5
"""The default of `method.box_weight` for a method that has a mask for every box."""


class _Schedule(NamedTuple):
    """The defaults that determine the cost of training."""

    batch_size: int
    crop_sides: tuple[int, ...]
    """The candidates for the crop's longest side, in ascending order."""
    pass_count: int
    """The number of passes over all pixels, unless that takes under `min_steps` or over `max_steps`."""
    min_steps: int
    max_steps: int


def _choose_schedule(model_config: Model) -> _Schedule:
    if jax.default_backend() != "cpu":
        return _Schedule(6 * jax.device_count(), (512,), 30, 4_000, 60_000)
    if models.architecture(model_config.name).trains_decoder_only:
        return _Schedule(4, (128, 192), 1, 700, 10_000)
    return _Schedule(6, (192,), 4, 500, 5_000)


def build_experiment(
    config: Config,
    data: Dataset | None = None,
    history: RunHistory | None = None,
    stored_split: StoredSplit | None = None,
) -> Experiment:
    """`data` is the data set of `config`, if it is already loaded. `history` and `stored_split` are a resumed run's."""
    config, data = resolve_config(config, data, stored_split)
    history, architecture = history or RunHistory(), models.architecture(config.model.name)
    task: Segmentation | Edges
    if config.task == "edges":
        task = Edges(data.classes, config.data.crop, config.edges, architecture.normalization)
    else:
        task_type = InstanceSegmentation if config.method.box_weight else Segmentation
        task = task_type(data.classes, config.data.crop, config.method, architecture.normalization)
    sampler = _build_sampler(config, data, task, optimizer.get_initial_steps(config.train.steps, history.extensions))
    metadata = ModelMetadata(
        architecture=config.model.name,
        classes=data.classes,
        output_count=task.output_layout.channel_count,
        max_side=config.data.max_side,
        has_edges=task.output_layout.has_edges,
        has_boxes=task.output_layout.has_boxes,
        is_variance_log=task.output_layout.is_variance_log,
        has_regions=task.has_regions,
        precision=config.train.precision,
        intensity_max=data.intensity_max,
        position_resize="keys" if history.started_before_format_5 else "pytorch",
    )
    if config.augment.per_box:
        metadata = metadata._replace(box_crop_side=config.data.crop[0])
    train_config = config.train
    if _ignores_head_rate(config.model, history):
        train_config = dataclasses.replace(train_config, head_rate=1.0)
    steps_per_epoch = math.ceil(len(sampler.examples) / train_config.batch_size)
    trainer = Trainer(
        metadata.build_network(parallel.get_axis_name(), config.model.remat),
        task,
        optimizer.build_optimizer(train_config, steps_per_epoch, sampler.masks_first, history.extensions),
        train_config,
        platform.compute_dtype(train_config.precision),
        history.extensions,
    )
    return Experiment(config, data, sampler, task, trainer, metadata, resolve_initial_weights(config.model))


def _build_sampler(config: Config, data: Dataset, task: Segmentation | Edges, initial_steps: int) -> Sampler:
    examples = [example for example in data.train if example.is_dense or task.uses_boxes]
    if config.augment.per_box:
        examples = [example for example in examples if len(example.boxes.labels) and not example.is_coarse]
    if not examples:
        remedy = "It needs masks: set data.masks or data.rough, or choose another method.name or task."
        raise UserError(f"{task.method_name} has no images to train on. {remedy}")
    if task.output_layout.has_boxes:
        examples = list(map_with_prefetch(functools.partial(owners.add_owners, classes=data.classes), examples))
    return (BoxSampler if config.augment.per_box else Sampler)(
        examples,
        config.seed,
        config.train.batch_size,
        config.data.crop,
        config.augment,
        config.data.mask_share,
        round(config.method.masks_first * initial_steps),
        task.uses_boxes,
        task.output_layout.has_boxes,
    )


def resolve_config(
    config: Config, data: Dataset | None = None, stored_split: StoredSplit | None = None
) -> tuple[Config, Dataset]:
    """Returns `config` with no automatic value left, and its data set at the resolved scale."""
    stride = models.architecture(config.model.name).stride
    if any(side % stride for side in config.data.crop):
        raise UserError(f"Both sides of data.crop must be multiples of {stride} for {config.model.name}.")
    schedule = _choose_schedule(config.model)
    batch_size = _resolve_batch_size(config.train, schedule.batch_size)
    data = data or dataset.load_dataset(
        config.data, config.seed, instances=config.needs_instances, stored_split=stored_split
    )
    if not data.train:
        raise UserError("There are no images to train on. Check data.root.")
    config, data = resolve_max_side(config, data)
    crop = config.data.crop if any(config.data.crop) else _choose_crop(data, schedule.crop_sides)
    steps = config.train.steps or _choose_steps(data, math.prod(crop) * batch_size, schedule)
    values = {"data.crop": crop, "train.batch_size": batch_size, "train.steps": steps}
    return freeze_config(config, {**resolve_method_defaults(config), **values}), data


def select_kept_values(
    config: Config, stored_config: Config, requested_batch_size: int, history: RunHistory
) -> dict[str, Any]:
    """Returns the stored values that a resumed run keeps, since another machine or release may resolve others."""
    given, stored = flatten_config(config), flatten_config(stored_config)
    keys = [key for key in ("data.crop", "train.steps") if not np.any(given[key])]
    keys += [key for key in ("data.max_side", "method.overlap", "method.box_weight") if given[key] < 0]
    keys += [
        key
        for key in ("data.mask_values", "data.void", "data.empty_images", "edges.align_method")
        if given[key] == "auto"
    ]
    is_divisible = stored_config.train.batch_size % (jax.device_count() * config.train.accumulate) == 0
    if config.train.batch_size in (0, requested_batch_size) and is_divisible:
        keys.append("train.batch_size")
    if _ignores_head_rate(config.model, history):
        keys.append("train.head_rate")
    had_earlier_default = history.started_before_format_5 and stored_config.model.name == "dinov2"
    if had_earlier_default and config.model.name == Model().name:
        keys.append("model.name")
    return {key: stored[key] for key in keys}


def _ignores_head_rate(model_config: Model, history: RunHistory) -> bool:
    return history.started_before_format_5 and model_config.name.startswith("casenet")


def resolve_initial_weights(model_config: Model) -> str:
    """Returns `model.weights` as repositories, paths or `none`."""
    if model_config.weights != "auto":
        return model_config.weights or "none"
    return ",".join(backbone.repository for backbone in models.architecture(model_config.name).backbones) or "none"


def resolve_sampling(config: Config) -> dict[str, float]:
    """Returns the two values that determine the images of each batch, with the method's defaults where negative."""
    method, share, first = methods.get_method(config.method.name), config.data.mask_share, config.method.masks_first
    return {
        "data.mask_share": method.mask_share if share < 0 else share,
        "method.masks_first": method.masks_first if first < 0 else first,
    }


def resolve_method_defaults(config: Config) -> dict[str, float]:
    """Returns all values whose defaults depend on `method.name`."""
    method, overlap, box_weight = (
        methods.get_method(config.method.name),
        config.method.overlap,
        config.method.box_weight,
    )
    default_box_weight = _BOX_WEIGHT if method.labels_boxes and config.task == "segmentation" else 0.0
    return resolve_sampling(config) | {
        "method.overlap": method.overlap if overlap < 0 else overlap,
        "method.box_weight": default_box_weight if box_weight < 0 else box_weight,
    }


def _resolve_batch_size(train_config: Train, default: int) -> int:
    requested, device_count, accumulate = train_config.batch_size, jax.device_count(), train_config.accumulate
    size = math.ceil((requested or default) / (device_count * accumulate)) * device_count * accumulate
    if requested and size != requested:
        reason = f"train.batch_size={requested} does not divide over {device_count} devices"
        reason += f" and train.accumulate={accumulate}" * (accumulate > 1)
        if train_config.exact_batch:
            raise UserError(f"{reason}. Use fewer devices, or allow {size} with train.exact_batch=false.")
        log.warning("%s, so it is rounded up to %d.", reason, size)
    return size


def _choose_crop(data: Dataset, sides: tuple[int, ...]) -> tuple[int, int]:
    """The median image size, rounded down to multiples of 64, up to the first of `sides` that suits the boxes.

    A side suits them if it is at least twice the median of the boxes' shorter sides. If none does, or a class has no
    boxes, the last one applies.
    """
    corners = np.concatenate([example.scaled_corners for example in data.train])
    box_side = (
        np.median((corners[:, 2:] - corners[:, :2]).min(1)) if len(corners) and not data.classes.unboxed else np.inf
    )
    max_side = next((side for side in sides if side >= 2 * box_side), sides[-1])
    median_size = np.median([example.image.shape[:2] for example in data.train], axis=0)
    height, width = np.clip(median_size // 64 * 64, 64, max_side).astype(int).tolist()
    return height, width


def _choose_steps(data: Dataset, batch_pixels: int, schedule: _Schedule) -> int:
    pixel_count = sum(math.prod(example.image.shape[:2]) for example in data.train)
    steps = round(schedule.pass_count * pixel_count / batch_pixels, -2)
    return int(np.clip(steps, schedule.min_steps, schedule.max_steps))


def resolve_labeller_config(labeller_config: Labeller, boxes: np.ndarray, mask_count: int) -> Labeller:
    """Replaces the automatic values, given all boxes `[n, 4]` of the data set and the number of masked objects."""
    is_cpu = jax.default_backend() == "cpu"
    typical_side = np.percentile((boxes[:, 2:] - boxes[:, :2]).max(1), 75)
    # Small crops are far from SAM's training resolution, so only many masks can adapt it to them.
    crop_side = labeller_config.crop_side or (128 if typical_side <= 48 and mask_count >= 128 else 224)
    default_steps = min(max(mask_count // 2, 100), 200) * (1 if is_cpu else 3)
    steps = default_steps if labeller_config.steps < 0 else labeller_config.steps
    batch_size = labeller_config.batch_size or (4 if crop_side <= 128 or not is_cpu else 2)
    return dataclasses.replace(
        labeller_config, steps=steps, batch_size=batch_size, crop_side=math.ceil(crop_side / 32) * 32
    )


def resolve_max_side(config: Config, data: Dataset) -> tuple[Config, Dataset]:
    """Returns `config` with a `data.max_side`, and at that size the `data` that was read with `config`."""
    if config.data.max_side >= 0:
        return config, data
    side = scale.choose_max_side(data) if config.task == "segmentation" else dataset.DEFAULT_MAX_SIDE
    config = freeze_config(config, {"data.max_side": side})
    if side == dataset.DEFAULT_MAX_SIDE:
        return config, data
    object_size = "large" if side < dataset.DEFAULT_MAX_SIDE else "small"
    log.info(
        "The objects are %s, so images are read at up to %d pixels. data.max_side overrides this.", object_size, side
    )
    return config, dataset.inspect_dataset(config.data, config.seed, stored_split=data.stored_split)
