"""Builds a data set for training: selects the classes, decodes and validates the files, and splits the examples."""

import collections
import dataclasses
import itertools
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from jboxseg import config, formats
from jboxseg.data import decoding, scenes, splits
from jboxseg.data.corrections.class_masks import prefer_corrections
from jboxseg.data.examples import Example
from jboxseg.data.stored_split import SPLIT_NAMES, StoredSplit, get_image_key
from jboxseg.errors import FileError, UserError, make_unknown_name_error
from jboxseg.io import cache, images
from jboxseg.io.files import get_cache_directory
from jboxseg.io.threads import map_with_prefetch
from jboxseg.structures.annotations import AnnotationSet, ImageRecord, Problem, normalize_class_name
from jboxseg.structures.classes import IGNORE, Classes

log = logging.getLogger(__name__)
DEFAULT_MAX_SIDE = 1024
"""The size at which images are decoded while `data.max_side` is automatic."""
_MIN_CONFLICTS = 2
_MIN_CONFLICT_FRACTION = 0.75
"""A class is misnamed if at least `_MIN_CONFLICTS` of its boxes, and this fraction, lie on another class's pixels."""

AnnotationReader = Callable[[config.Data], AnnotationSet]


@dataclass(frozen=True)
class Dataset:
    classes: Classes
    train: list[Example]
    val: list[Example]
    test: list[Example]
    """Not trained on, and scored only by `eval --split test`."""
    excluded: list[Example]
    """Copies of held-out images, and the images that the split rule or the stored split does not use."""
    problems: list[Problem]
    train_without_coarse: list[Example]
    """`train` before coarse masks replaced the boxes."""
    stored_split: StoredSplit | None = None
    """The split of the existing run that the data set was loaded for."""

    @property
    def num_masks(self) -> int:
        return sum(example.has_mask for example in self.train)

    @property
    def scored_examples(self) -> list[Example]:
        return [example for example in self.val if example.has_mask]

    @property
    def intensity_max(self) -> int:
        """The value that becomes 255 in every image of the set that has more than 8 bits a sample."""
        examples = itertools.chain(self.train, self.val, self.test)
        return next((example.intensity_max for example in examples), images.FULL_INTENSITY_MAX)

    @property
    def is_legacy(self) -> bool:
        """Whether the data set was loaded for a run that was started in formats 1 to 4."""
        return bool(self.stored_split and self.stored_split.is_legacy)

    def compute_fingerprint(self) -> str:
        """A digest of the training images and their labels, which is independent of the files' paths."""
        return cache.compute_digest(*(_serialize_example(example, self.is_legacy) for example in self.train))

    def describe_split(self) -> StoredSplit:
        """The split for a run to store. A run's stored split never changes."""
        if self.stored_split and self.stored_split.images:
            return self.stored_split
        members = {
            name: {get_image_key(example.record): example.file_digest for example in examples}
            for name, examples in zip(SPLIT_NAMES, (self.train, self.val, self.test, self.excluded), strict=True)
        }
        return StoredSplit(members, self.intensity_max, self.is_legacy)


def _serialize_example(example: Example, is_legacy: bool) -> bytes:
    """Every run format stores a digest of these bytes, so `has_mask` is as declared, before boxes were matched."""
    declared = example.boxes._replace(has_mask=example.has_declared_mask)
    ignored = b"" if is_legacy else example.ignored_corners.tobytes()
    return (example.image_digest + example.mask_digest).encode() + declared.to_rows().tobytes() + ignored


def load_dataset(
    data_config: config.Data,
    seed: int,
    validation_only: bool = False,
    instances: bool = False,
    stored_split: StoredSplit | None = None,
    allow_absent_classes: bool = False,
    read_annotations: AnnotationReader = formats.read_annotations,
) -> Dataset:
    """Like `inspect_dataset`, but raises a `UserError` that lists the fatal problems, and logs the others."""
    dataset = inspect_dataset(
        data_config, seed, validation_only, instances, stored_split, allow_absent_classes, read_annotations
    )
    report_problems(dataset.problems)
    return dataset


def report_problems(problems: Sequence[Problem]) -> None:
    """Raises for the fatal problems, or logs the first few if none is fatal."""
    raise_for_problems([problem for problem in problems if problem.fatal])
    for line in _format_problems(problems, 5):
        log.warning("%s", line)


def raise_for_problems(problems: Sequence[Problem]) -> None:
    if problems:
        raise UserError("\n  ".join(["The data cannot be used as it is:", *_format_problems(problems, 50)]))


def _format_problems(problems: Sequence[Problem], max_count: int) -> list[str]:
    lines = [f"{problem.file}: {problem.message}" for problem in problems[:max_count]]
    if len(problems) > max_count:
        lines.append(f"... and {len(problems) - max_count} more. `jboxseg check` lists them all.")
    return lines


def inspect_dataset(
    data_config: config.Data,
    seed: int,
    validation_only: bool = False,
    instances: bool = False,
    stored_split: StoredSplit | None = None,
    allow_absent_classes: bool = False,
    read_annotations: AnnotationReader = formats.read_annotations,
) -> Dataset:
    """Reads a data set. Unusable files are omitted and listed in `problems`.

    Args:
        data_config: the section `data` of the config.
        seed: selects the masks of `data.num_masks`, and the noise of `data.box_jitter` and `data.box_dropout`.
        validation_only: skip the work that only training needs.
        instances: decode instance ids too.
        stored_split: the split of the existing run that the data is for.
        allow_absent_classes: `data.classes` are a trained model's, so the data need have only one of them.
        read_annotations: `label` replaces it to apply corrections.
    """
    annotations, classes = read_source(data_config, allow_absent_classes, read_annotations)
    records = annotations.records
    if validation_only and data_config.split == "given" and any(r.split == "val" and r.mask for r in records):
        records = [record for record in records if record.split == "val"]
    examples, problems = decode_records(records, classes, data_config, instances, stored_split)
    problems = annotations.problems + problems
    if validation_only:
        data_config = dataclasses.replace(data_config, num_masks=-1, box_jitter=0.0, box_dropout=0.0)
    return build_dataset(examples, classes, problems, data_config, seed, stored_split)


def read_source(
    data_config: config.Data,
    allow_absent_classes: bool = False,
    read_annotations: AnnotationReader = formats.read_annotations,
) -> tuple[AnnotationSet, Classes]:
    """Reads the annotations, and selects the classes. `data.format=scenes` generates the demo's data by default."""
    if data_config.format == "scenes":
        root = data_config.root or str(scenes.write_scenes(get_cache_directory() / "scenes-1"))
        data_config = dataclasses.replace(data_config, format="auto", root=root)
    annotations = read_annotations(data_config)
    unboxed = {*annotations.unboxed, *map(normalize_class_name, data_config.unboxed)}
    annotations.records = [prefer_corrections(record, unboxed) for record in annotations.records]
    return annotations, _select_classes(annotations, data_config, allow_absent_classes)


def _select_classes(annotations: AnnotationSet, data_config: config.Data, allow_absent: bool) -> Classes:
    selected = tuple(map(normalize_class_name, data_config.classes))
    unboxed = tuple(map(normalize_class_name, data_config.unboxed))
    fatal_problems = [problem for problem in annotations.problems if problem.fatal]
    absent = [name for name in (*selected, *unboxed) if name not in annotations.declared_classes]
    if absent and not (allow_absent and set(selected) - set(absent)):
        raise_for_problems(fatal_problems)
        raise make_unknown_name_error("class", absent[0], annotations.declared_classes)
    names = selected or tuple(annotations.classes)
    if not names:
        raise_for_problems(fatal_problems)
        raise UserError(f"{data_config.root} has no labelled objects.")
    if len(names) >= IGNORE:
        raise UserError(f"{len(names)} classes are over the limit of {IGNORE - 1}. Choose some with data.classes.")
    return Classes(names, tuple(name for name in names if name in (*annotations.unboxed, *unboxed)))


def decode_records(
    records: Sequence[ImageRecord],
    classes: Classes,
    data_config: config.Data,
    instances: bool = False,
    stored_split: StoredSplit | None = None,
) -> tuple[list[Example], list[Problem]]:
    """Returns the examples of the usable records, sorted by name, and the problems of all records."""
    max_side = DEFAULT_MAX_SIDE if data_config.max_side < 0 else data_config.max_side
    if stored_split:
        intensity_max = stored_split.intensity_max
    else:
        intensity_max = images.compute_intensity_max(map_with_prefetch(decoding.read_intensity_peak, records))

    def decode_record(record: ImageRecord) -> tuple[Example | None, list[Problem]]:
        try:
            return decoding.decode_example(record, classes, max_side, intensity_max, instances)
        except FileError as error:
            return None, [Problem(error.file, error.message)]

    records = sorted(records, key=lambda record: record.name)
    # Processes that share a cache start at different indices, so that each decodes a part of the records.
    start = random.SystemRandom().randrange(len(records) or 1)
    rotated = map_with_prefetch(decode_record, records[start:] + records[:start])
    results = list(tqdm(rotated, "Reading", len(records), unit="image", delay=2, disable=None))
    results = results[-start:] + results[:-start]
    examples = [example for example, _ in results if example]
    if stored_split and stored_split.is_legacy:
        # Formats 1 to 4 counted a mask that has no pixels in any box, which affected the split and the sample order.
        examples = [
            dataclasses.replace(e, has_mask=True) if e.missing_indices and e.has_declared_mask.all() else e
            for e in examples
        ]
    problems = [problem for _, record_problems in results for problem in record_problems]
    return examples, _find_misnamed_classes(examples, classes) + problems


def _find_misnamed_classes(examples: Sequence[Example], classes: Classes) -> list[Problem]:
    """Detects a class list that is shifted or permuted, from boxes that lie on another class's pixels throughout."""
    box_counts, conflict_counts = collections.Counter[int](), collections.Counter[int]()
    for example in examples:
        boxes = example.boxes
        if example.record.mask:
            is_declared = example.has_declared_mask
            box_counts.update(boxes.labels[is_declared].tolist())
            conflict_counts.update(
                boxes.labels[is_declared & np.isin(boxes.indices, example.conflicting_indices)].tolist()
            )
    return [
        Problem(
            "data.masks",
            f"the masks have another class in {count} of {box_counts[label]} boxes of {classes.names[label - 1]!r}. "
            "Check the masks' class list: line n of classes.txt names value n from 0, so background comes first.",
        )
        for label, count in sorted(conflict_counts.items())
        if count >= max(_MIN_CONFLICTS, _MIN_CONFLICT_FRACTION * box_counts[label])
    ]


def build_dataset(
    examples: Sequence[Example],
    classes: Classes,
    problems: Sequence[Problem],
    data_config: config.Data,
    seed: int,
    stored_split: StoredSplit | None = None,
) -> Dataset:
    """Splits `examples`, and applies `data.num_masks` and the simulated box noise to the training split."""
    train, val, test, split_problems = splits.split_examples(examples, data_config.split, stored_split)
    excluded = splits.subtract_examples(examples, train + val + test)
    if not any(problem.fatal for problem in problems):
        train = _perturb_boxes(_limit_masks(train, data_config.num_masks, seed), data_config, seed)
    with_coarse = [example if example.has_mask else example.coarse or example for example in train]
    without_coarse = [example for example in train if example.record.mask or example.record.objects]
    problems = [*problems, *split_problems]
    return Dataset(classes, with_coarse, val, test, excluded, problems, without_coarse, stored_split)


def _limit_masks(train: list[Example], count: int, seed: int) -> list[Example]:
    """Drops all masks but `count` and the corrections. For one `seed`, a larger selection contains a smaller one."""
    if count < 0:
        return train
    masked = splits.shuffle_examples((example for example in train if example.has_mask), seed)
    if count > len(masked):
        raise UserError(f"data.num_masks is {count}, but only {len(masked)} training images have masks. -1 keeps all.")
    kept_ids = set(map(id, masked[:count]))
    return [
        example if id(example) in kept_ids or example.record.has_corrections else example.drop_mask()
        for example in train
    ]


def _perturb_boxes(train: list[Example], data_config: config.Data, seed: int) -> list[Example]:
    """Applies `data.box_jitter` and `data.box_dropout` to the examples without masks."""
    jitter, dropout = data_config.box_jitter, data_config.box_dropout
    if not (jitter or dropout):
        return train
    rng = np.random.default_rng(seed)

    def perturb_example(example: Example) -> Example:
        corners = example.boxes.corners
        sides = np.tile(corners[:, 2:] - corners[:, :2], 2)
        moved = corners + sides * rng.uniform(-jitter, jitter, corners.shape)
        boxes = example.boxes._replace(corners=moved.clip(0, np.tile(example.size[::-1], 2)).astype(np.float32))
        return dataclasses.replace(example, boxes=boxes.take(rng.random(len(corners)) >= dropout))

    return [example if example.has_mask else perturb_example(example) for example in train]
