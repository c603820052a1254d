"""Finds the training images that are copies of held-out images.

A copy has the same pixels, or comes from the same Roboflow source file, or is equal up to compression, size, flips,
quarter turns, brightness and contrast. A k-d tree of thumbnails gives a bounded number of candidates for each image.
A candidate counts only if it matches at every position, so frames that differ in one small object stay distinct.
"""

import collections
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage, spatial

from jboxseg.data.examples import Example
from jboxseg.io import cache
from jboxseg.io.threads import map_with_prefetch

_THUMBNAIL_SIDE = 16
_KEY_SIDE = 4
_ORIENTATION_COUNT = 8
_MAX_DISTANCE = 0.3
"""The upper limit on the distance between two copies' thumbnails, each with mean 0 and norm 1."""
_NEIGHBOUR_COUNT = 32
_VERIFIED_COUNT = 2
_MAX_COMPARED_SIDE = 512
_CLIPPED_VALUE = 245
_MAX_ROBOFLOW_VERSIONS = 50
"""Roboflow makes at most this many versions of an image, so a more frequent source name is a generic one."""
_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|tiff?|webp|heic))*\.rf\.\w+$", re.IGNORECASE)


def get_source_stem(example: Example) -> str:
    """The image's stem, without the suffix that Roboflow gives each version of it."""
    return _ROBOFLOW_SUFFIX.sub("", example.record.image.stem)


def compute_thumbnail(pixels: np.ndarray) -> bytes:
    """A square grey thumbnail, stretched to the uint8 range."""
    grey = _resize_grey(pixels, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return np.rint((grey - grey.min()) * (255 / max(np.ptp(grey), 1))).astype(np.uint8).tobytes()


def find_copies(train: Sequence[Example], held_out: Sequence[Example]) -> dict[int, Example]:
    """Maps the index in `train` of each copy to the example in `held_out` that it copies."""
    if not (train and held_out):
        return {}
    by_digest = {example.image_digest: example for example in held_out}
    copies = _find_roboflow_versions(train, held_out)
    copies |= {index: by_digest[e.image_digest] for index, e in enumerate(train) if e.image_digest in by_digest}

    held_out = list(by_digest.values())
    thumbnails = _normalize_thumbnails(held_out)
    oriented = np.stack([_orient(thumbnails, orientation) for orientation in range(_ORIENTATION_COUNT)], 1)
    oriented = oriented.reshape(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    queries = _normalize_thumbnails(train)
    tree = spatial.KDTree(_pool_thumbnails(oriented))
    _, neighbours = tree.query(_pool_thumbnails(queries), _NEIGHBOUR_COUNT, eps=1, distance_upper_bound=_MAX_DISTANCE)

    def find_original(index: int) -> Example | None:
        rows = neighbours[index][neighbours[index] < len(oriented)]
        distances = np.linalg.norm(oriented[rows] - queries[index][None], axis=(1, 2))
        for row in rows[np.argsort(distances)][: min(_VERIFIED_COUNT, (distances < _MAX_DISTANCE).sum())].tolist():
            original, orientation = held_out[row // _ORIENTATION_COUNT], row % _ORIENTATION_COUNT
            if _is_copy(train[index], original, orientation):
                return original
        return None

    has_candidates = (neighbours[:, 0] < len(oriented)) & queries.any((1, 2))
    indices = [index for index in np.flatnonzero(has_candidates).tolist() if index not in copies]
    originals = map_with_prefetch(find_original, indices)
    return copies | {index: original for index, original in zip(indices, originals, strict=True) if original}


def _find_roboflow_versions(train: Sequence[Example], held_out: Sequence[Example]) -> dict[int, Example]:
    """Crops, shears and mosaics cannot be matched by pixels, but their names keep the source file's stem."""
    by_stem = {get_source_stem(example): example for example in held_out}
    stems = [get_source_stem(example) for example in train]
    counts = collections.Counter(stems)
    return {
        index: by_stem[stem]
        for index, stem in enumerate(stems)
        if stem in by_stem
        and counts[stem] <= _MAX_ROBOFLOW_VERSIONS
        and {train[index].record.image.stem, by_stem[stem].record.image.stem} != {stem}
    }


def _normalize_thumbnails(examples: Sequence[Example]) -> np.ndarray:
    values = np.frombuffer(b"".join(example.thumbnail for example in examples), np.uint8).astype(np.float32)
    thumbnails = values.reshape(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    thumbnails -= thumbnails.mean((1, 2), keepdims=True)
    return thumbnails / np.maximum(np.linalg.norm(thumbnails, axis=(1, 2), keepdims=True), 1)


def _pool_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """An orthogonal projection to few dimensions, which never increases a distance."""
    factor = _THUMBNAIL_SIDE // _KEY_SIDE
    return thumbnails.reshape(-1, _KEY_SIDE, factor, _KEY_SIDE, factor).sum((2, 4)).reshape(-1, _KEY_SIDE**2) / factor


def _orient(planes: np.ndarray, orientation: int) -> np.ndarray:
    """Applies one of the eight flips and quarter turns to the last two axes."""
    return np.rot90(planes[..., ::-1] if orientation >= 4 else planes, orientation % 4, (-2, -1))


def _resize_grey(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).convert("F").resize((size[1], size[0]), Image.Resampling.BILINEAR))


def _is_copy(example: Example, original: Example, orientation: int) -> bool:
    def compare_pixels() -> tuple[None, cache.Metadata]:
        oriented = np.moveaxis(_orient(np.moveaxis(original.image.load(), 2, 0), orientation), 0, 2)
        return None, {"is_copy": _match_everywhere(example.image.load(), np.ascontiguousarray(oriented))}

    key = "comparison", example.image_digest, original.image_digest, orientation
    return cache.load_or_decode(key, compare_pixels)[1]["is_copy"]


def _match_everywhere(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two RGB images differ only by exposure, and by the errors of compression and resampling."""
    size = np.minimum(first.shape[:2], second.shape[:2])
    # Resampling can alias, so images of different sizes are compared at a lower resolution.
    reduction = max(2 if first.shape == second.shape else 4, size.max() / _MAX_COMPARED_SIDE)
    size = np.ceil(size / reduction).astype(int).tolist()
    actual, expected = _resize_grey(first, size), _resize_grey(second, size)
    is_compared = np.ones(size, bool)
    if abs(actual.mean() - expected.mean()) > 2 or abs(actual.std() - expected.std()) > 2:
        # A change of exposure clips bright pixels. Flat images that differ in exposure may be unrelated.
        for pixels in (first, second):
            is_compared &= _resize_grey((pixels.max(2) >= _CLIPPED_VALUE).astype(np.uint8), size) < 0.1
        if is_compared.mean() < 0.5 or np.median(ndimage.morphological_gradient(expected, 3)) <= 2:
            return False
        gain = expected[is_compared].std() / max(actual[is_compared].std(), 1e-3)
        actual = (actual - actual[is_compared].mean()) * gain + expected[is_compared].mean()
    edge_contrast = np.minimum(*(ndimage.morphological_gradient(plane, 3) for plane in (actual, expected)))
    tolerance = np.clip(0.3 * expected.std(), 8, 16) + 0.35 * edge_contrast
    return bool((np.abs(actual - expected) <= tolerance)[is_compared].all())
