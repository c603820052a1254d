"""Opens image files: with Pillow, or as raw samples where Pillow would lose bands, bits or pages."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from jboxseg.errors import FileError
from jboxseg.structures.image_size import MAX_PIXELS

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "GIF", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MAX_BANDS = 4
_TOO_LARGE = f"exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles."


class Samples(NamedTuple):
    values: np.ndarray
    """`[height, width, bands]` as stored, with the orientation tag applied."""
    is_inverted: bool = False
    """A viewer shows 0 as white."""


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Opens an image with Pillow, and converts any decoding error within the block to a `FileError`."""
    with _convert_errors(path):
        formats: tuple[str, ...] = _FORMATS
        if (header := _read_header(path))[4:8] == b"ftyp" and not header.startswith(b"avi", 8):
            import pillow_heif

            pillow_heif.register_heif_opener()
            formats += ("HEIF",)
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise FileError(path, _TOO_LARGE)
            if image.format in ("GIF", "PNG", "WEBP"):
                _check_page_count(path, getattr(image, "n_frames", 1))
            yield image


def decode_pixels(image: Image.Image, path: Path, draft_size: tuple[int, int]) -> Image.Image:
    """Loads `image`, a JPEG at a reduced `draft_size`. Accepts a JPEG that lacks only its end marker."""
    image.draft(None, draft_size)
    try:
        image.load()
    except OSError:
        if not (content := path.read_bytes()).startswith(_JPEG_START):
            raise
        # If the scan data is complete, the decoded pixels do not depend on the bytes that follow it.
        first, second = (
            Image.open(io.BytesIO(content + padding * 256 + _JPEG_END), formats=["JPEG"])
            for padding in (b"\0", b"\xa5")
        )
        first.draft(None, draft_size)
        second.draft(None, draft_size)
        if first.tobytes() != second.tobytes():
            raise
        return first
    return image


def get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def read_samples(path: Path) -> Samples | None:
    """Returns the samples of a grey or RGB TIFF, or of a 16-bit colour PNG. Returns None for any other image."""
    with _convert_errors(path):
        header = _read_header(path)
        if header.startswith(_TIFF_SIGNATURES):
            return _read_tiff(path)
        if not (header.startswith(b"\x89PNG") and header[24:25] == b"\x10" and header[25:26] != b"\0"):
            return None
        import imagecodecs

        with open_image(path) as image:
            orientation = get_orientation(image)
        return Samples(_apply_orientation(imagecodecs.png_decode(path.read_bytes()), orientation))


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


@contextlib.contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise FileError(path, _TOO_LARGE) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error).strip()
        raise FileError(path, f"cannot be read ({reason}). Replace or remove it.") from error


def _check_page_count(path: Path, page_count: int) -> None:
    if page_count > 1:
        raise FileError(path, f"is a stack of {page_count} pages. Save each slice, or one RGB composite, as a file.")


def _read_tiff(path: Path) -> Samples | None:
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            page: Any = file.pages.first
            if page.imagewidth * page.imagelength > MAX_PIXELS:
                raise FileError(path, _TOO_LARGE)
            pages: Any = file.pages
            same_size_count = sum(other.shape == page.shape and not other.subfiletype & 5 for other in pages)
            _check_page_count(path, max(same_size_count, math.prod(file.series[0].shape) // page.size))
            if page.samplesperpixel > _MAX_BANDS:
                raise FileError(
                    path,
                    f"has {page.samplesperpixel} bands, and the model takes 1 or 3. "
                    "Save the bands to use, for example with `gdal_translate -b 1 -b 2 -b 3`.",
                )
            kinds = tifffile.PHOTOMETRIC
            if page.photometric not in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB):
                return None
            values = np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()
            values = values.reshape(page.imagelength, page.imagewidth, page.samplesperpixel)
            orientation = page.tags.valueof("Orientation", 1)
            return Samples(_apply_orientation(values, orientation), page.photometric == kinds.MINISWHITE)
    except (FileError, MemoryError):
        raise
    except Exception as error:  # On a corrupt file, tifffile and each of its codecs raise errors of many types.
        raise ValueError(error) from error


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
