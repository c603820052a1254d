"""The review step of `label`: writes the review page, and turns its flagged list into a correction job."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jboxseg.data import examples
from jboxseg.data.examples import Example
from jboxseg.errors import FileError, UserError
from jboxseg.io.cache import compute_digest
from jboxseg.io.files import read_versioned_json, write_bytes
from jboxseg.reports.review import DIRECTORY_NAME, FLAGGED_LIST_FORMAT, PAGE_NAME, ReviewImage, write_review_page
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap

_MASKS_NAME = f"{DIRECTORY_NAME}/masks.json"
"""The model-labelled masks that the page shows, from which a correction job is built without labelling again."""
_MASKS_FORMAT = 1


class CorrectionJob(NamedTuple):
    directory: Path
    """Its name depends on the flagged objects, so a later job never replaces one that is being corrected."""
    instances: dict[str, list[Instance]]
    """All objects of each image that has a flagged one, by output name."""


def write_review(
    output: Path, listed: Mapping[str, Example], labelled: Mapping[str, Sequence[Instance]], classes: Classes
) -> None:
    """Writes `review.html` and `review/`. Both mappings are by output name."""
    stored_images = {
        name: {
            "inputs": _compute_input_digest(example, classes),
            "masks": [
                (index, instance.score, bitmap.left, bitmap.top, *bitmap.size, bitmap.counts.decode())
                for index, instance in enumerate(labelled[name])
                if instance.score is not None and (bitmap := instance.bitmap)
            ],
        }
        for name, example in listed.items()
    }
    digest = compute_digest(json.dumps(stored_images).encode())
    document = {"format": _MASKS_FORMAT, "digest": digest, "images": stored_images}
    write_bytes(output / _MASKS_NAME, json.dumps(document, separators=(",", ":")).encode())
    review_images = [
        ReviewImage(name, labelled[name], functools.partial(examples.load_source_image, example))
        for name, example in listed.items()
    ]
    write_review_page(output, review_images, classes, digest)


def load_correction_job(
    flagged_path: Path, output: Path, listed: Mapping[str, Example], classes: Classes
) -> CorrectionJob:
    """Returns the images of a list that the review page in `output` gave, with the masks that the page shows."""
    digest, flagged = _read_flagged_list(flagged_path)
    if not (output / _MASKS_NAME).is_file():
        raise UserError(
            f"--flagged needs the --output directory of an earlier `label`, but {output} has no {_MASKS_NAME}."
        )
    stored = read_versioned_json(output / _MASKS_NAME, _MASKS_FORMAT)
    if digest != stored["digest"]:
        raise FileError(
            flagged_path,
            f"this list is for other masks than those in {output}: it comes from another directory, or from before "
            f"the last `label`. Flag the objects in {output / PAGE_NAME}, and download the list again.",
        )
    job_instances = {}
    for name, indices in flagged.items():
        if name not in stored["images"]:
            raise FileError(flagged_path, f"the image {name!r} is not in {output / PAGE_NAME}.")
        if name not in listed or _compute_input_digest(listed[name], classes) != stored["images"][name]["inputs"]:
            raise UserError(
                f"The image {name!r} or its annotations are not those that were labelled in {output}. "
                "Pass the same --config values and --split as then, or run `label` without --flagged first."
            )
        instances = examples.load_instances(listed[name], classes)
        for index, score, left, top, height, width, counts in stored["images"][name]["masks"]:
            bitmap = Bitmap(left, top, (height, width), counts.encode())
            instances[index] = instances[index]._replace(bitmap=bitmap, score=score)
        if unknown := indices - set(range(len(instances))):
            raise FileError(flagged_path, f"the image {name!r} has no object with the index {unknown.pop()!r}.")
        job_instances[name] = [item._replace(is_flagged=index in indices) for index, item in enumerate(instances)]
    selection = json.dumps([digest, {name: sorted(indices) for name, indices in flagged.items()}], sort_keys=True)
    return CorrectionJob(output / f"job-{compute_digest(selection.encode())[:8]}", job_instances)


def _read_flagged_list(path: Path) -> tuple[str, dict[str, set[int]]]:
    """Returns the digest of the reviewed masks, and the indices of the flagged objects by image name."""
    if not path.is_file():
        raise UserError(f"--flagged: there is no file {path}.")
    flagged: dict[str, set[int]] = {}
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FLAGGED_LIST_FORMAT:
            raise FileError(path, "a later release wrote this list. Upgrade jboxseg.")
        digest = document["digest"]
        for entry in document["flagged"]:
            flagged.setdefault(entry["image"], set()).add(entry["index"])
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(path, f"is not a flagged list. Download one from {PAGE_NAME}.") from error
    if not flagged:
        raise FileError(path, f"lists no objects. Flag some in {PAGE_NAME}, and download the list again.")
    return digest, flagged


def _compute_input_digest(example: Example, classes: Classes) -> str:
    """Changes with the image file, its boxes, their classes, and the user's own masks."""
    names = [classes.names_with_background[label] for label in example.boxes.labels.tolist()]
    return compute_digest(
        json.dumps([example.file_digest, example.mask_digest, names]).encode(), example.boxes.corners.tobytes()
    )
