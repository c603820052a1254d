"""Assigns each example to the training, validation or test split."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jboxseg.data import duplicates
from jboxseg.data.examples import Example
from jboxseg.data.stored_split import StoredSplit, get_image_key
from jboxseg.io import cache
from jboxseg.structures.annotations import Problem

_HELD_OUT_DIVISOR = 4
"""Without a validation split, one masked image in this many is held out on average."""
_MAX_HELD_OUT = 100


class Splits(NamedTuple):
    train: list[Example]
    val: list[Example]
    test: list[Example]
    problems: list[Problem]


def shuffle_examples(examples: Iterable[Example], seed: int) -> list[Example]:
    """Sorts by a hash of `seed` and the image's stem, so the order of two examples is independent of the others."""
    return sorted(examples, key=lambda example: _compute_rank(example.record.image.stem, seed))


def _compute_rank(stem: str, seed: int) -> float:
    """A pseudo-random number in [0, 1)."""
    digest = cache.compute_digest(f"{seed} {stem}".encode(errors="replace"))
    return int(digest, 16) / 16 ** len(digest)


def split_examples(examples: Sequence[Example], rule: str, stored_split: StoredSplit | None) -> Splits:
    """`rule` is `data.split`. An existing run's `stored_split` has priority over it."""
    if stored_split and stored_split.images:
        return _apply_stored_split(examples, stored_split)
    train, val, test = ([e for e in examples if e.record.split == name] for name in ("train", "val", "test"))
    if rule == "thesis":
        order = shuffle_examples(train + val, 0)
        train_end, val_end = len(order) * 8 // 10, len(order) * 9 // 10
        train, val, test = order[:train_end], order[train_end:val_end], order[val_end:] + test
    elif rule == "tuning":
        # The block is contiguous, because consecutive video frames are near duplicates.
        train, val = train[: len(train) * 4 // 5], train[len(train) * 4 // 5 :]
    elif not any(example.has_mask for example in val):
        masked = [example for example in train if example.has_mask]
        held_out = _hold_out_legacy(masked) if stored_split else _hold_out(masked)
        train, val = subtract_examples(train, held_out), val + held_out

    if stored_split:
        by_digest = {example.image_digest: example for example in val}
        copies = {index: by_digest[e.image_digest] for index, e in enumerate(train) if e.image_digest in by_digest}
    else:
        copies = duplicates.find_copies(train, test + val)
    test_ids = set(map(id, test))
    problems = [
        Problem(
            str(train[index].record.image),
            f"left out of training: it is a copy of the {'test' if id(original) in test_ids else 'validation'} "
            f"image {original.record.image.name}.",
            fatal=False,
        )
        for index, original in sorted(copies.items())
    ]
    return Splits([example for index, example in enumerate(train) if index not in copies], val, test, problems)


def subtract_examples(examples: Iterable[Example], removed: Iterable[Example]) -> list[Example]:
    removed_ids = set(map(id, removed))
    return [example for example in examples if id(example) not in removed_ids]


def _apply_stored_split(examples: Sequence[Example], stored_split: StoredSplit) -> Splits:
    """An image that was added to the training split joins `train`, and so changes the fingerprint."""
    by_key = {get_image_key(example.record): example for example in examples}
    members = {name: [by_key.pop(key) for key in keys if key in by_key] for name, keys in stored_split.images.items()}
    added = [example for example in by_key.values() if example.record.split == "train"]
    return Splits(members["train"] + added, members["val"], members["test"], [])


def _hold_out_legacy(masked: Sequence[Example]) -> list[Example]:
    """The rule of run formats 1 to 4."""
    return shuffle_examples(masked, 0)[: min(len(masked) // _HELD_OUT_DIVISOR, _MAX_HELD_OUT)]


def _hold_out(masked: Sequence[Example]) -> list[Example]:
    """Selects the images whose own hash is under a threshold, so that adding masks moves no image to validation.

    The other images matter only for the limits. Of fewer than four masks none is held out. Of four or more, at least
    one and at most half are, and never the last training mask of a class.
    """
    if len(masked) < _HELD_OUT_DIVISOR:
        return []
    ranks = [_compute_rank(duplicates.get_source_stem(example), 0) for example in masked]
    order = sorted(range(len(masked)), key=ranks.__getitem__)
    required: set[int] = set()  # The ids of the examples that must train.
    while True:
        indices = _select_held_out(masked, ranks, [index for index in order if id(masked[index]) not in required])
        held_out = [masked[index] for index in indices]
        train = subtract_examples(masked, held_out)
        copies = duplicates.find_copies(train, held_out)
        # A class's other masks may all be on copies of held-out images, which leave training too.
        kept = [example for index, example in enumerate(train) if index not in copies]
        kept_labels = {label for example in kept for label in example.mask_labels}
        lost = [(train[i], original) for i, original in copies.items() if set(train[i].mask_labels) - kept_labels]
        if not lost:
            return held_out
        required |= {id(example) for pair in lost for example in pair}


def _select_held_out(masked: Sequence[Example], ranks: Sequence[float], candidates: Sequence[int]) -> list[int]:
    mask_counts = collections.Counter(label for example in masked for label in example.mask_labels)
    selected: list[int] = []
    for index in candidates:
        if len(selected) == min(len(masked) // 2, _MAX_HELD_OUT) or (
            selected and ranks[index] >= 1 / _HELD_OUT_DIVISOR
        ):
            break
        if all(mask_counts[label] > 1 for label in masked[index].mask_labels):
            mask_counts.subtract(masked[index].mask_labels)
            selected.append(index)
    return selected
