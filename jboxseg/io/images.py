"""Finding, reading, resizing and writing images."""

import functools
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Set
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from jboxseg.errors import FileError
from jboxseg.io.cache import compute_digest
from jboxseg.io.files import replace_atomically, write_bytes
from jboxseg.io.image_files import Samples, decode_pixels, get_orientation, open_image, read_samples
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.classes import IGNORE
from jboxseg.structures.image_size import Size

JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".jpe"})
SUFFIXES = JPEG_SUFFIXES | {".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".gif", ".pgm", ".ppm"}
FULL_INTENSITY_MAX = 65535
_PEAK_QUANTILE = 0.999
"""Leaves out hot pixels."""
_MODEL_MARK = "jboxseg:model-labelled"
"""The key of the PNG text chunk that holds the digest of a model-labelled mask's pixels."""
_DEMO_MASK = re.compile(r"/masks/(train|val)/scene_\d{4}\.png$")


def find_files(directory: Path, suffixes: Set[str] = SUFFIXES) -> list[Path]:
    """Returns the files under `directory` with one of `suffixes`, sorted, except hidden files and `__MACOSX`."""
    files, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(parent))
        visible = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        subdirectories[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in visited]
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        files += [path for path in paths if path.suffix.lower() in suffixes]
    return files


def get_relative_name(path: Path, directory: Path) -> str:
    """Returns `path` relative to `directory`, without its suffix, in NFC and with forward slashes."""
    return unicodedata.normalize("NFC", path.relative_to(directory).with_suffix("").as_posix())


def get_upright_size(image: Image.Image) -> Size:
    return (image.width, image.height) if get_orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def read_size(path: Path) -> Size:
    """Returns the upright size of an image file."""
    if samples := read_samples(path):
        return samples.values.shape[0], samples.values.shape[1]
    with open_image(path) as image:
        return get_upright_size(image)


def compute_working_size(size: Size, max_side: int) -> Size:
    """Returns the network's input size: `size` reduced to `max_side`, and never enlarged. 0 means no limit."""
    scale = min(1.0, max_side / max(size)) if max_side else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def read_intensity_peak(path: Path) -> int | None:
    """`compute_intensity_peak` for an image file."""
    if samples := read_samples(path):
        return compute_intensity_peak(samples.values)
    with open_image(path) as image:
        return compute_intensity_peak(np.asarray(image)[..., None]) if image.mode.startswith("I") else None


def compute_intensity_peak(values: np.ndarray) -> int | None:
    """Returns the 99.9th percentile of the colour bands of `[h, w, bands]`, if a sample has more than 8 bits."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize == 1:
        return None
    return int(np.quantile(values[..., : 3 if values.shape[2] > 2 else 1], _PEAK_QUANTILE, method="higher"))


def compute_intensity_max(peaks: Iterable[int | None]) -> int:
    """Returns the smallest `2**bits - 1`, for 8 to 16 bits, that covers the `read_intensity_peak` of every image."""
    peak = max((peak for peak in peaks if peak is not None), default=FULL_INTENSITY_MAX)
    return 2 ** min(max(peak, 255), FULL_INTENSITY_MAX).bit_length() - 1


def read_image(path: Path, max_side: int = 0, intensity_max: int = FULL_INTENSITY_MAX) -> tuple[np.ndarray, Size]:
    """Returns the upright image as uint8 RGB at its working size, and its original size.

    In an image with more than 8 bits a sample, the value `intensity_max` becomes 255.
    """
    if samples := read_samples(path):
        image = convert_samples(samples, path, intensity_max)
        size = image.height, image.width
        return resize_image(_convert_to_rgb(image), compute_working_size(size, max_side)), size
    with open_image(path) as image:
        size = get_upright_size(image)
        working_size = compute_working_size(size, max_side)
        # A JPEG decodes directly at 1/2, 1/4 or 1/8 of its size, on the same pixel grid if that divides its sides.
        factors = [n for n in (2, 4, 8) if max(size) >= n * max(working_size) and not np.any(np.mod(size, n))]
        factor = max(factors, default=1)
        upright = decode_pixels(image, path, (image.width // factor, image.height // factor))
        ImageOps.exif_transpose(upright, in_place=True)
        return resize_image(convert_image(upright, path, intensity_max), working_size), size


def convert_image(image: Image.Image, path: Path, intensity_max: int = FULL_INTENSITY_MAX) -> Image.Image:
    """Converts any Pillow mode to 8-bit RGB, as `read_image` does. `path` names the image in errors."""
    if image.mode.startswith(("I", "F")):
        image = convert_samples(Samples(np.asarray(image)[..., None]), path, intensity_max)
    return _convert_to_rgb(image)


def convert_samples(samples: Samples, path: Path, intensity_max: int) -> Image.Image:
    """Converts integer samples to 8 bits, as a grey or RGB image with or without alpha."""
    values = samples.values
    if values.dtype.kind not in "biu":
        raise FileError(path, "floating-point pixels have no fixed range. Save it with 8 or 16 bits.")
    band_count = 3 if values.shape[2] > 2 else 1
    colors = values[..., :band_count]
    if values.dtype.kind == "b":
        colors = colors * np.uint8(255)
    elif values.dtype.itemsize > 1:
        colors = colors.clip(0, min(intensity_max, np.iinfo(values.dtype).max)).astype(np.uint32)
        # At `FULL_INTENSITY_MAX`, colour keeps the high byte as in Pillow, and grey is rounded.
        colors = (
            colors * 256 // (intensity_max + 1)
            if band_count > 1
            else (colors * 255 + intensity_max // 2) // intensity_max
        )
    colors = (255 - colors if samples.is_inverted else colors).astype(np.uint8)
    if values.shape[2] > band_count and values.dtype.kind == "u":
        # An alpha band is mostly opaque or transparent. Any other band, such as near infrared, is dropped.
        alpha = values[..., -1] >> 8 * (values.dtype.itemsize - 1)
        if np.mean(alpha == 255) > 0.01 and np.mean((alpha == 0) | (alpha == 255)) > 0.5:
            colors = np.dstack([colors, alpha.astype(np.uint8)])
    return Image.fromarray(colors[..., 0] if colors.shape[2] == 1 else colors)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(image: Image.Image | np.ndarray, size: Size) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image if image.shape[:2] == size else resize_image(Image.fromarray(image), size)
    return np.asarray(image if image.size == size[::-1] else image.resize(size[::-1], Image.Resampling.BILINEAR))


def fill_with_mean(pixels: np.ndarray) -> None:
    """Fills `[..., width, 3]` with the padding colour. Copying whole rows is much faster than broadcasting."""
    pixels[:] = np.tile(np.array(MEAN_COLOR, np.uint8), (pixels.shape[-2], 1))


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Resizes by nearest neighbour, with pixel centres at half-integers."""
    if mask.shape == size:
        return mask
    return np.asarray(Image.fromarray(mask).resize(size[::-1], Image.Resampling.NEAREST))


@functools.cache
def get_palette() -> np.ndarray:
    """Returns uint8 `[256, 3]`: black for background, white for `IGNORE`, and golden-angle hues for the classes."""
    hue = (0.58 + 0.381966 * np.arange(-1, 255)) % 1 * 255
    hsv = np.stack([hue, np.full(256, 215), 255 - 60 * (np.arange(256) // 9 % 3)], -1).astype(np.uint8)
    colors = np.array(Image.frombytes("HSV", (256, 1), hsv.tobytes()).convert("RGB"))[0]
    colors[0], colors[IGNORE] = 0, 255
    return colors


def quantize_to_uint8(values: np.ndarray) -> np.ndarray:
    """Converts values from 0 to 1 to 8-bit grey levels."""
    return np.rint(255 * values).astype(np.uint8)


def encode_mask(mask: np.ndarray, is_model_labelled: bool = True) -> bytes:
    """Returns a palette PNG. A model-labelled mask is marked, so that it is never read as ground truth."""
    image, text, buffer = Image.fromarray(mask), PngImagePlugin.PngInfo(), io.BytesIO()
    image.putpalette(get_palette().tobytes())
    text.add_text(_MODEL_MARK, _compute_mask_digest(image) if is_model_labelled else "no")
    image.save(buffer, "PNG", compress_level=1, pnginfo=text)
    return buffer.getvalue()


def is_model_labelled_mask(path: Path) -> bool:
    """Returns whether `path` is a model-labelled mask whose pixels have not been edited."""
    if path.suffix.lower() != ".png":
        return False
    with open_image(path) as image:
        if _MODEL_MARK in image.info:
            return image.info[_MODEL_MARK] == _compute_mask_digest(image)
        if image.mode != "P" or image.info or image.getpalette() != get_palette().ravel().tolist():
            return False
    # Releases up to 0.4.0 wrote no mark. Their masks have this palette, no other chunk, and the zlib header of
    # compression level 1, which an editor does not keep. They wrote the demo's ground truth the same way.
    return b"IDAT\x78\x01" in path.read_bytes()[:1024] and not _DEMO_MASK.search(path.absolute().as_posix())


def _compute_mask_digest(image: Image.Image) -> str:
    return compute_digest(repr(image.size).encode(), image.tobytes())


def write_mask(path: Path, mask: np.ndarray, is_model_labelled: bool = True) -> None:
    write_bytes(path, encode_mask(mask, is_model_labelled))


def write_image(path: Path, pixels: np.ndarray) -> None:
    with replace_atomically(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "PNG" if path.suffix == ".png" else "JPEG", quality=88)
