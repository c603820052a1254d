"""Sidecar files that give a PNG mask the georeference of its image, which GDAL reads."""

import contextlib
import os
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jboxseg.errors import FileError
from jboxseg.io.image_files import get_orientation, open_image

_GEOTIFF_TAGS = ("ModelTransformationTag", "ModelTiepointTag", "GeoKeyDirectoryTag", "RPCCoefficientTag")
_DRIVERS = ["GTiff", "PNG", "JPEG", "BMP", "GIF", "WEBP", "PNM"]
_warnings_lock = threading.Lock()
"""`warnings.catch_warnings` is not thread-safe."""


def build_sidecars(image_path: Path, mask_names: Iterable[str]) -> dict[str, bytes]:
    """Returns the sidecar files of the PNG files `mask_names` by name, or none if the image has no georeference.

    `NAME.pgw` is an ESRI world file with the affine transform. `NAME.png.aux.xml` holds the transform, the coordinate
    system, and any ground control points or rational polynomial coefficients.
    """
    if (orientation := _read_orientation_if_georeferenced(image_path)) is None:
        return {}
    import rasterio

    with _warnings_lock, warnings.catch_warnings(), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        profile = _read_profile(image_path, orientation)
        contents = {".png.aux.xml": _encode_auxiliary_file(profile)} if profile else {}
    if transform := profile.get("transform"):
        values = transform.a, transform.d, transform.b, transform.e, *(transform @ (0.5, 0.5))
        contents[".pgw"] = "".join(f"{value!r}\n" for value in values).encode()
    return {name.removesuffix(".png") + suffix: content for name in mask_names for suffix, content in contents.items()}


def _find_sidecar_suffixes(path: Path) -> list[str]:
    suffix = path.suffix
    suffixes = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", f"{suffix}.aux.xml")
    spellings = {spelling for text in suffixes for spelling in (text, text.lower(), text.upper())}
    return [spelling for spelling in spellings if path.with_suffix(spelling).is_file()]


@contextlib.contextmanager
def _provide_utf8_path(path: Path) -> Iterator[Path]:
    """rasterio opens only UTF-8 paths, so any other image is opened through symbolic links."""
    if str(path).encode(errors="replace") == os.fsencode(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        for suffix in (path.suffix, *_find_sidecar_suffixes(path)):
            Path(directory, f"image{suffix}").symlink_to(path.with_suffix(suffix).absolute())
        yield Path(directory, f"image{path.suffix}")


def _read_orientation_if_georeferenced(path: Path) -> int | None:
    """Returns the orientation tag of an image with GeoTIFF tags or a sidecar, so that other images need no GDAL."""
    has_sidecar = bool(_find_sidecar_suffixes(path))
    try:
        if path.suffix.lower() in (".tif", ".tiff"):
            import tifffile

            with tifffile.TiffFile(path) as file:
                tags = file.pages.first.tags
                is_georeferenced = has_sidecar or any(name in tags for name in _GEOTIFF_TAGS)
                return int(tags.valueof("Orientation", 1)) if is_georeferenced else None
        if has_sidecar:
            with open_image(path) as image:
                return get_orientation(image)
    except (ValueError, IndexError, OSError, FileError):  # Decoding reports an unreadable image.
        pass
    return None


def _read_profile(path: Path, orientation: int) -> dict[str, Any]:
    """Returns the georeference of the upright image, as the keyword arguments of `rasterio.open` that have a value."""
    import rasterio

    try:
        with _provide_utf8_path(path) as name, rasterio.io.DatasetReader(name, driver=_DRIVERS) as source:
            to_stored = _compute_stored_coordinates(orientation, source.width, source.height)
            points, points_crs = source.gcps
            for point in points:
                point.col, point.row = ~to_stored @ (point.col, point.row)
            profile = {
                "crs": source.crs or points_crs,
                "transform": None if source.transform.is_identity else source.transform @ to_stored,
                "gcps": points,
                "rpcs": source.rpcs if to_stored.is_identity else None,
            }
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError) as error:
        raise FileError(path, f"its georeference cannot be read ({error}).") from error
    return {key: value for key, value in profile.items() if value}


def _compute_stored_coordinates(orientation: int, width: int, height: int) -> Any:
    """Returns the `Affine` from upright to stored pixel coordinates. GDAL ignores the orientation tag."""
    from rasterio import Affine

    transpose = Affine.permutation() if orientation in (5, 6, 7, 8) else Affine.identity()
    flip_x = Affine(-1, 0, width, 0, 1, 0) if orientation in (2, 3, 7, 8) else Affine.identity()
    flip_y = Affine(1, 0, 0, 0, -1, height) if orientation in (3, 4, 6, 7) else Affine.identity()
    return flip_x @ flip_y @ transpose


def _encode_auxiliary_file(profile: dict[str, Any]) -> bytes:
    """Returns the `.aux.xml` that GDAL writes beside a PNG file. Its content does not depend on the image size."""
    import rasterio

    with tempfile.TemporaryDirectory() as directory:
        with rasterio.open(Path(directory, "mask.png"), "w", "PNG", 1, 1, 1, dtype="uint8", **profile) as target:
            target.write(np.zeros((1, 1, 1), np.uint8))
        return Path(directory, "mask.png.aux.xml").read_bytes()
