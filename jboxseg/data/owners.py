"""Owner maps, which link each pixel to its object's box: uint16 `[h, w]`, with 1 + a row of `Example.boxes`, or 0."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jboxseg.data import decoding, examples
from jboxseg.data.examples import Example
from jboxseg.data.objects import MAX_INSTANCE_ID
from jboxseg.io import cache, images
from jboxseg.structures.boxes import compute_box_windows
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance


def rasterize_owners(example: Example, instances: Sequence[Instance]) -> np.ndarray:
    """Returns the owner map at the training scale, given one instance for each row of `example.boxes`.

    A pixel belongs to the user's mask that covers it, else to a predicted mask, else to a box. Among several of one
    kind, the smallest is on top. So the background pixels in a box have an owner too, whose score applies to them.
    """
    owners, corners = np.zeros(example.size, np.uint16), example.boxes.corners[:MAX_INSTANCE_ID]
    windows = compute_box_windows(corners)
    for row in np.argsort(-np.prod(corners[:, 2:] - corners[:, :2], 1), kind="stable"):
        owners[windows[row]] = row + 1
    patches = {row: bitmap.rasterize(example.size) for row in range(len(corners)) if (bitmap := instances[row].bitmap)}
    for row in sorted(patches, key=lambda row: (instances[row].score is None, -np.count_nonzero(patches[row].pixels))):
        owners[patches[row].window][patches[row].pixels] = row + 1
    return images.resize_mask(owners, (example.image.shape[0], example.image.shape[1]))


def add_owners(example: Example, classes: Classes) -> Example:
    """Returns `example` with the owner map of its own masks as `instances`, from the cache if it is there."""
    if not example.boxes.has_mask.any():
        return example

    def decode_owners() -> tuple[np.ndarray, cache.Metadata]:
        return rasterize_owners(example, examples.load_instances(example, classes)), {}

    boxes_digest = cache.compute_digest(example.boxes.to_rows().tobytes(), example.boxes.indices.tobytes())
    key = "owners", decoding.get_label_signature(example.record), boxes_digest, example.size, example.image.shape
    return dataclasses.replace(example, instances=cache.load_or_decode((*key, classes), decode_owners)[0])
