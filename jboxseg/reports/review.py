"""The review page, which shows each object's outline on its crop, in ascending order of score.

A page that is opened from disk cannot fetch files, but it can load scripts. So `review.html` holds only an index of the
objects, and loads their crops and masks on demand from shards, `review/crops-N.js`.
"""

import base64
import io
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jboxseg.io import images
from jboxseg.io.files import remove_file, write_bytes
from jboxseg.io.threads import map_with_prefetch
from jboxseg.reports import pages, pictures
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance

PAGE_NAME = "review.html"
DIRECTORY_NAME = "review"
FLAGGED_LIST_FORMAT = 1
_SHARD_SIZE = 128
_MARGIN = 0.15
"""The context on each side of an object, as a fraction of its longer side."""
_MIN_VIEW_SIDE = 32
_CROP_SIDE = 192
_DETAILED_CROP_SIDE, _DETAILED_CROP_COUNT = 512, 1000
"""The objects with the lowest scores are inspected most closely, so their crops have a higher resolution limit."""


class ReviewImage(NamedTuple):
    name: str
    instances: Sequence[Instance]
    load_pixels: Callable[[], np.ndarray]
    """Returns uint8 `[h, w, 3]`, in the coordinates of `instances`."""


class _ObjectKey(NamedTuple):
    image_index: int
    instance_index: int


def write_review_page(directory: Path, review_images: Sequence[ReviewImage], classes: Classes, digest: str) -> None:
    """`digest` identifies the masks. The browser stores the flags under it, and the flagged list contains it."""
    instances = {
        _ObjectKey(image_index, instance_index): instance
        for image_index, image in enumerate(review_images)
        for instance_index, instance in enumerate(image.instances)
    }
    ranked = sorted(instances, key=lambda key: math.inf if (score := instances[key].score) is None else score)
    # In this order, a screenful of objects comes from few shards, with or without a class filter.
    stored = sorted(ranked, key=lambda key: instances[key].label)
    _write_shards(directory / DIRECTORY_NAME, review_images, stored, set(ranked[:_DETAILED_CROP_COUNT]), digest)
    crop_indices = {key: index for index, key in enumerate(stored)}
    index = {
        "format": FLAGGED_LIST_FORMAT,
        "digest": digest,
        "shardPrefix": f"{DIRECTORY_NAME}/crops-",
        "shardSize": _SHARD_SIZE,
        "classes": list(pictures.build_legend(classes).items()),
        "images": [image.name for image in review_images],
        "objects": [(*key, instances[key].label - 1, instances[key].score, crop_indices[key]) for key in ranked],
    }
    pages.write_page(directory / PAGE_NAME, "review", index=index)


def _write_shards(
    directory: Path,
    review_images: Sequence[ReviewImage],
    keys: Sequence[_ObjectKey],
    detailed_keys: set[_ObjectKey],
    digest: str,
) -> None:
    """Decodes each image once. The crops are reordered through a temporary file, which bounds the memory."""

    def encode_crops(image_index: int) -> dict[_ObjectKey, bytes]:
        image, crops = review_images[image_index], {}
        pixels = image.load_pixels()
        for instance_index, instance in enumerate(image.instances):
            key = _ObjectKey(image_index, instance_index)
            crops[key] = _encode_crop(pixels, instance, _DETAILED_CROP_SIDE if key in detailed_keys else _CROP_SIDE)
        return crops

    stale_paths = set(directory.glob("crops-*.js"))
    with tempfile.TemporaryFile() as spool:
        offsets = {}
        for crops in map_with_prefetch(encode_crops, sorted({key.image_index for key in keys})):
            for key, line in crops.items():
                offsets[key] = spool.tell()
                spool.write(line)

        def read_crop(key: _ObjectKey) -> bytes:
            spool.seek(offsets[key])
            return spool.readline()

        for shard_index, shard_keys in enumerate(itertools.batched(keys, _SHARD_SIZE)):
            path = directory / f"crops-{shard_index}.js"
            write_bytes(
                path, b'registerCrops("%s", [%s]);\n' % (digest.encode(), b",".join(map(read_crop, shard_keys)))
            )
            stale_paths.discard(path)
    for path in stale_paths:
        remove_file(path)


def _encode_crop(pixels: np.ndarray, instance: Instance, max_side: int) -> bytes:
    """Returns one line of JSON. `view` is a square around the object, and `region` is its part within the image."""
    bitmap = instance.bitmap if instance.bitmap and instance.bitmap.counts else None
    x0, y0, x1, y1 = zip(instance.box, bitmap.compute_box() if bitmap else instance.box, strict=True)
    extents = (min(x0), max(x1)), (min(y0), max(y1))
    side = max(_MIN_VIEW_SIDE, *(math.ceil((stop - start) * (1 + 2 * _MARGIN)) for start, stop in extents))
    side = min(side, max(pixels.shape[:2]))
    left, top = (
        _compute_view_start(*extent, side, length) for extent, length in zip(extents, pixels.shape[1::-1], strict=True)
    )
    crop = pixels[max(top, 0) : top + side, max(left, 0) : left + side]
    height, width, _ = crop.shape
    buffer = io.BytesIO()
    resized = images.resize_image(crop, images.compute_working_size((height, width), max_side))
    Image.fromarray(resized).save(buffer, "JPEG", quality=85 if side > max_side else 92)
    entry = {
        "view": (left, top, side),
        "region": (max(left, 0), max(top, 0), width, height),
        "box": [round(value, 1) for value in instance.box],
        "mask": bitmap and (bitmap.left, bitmap.top, bitmap.size[0], bitmap.counts.decode()),
        "jpeg": base64.b64encode(buffer.getvalue()).decode(),
    }
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def _compute_view_start(start: float, stop: float, side: int, length: int) -> int:
    """Centres `side` pixels on the object and shifts them into the image's `length`, or centres them on the image."""
    if side > length:
        return (length - side) // 2
    return min(max(round((start + stop - side) / 2), 0), length - side)
