"""Selects the examples that `eval` scores, so that a run is never scored on an image that it trained on."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jboxseg import config
from jboxseg.data import dataset, splits
from jboxseg.data.dataset import Dataset
from jboxseg.data.examples import Example
from jboxseg.data.stored_split import LEGACY_SPLIT, StoredSplit, get_image_key
from jboxseg.errors import UserError
from jboxseg.structures.annotations import ImageRecord

log = logging.getLogger(__name__)


class TrainedRun(NamedTuple):
    """What a run records about its training data."""

    data_config: config.Data
    seed: int
    split: StoredSplit
    fingerprint: str
    start_time: float
    """The modification time of `config.json`."""


def load_held_out(data_config: config.Data, split: str, instances: bool, run: TrainedRun | None = None) -> Dataset:
    """Returns a data set whose `val` holds the masked examples of `split`, which is `val` or `test`.

    If the data contains the images that `run` held out, they are the result. Otherwise it is the data's own split,
    without the images that `run` may have trained on.
    """
    annotations, classes = dataset.read_source(data_config, allow_absent_classes=run is not None)
    problems = list(annotations.problems)

    def decode_records(records: Sequence[ImageRecord]) -> list[Example]:
        examples, decoding_problems = dataset.decode_records(
            records, classes, data_config, instances, run and run.split
        )
        problems.extend(decoding_problems)
        return examples

    stored = (run.split.images or _recover_split(run, data_config)) if run else {}
    is_same_root = run is not None and _resolve_root(run.data_config) == _resolve_root(data_config)
    expected = stored.get(split, {}) if run and run.data_config.split == data_config.split else {}
    trained = stored.get("train", {})
    trained_digests = set(trained.values())

    def is_trained(example: Example) -> bool:
        return example.file_digest in trained_digests or (is_same_root and get_image_key(example.record) in trained)

    selected = decode_records([record for record in annotations.records if get_image_key(record) in expected])
    selected = [e for e in selected if is_same_root or e.file_digest == expected[get_image_key(e.record)]]
    if missing_keys := expected.keys() - {get_image_key(example.record) for example in selected}:
        by_digest = {example.file_digest: example for example in decode_records(annotations.records)}
        selected += [by_digest[expected[key]] for key in sorted(missing_keys) if expected[key] in by_digest]
    if len(selected) < len(expected) and not is_same_root:
        selected = []
    elif 0 < len(selected) < len(expected):
        log.warning("%d of the run's %d %s images are missing.", len(expected) - len(selected), len(expected), split)
    if not any(example.has_mask for example in selected):
        selected = _select_split(
            decode_records(_list_candidates(annotations.records, data_config, split)), data_config, split
        )

    dataset.report_problems(list(dict.fromkeys(problems)))
    masked = [example for example in selected if example.has_mask]
    if not masked:
        name = "validation" if split == "val" else split
        raise UserError(f"There is nothing to score: no {name} image has a mask. Set data.masks.")
    if not (untrained := [example for example in masked if not is_trained(example)]):
        raise UserError(
            f"There is nothing to score: the run may have trained on every masked {split} image in "
            f"data.root={data_config.root}. Restore the run's data, or add unseen images in a {split}/ directory."
        )
    if len(untrained) < len(masked):
        log.warning("%d images are not scored, since the run may have trained on them.", len(masked) - len(untrained))
    untrained.sort(key=lambda example: example.name)
    return Dataset(classes, [], untrained, [], [], problems, [])


def _resolve_root(data_config: config.Data) -> Path:
    return Path(data_config.root).expanduser().resolve()


def _list_candidates(records: Sequence[ImageRecord], data_config: config.Data, split: str) -> Sequence[ImageRecord]:
    """Omits the records that cannot affect `split`, so that they are not decoded."""
    members = [record for record in records if record.split == split]
    is_given = data_config.split == "given" and (split == "test" or any(record.mask for record in members))
    return members if is_given else records


def _select_split(examples: Sequence[Example], data_config: config.Data, split: str) -> list[Example]:
    result = splits.split_examples(examples, data_config.split, None)
    return result.val if split == "val" else result.test


def _recover_split(run: TrainedRun, data_config: config.Data) -> dict[str, dict[str, str]]:
    """Recomputes the split of a run of formats 1 to 4, and verifies it by the run's fingerprint.

    If no version of the data has that fingerprint, every image that could be a training image counts as one.
    """
    paths = {key: getattr(data_config, key) for key in config.DATA_PATHS}
    current_config = dataclasses.replace(run.data_config, **paths)
    suspects: dict[str, str] = {}
    for candidate_config in dict.fromkeys([current_config, run.data_config]):
        try:
            annotations, classes = dataset.read_source(candidate_config)
        except UserError:
            continue
        examples, _ = dataset.decode_records(annotations.records, classes, candidate_config, stored_split=LEGACY_SPLIT)
        for version in (examples, _remove_later_files(examples, run.start_time)):
            with contextlib.suppress(UserError):  # This version has fewer masks than `data.num_masks`.
                data = dataset.build_dataset(version, classes, [], candidate_config, run.seed, LEGACY_SPLIT)
                if data.compute_fingerprint() == run.fingerprint:
                    return data.describe_split().images
        # The run's own paths come last, and replace the suspects of a data set that may be unrelated.
        trainable_splits = ("train", "val") if candidate_config.split == "thesis" else ("train",)
        suspects = {get_image_key(e.record): e.file_digest for e in examples if e.record.split in trainable_splits}
    log.warning("The run stores no split and its data has changed, so no image of its training split is scored.")
    return {"train": suspects}


def _remove_later_files(examples: Sequence[Example], time: float) -> list[Example]:
    """The examples without the images and mask files that were modified after `time`."""
    remaining = []
    for example in examples:
        record = example.record
        has_later_mask = record.mask is not None and record.mask.path.stat().st_mtime > time
        if record.image.stat().st_mtime <= time and (record.objects or not has_later_mask):
            remaining.append(example.drop_mask() if has_later_mask else example)
    return remaining
