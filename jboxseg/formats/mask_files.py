"""Decodes the stored values of mask files: images, base64 PNGs, and SBD's MATLAB files."""

import base64
import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
from PIL import Image, ImageOps
from scipy import ndimage

from jboxseg.errors import FileError
from jboxseg.io import cache, image_files, images
from jboxseg.structures.masks import find_unique_values

INSTANCE_BASE = 1000
_MAX_UINT16 = 2**16 - 1
_MAX_SBD_BYTES = 2**20


class MaskSummary(NamedTuple):
    """The properties of a mask file that decide how the masks of a data set are interpreted."""

    values: list[int]
    """The sorted distinct values. Empty if the file cannot be decoded, which decoding reports later."""
    mode: str = ""
    """Pillow's mode, or its equivalent."""
    is_model_labelled: bool = False
    is_wide: bool = False
    """The values have more than 8 bits."""
    has_connected_values: bool = False
    """`is_wide`, and at least 80% of the nonzero values form one connected region each."""
    has_soft_edges: bool = False
    """Most pixels with values between 0 and 255 are within two pixels of a 0 or a 255."""


def summarize_mask(path: Path, colors: bool = False) -> MaskSummary:
    def compute_summary() -> tuple[None, cache.Metadata]:
        summary = MaskSummary([])
        try:
            stored, mode = _read_stored(path, colors)
            summary = summary._replace(mode=mode, is_model_labelled=images.is_model_labelled_mask(path))
            values = _reduce_bands(stored, colors, path)
        except FileError:
            return None, summary._asdict()
        unique_values = find_unique_values(values)[: _MAX_UINT16 + 1].tolist()
        is_wide = not colors and values.dtype.kind in "iu" and values.dtype.itemsize > 1
        return None, summary._replace(
            values=unique_values,
            is_wide=is_wide,
            has_connected_values=is_wide and 0 <= unique_values[-1] <= _MAX_UINT16 and _are_values_connected(values),
            has_soft_edges=not colors
            and len(unique_values) > 2
            and unique_values[-1] == 255
            and _has_soft_edges(values),
        )._asdict()

    key = "mask summary", MaskSummary._fields, cache.get_file_signature(path), colors
    return MaskSummary(**cache.load_or_decode(key, compute_summary)[1])


def _are_values_connected(values: np.ndarray) -> bool:
    windows = enumerate(ndimage.find_objects(values), 1)
    region_counts = [ndimage.label(values[window] == value, np.ones((3, 3)))[1] for value, window in windows if window]
    return region_counts.count(1) >= 0.8 * len(region_counts)


def _has_soft_edges(values: np.ndarray) -> bool:
    is_intermediate = (values > 0) & (values < 255)
    if values[is_intermediate].max() < 32:
        return False
    return bool(ndimage.minimum_filter(is_intermediate, 5).sum() < is_intermediate.sum() / 4)


def read_mask_values(path: Path, colors: bool = False) -> np.ndarray:
    """Returns the stored palette indices or grey values or, with `colors`, the colours as 0xRRGGBB."""
    return _read_sbd(path) if path.suffix == ".mat" else _reduce_bands(_read_stored(path, colors)[0], colors, path)


def _read_stored(path: Path, colors: bool) -> tuple[np.ndarray, str]:
    """Returns `[height, width, bands]` and the mode. With `colors`, a palette is applied."""
    if samples := image_files.read_samples(path):
        return samples.values, ("L", "LA", "RGB", "RGBA")[samples.values.shape[2] - 1]
    with image_files.open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        is_single_band = not colors and len(image.getbands()) == 1
        return np.atleast_3d(np.asarray(image if is_single_band else image.convert("RGBA"))), image.mode


def _reduce_bands(stored: np.ndarray, colors: bool, path: Path) -> np.ndarray:
    if stored.dtype.kind == "b":
        stored = (stored != 0).astype(np.uint8)
    elif stored.dtype.kind == "f" and np.isfinite(stored).all() and not (stored % 1).any():
        stored = stored.astype(np.int32)
    if stored.shape[2] in (2, 4):
        stored, alpha = stored[..., :-1] * (stored[..., -1:] > 0), stored[..., -1:]
        if not colors and not stored.any() and not alpha.all():  # Black on a transparent layer.
            stored = alpha
    if colors:
        red, green, blue = np.moveaxis(np.broadcast_to(stored, (*stored.shape[:2], 3)).astype(np.int32), -1, 0)
        return red << 16 | green << 8 | blue
    if stored.shape[2] > 1 and np.any(stored != stored[..., :1]):
        if path.suffix.lower() in images.JPEG_SUFFIXES:
            raise FileError(path, "JPEG compression has blurred its colours. Export the masks as PNG.")
        raise FileError(path, "a colour mask needs a labelmap.txt beside it, with lines such as car:0,0,142.")
    values = np.ascontiguousarray(stored[..., 0])
    is_binary = values.dtype == np.uint16 and values.max() == _MAX_UINT16 and not (values % _MAX_UINT16).any()
    return values.astype(np.uint8) if is_binary else values


def decode_embedded_mask(encoded: str) -> np.ndarray:
    """Returns the bool mask of a base64 PNG: its opaque pixels if some are transparent, or else the nonzero ones."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as image:
            grey, alpha = np.moveaxis(np.asarray(image.convert("LA")), -1, 0)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("a mask is not a valid PNG") from error
    return alpha > alpha.max() // 2 if not (alpha.all() and grey.any()) and image.has_transparency_data else grey > 0


def _read_sbd(path: Path) -> np.ndarray:
    """Returns SBD's class labels or, for an instance file, 1000 * class + instance."""
    if path.stat().st_size > _MAX_SBD_BYTES:
        raise FileError(path, "over the limit of 1 MiB for one of SBD's label files. Save the mask as a PNG.")
    try:
        content = scipy.io.loadmat(path, variable_names=["GTcls", "GTinst"], simplify_cells=True)
        values = np.atleast_2d((content.get("GTcls") or content["GTinst"])["Segmentation"]).astype(np.int32)
        if "GTcls" in content:
            return values
        return np.array([0, *np.ravel(content["GTinst"]["Categories"])], np.int32)[values] * INSTANCE_BASE + values
    except (
        scipy.io.matlab.MatReadError,
        zlib.error,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
    ) as error:
        raise FileError(path, f"not one of SBD's label files ({error}). Replace it.") from error


def get_class_value(value: int, legend: Mapping[int, str]) -> int:
    """Returns a stored value without its instance number."""
    return value // INSTANCE_BASE if value >= INSTANCE_BASE and value not in legend else value
