"""Converts and validates the images and boxes that a caller passes in Python."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from jboxseg.errors import UserError
from jboxseg.io import images
from jboxseg.io.image_files import Samples

type ImageArgument = np.ndarray | Image.Image | str | Path
_ARGUMENT_NAME = Path("image")


def load_pixels(image: ImageArgument, intensity_max: int | None = None) -> np.ndarray:
    """Returns upright uint8 RGB `[H, W, 3]`.

    Of 16-bit samples, `intensity_max` becomes 255. By default it is that of the bit depth that they use, such as 12.
    """
    if isinstance(image, str | Path):
        intensity_max = intensity_max or images.compute_intensity_max([images.read_intensity_peak(Path(image))])
        return images.read_image(Path(image), intensity_max=intensity_max)[0]
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if not image.mode.startswith(("I", "F")):
            return np.asarray(images.convert_image(image, _ARGUMENT_NAME))
        values = np.asarray(image)
    else:
        values = np.asarray(image)
        has_valid_shape = values.size and (values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4))
        if values.dtype.name not in ("uint8", "uint16") or not has_valid_shape:
            raise UserError(
                "image must be uint8 or uint16, of shape [H, W] or [H, W, C] with at most 4 channels, "
                f"got {values.dtype} {values.shape}."
            )
        if values.dtype == np.uint8 and values.shape[2:] == (3,):
            return values
    values = np.atleast_3d(values)
    intensity_max = intensity_max or images.compute_intensity_max([images.compute_intensity_peak(values)])
    converted = images.convert_samples(Samples(values), _ARGUMENT_NAME, intensity_max)
    return np.asarray(images.convert_image(converted, _ARGUMENT_NAME))


def validate_boxes(boxes: ArrayLike, image_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the corners `[n, 4]`, clipped to an image of shape `[H, W, 3]`."""
    corners = np.asarray(boxes, np.float64)
    if corners.size and (corners.ndim != 2 or corners.shape[1] != 4):
        raise UserError(f"boxes must have shape [n, 4], got {corners.shape}.")
    height, width, _ = image_shape
    clipped = corners.reshape(-1, 4).clip(0, (width, height) * 2)
    if len(invalid := np.flatnonzero(~(clipped[:, :2] < clipped[:, 2:]).all(1))):
        raise UserError(
            f"boxes[{invalid[0]}] = {corners[invalid[0]].tolist()} has no area inside the {width}x{height} image. "
            "Boxes are x0, y0, x1, y1 in pixels."
        )
    return clipped
