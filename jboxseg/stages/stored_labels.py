"""The labels that a run computes for its own training: by the labeller, or by active alignment.

Each label set is stored as `labels/<step>.zip` before any later step is saved. A checkpoint's step therefore
determines the labels that it was trained with, and a resumed run is exact.
"""

import io
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jboxseg.data import examples
from jboxseg.data.batches import Sampler
from jboxseg.data.examples import Example
from jboxseg.errors import UserError
from jboxseg.io import cache
from jboxseg.io.files import remove_file, write_bytes
from jboxseg.io.progress import track_progress
from jboxseg.io.threads import map_with_prefetch
from jboxseg.training import cluster

log = logging.getLogger(__name__)
_MAX_STORED_SETS = 3
"""One for each of the two retained checkpoints, and one for the next."""

LabelFunction = Callable[[Example], list[np.ndarray]]
"""Returns an image's new class mask at the training scale. Its instance ids may follow, and then uint8 `[1, n]`: the
score of each box's mask, from 0 to 255."""


def replace_sampler_labels(
    sampler: Sampler,
    selected: dict[int, Example],
    create_label_function: Callable[[], LabelFunction],
    directory: Path,
    label_step: int,
    step: int,
) -> Sampler:
    """Returns `sampler` with the label set of `label_step`, which is computed if that is the current `step`.

    `selected` holds the examples to label, by their index in `sampler.examples`.
    """
    if label_step == step:
        files = _compute_label_files(selected, create_label_function())
        cluster.run_on_leader(lambda: _write_archive(directory, label_step, files))
        log.info("Computed labels for %d images at step %d.", len(selected), step)
    else:
        files = cluster.run_on_leader(lambda: _read_archive(directory / f"{label_step}.zip"))
    return sampler.replace_examples(
        [
            examples.replace_labels(example, files[f"{index}.0.png"], *(files.get(f"{index}.{k}.png") for k in (1, 2)))
            if f"{index}.0.png" in files
            else example
            for index, example in enumerate(sampler.examples)
        ]
    )


def _compute_label_files(selected: dict[int, Example], label_example: LabelFunction) -> dict[str, bytes]:
    def encode_labels(index: int) -> dict[str, bytes]:
        planes = label_example(selected[index])
        return {f"{index}.{plane_index}.png": cache.encode_png(plane) for plane_index, plane in enumerate(planes)}

    shard = cluster.get_process_shard(list(selected))
    shard_results = cluster.gather_results(
        lambda: list(track_progress(map_with_prefetch(encode_labels, shard), "Labelling", "image", len(shard)))
    )
    return {name: content for results in shard_results for files in results for name, content in files.items()}


def _read_archive(path: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (FileNotFoundError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}, the labels of this checkpoint, is missing or damaged. Restore it.") from error


def _write_archive(directory: Path, label_step: int, files: dict[str, bytes]) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    write_bytes(directory / f"{label_step}.zip", buffer.getvalue())
    stored_steps = sorted(int(path.stem) for path in directory.glob("*.zip") if path.stem.isdecimal())
    for old_step in [step for step in stored_steps if step <= label_step][:-_MAX_STORED_SETS]:
        remove_file(directory / f"{old_step}.zip")
