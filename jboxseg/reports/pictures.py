"""Draws labels over images. Every result is uint8 RGB, with sides of at most `_MAX_SIDE`."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from jboxseg.io.images import compute_working_size, get_palette, resize_image, resize_mask
from jboxseg.structures.classes import Classes
from jboxseg.structures.image_size import Size
from jboxseg.structures.instances import Instance

_MAX_SIDE = 1280


def compute_display_size(image: np.ndarray) -> Size:
    return compute_working_size((image.shape[0], image.shape[1]), _MAX_SIDE)


def _create_canvas(image: np.ndarray) -> Image.Image:
    return Image.fromarray(resize_image(image, compute_display_size(image)))


def overlay_mask(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the image tinted with each label's colour. `mask` can have another size."""
    return np.asarray(_tint_labels(_create_canvas(image), resize_mask(mask, compute_display_size(image)), 140))


def _tint_labels(canvas: Image.Image, mask: np.ndarray, opacity: int) -> Image.Image:
    labels = Image.fromarray(mask)
    alpha = labels.point([0] + [opacity] * 255)
    labels.putpalette(get_palette().tobytes())
    canvas.paste(labels.convert("RGB"), mask=alpha)
    return canvas


def draw_objects(image: np.ndarray, instances: Sequence[Instance], size: Size, max_side: int = _MAX_SIDE) -> np.ndarray:
    """Returns the image with each object tinted in its class's colour, and outlined.

    The masks are at `size`, which `image` need not have. A `max_side` of 0 keeps the size of `image`.
    """
    display_size = compute_working_size((image.shape[0], image.shape[1]), max_side)
    sampled = [(2 * np.arange(shown) + 1) * side // (2 * shown) for shown, side in zip(display_size, size, strict=True)]
    ids = np.zeros(display_size, np.int32)
    for index, instance in enumerate(instances, 1):
        assert instance.bitmap is not None
        patch = instance.bitmap.rasterize(size)
        rows, columns = (
            slice(*np.searchsorted(pixels, [span.start, span.stop]))
            for pixels, span in zip(sampled, patch.window, strict=True)
        )
        ids[rows, columns][patch.pixels[sampled[0][rows] - patch.top][:, sampled[1][columns] - patch.left]] = index
    labels = np.array([0, *(instance.label for instance in instances)], np.uint8)[ids]
    pixels = np.array(_tint_labels(Image.fromarray(resize_image(image, display_size)), labels, 110))
    for canvas, plane, plane_labels in ((pixels, ids, labels), (pixels.swapaxes(0, 1), ids.T, labels.T)):
        is_border = plane[1:] != plane[:-1]
        # One pixel wide, and inside an object.
        canvas[1:][is_border & (plane_labels[1:] > 0)] = 255
        canvas[:-1][is_border & (plane_labels[1:] == 0)] = 255
    return pixels


def draw_boxes(image: np.ndarray, corners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    canvas = _create_canvas(image)
    draw, colors = ImageDraw.Draw(canvas), get_palette()
    for (x0, y0, x1, y1), label in zip((corners * canvas.width / image.shape[1]).tolist(), labels, strict=True):
        box = x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)
        draw.rectangle(box, outline=tuple(colors[label].tolist()), width=1 + canvas.width // 600)
    return np.asarray(canvas)


def highlight_pixels(image: np.ndarray, selection: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Returns the image, darkened outside `region`, with the pixels of `selection` in yellow."""
    pixels = np.array(_create_canvas(image))
    pixels[resize_mask(region.astype(np.uint8), compute_display_size(image)) == 0] //= 3
    pixels[resize_mask(selection.astype(np.uint8), compute_display_size(image)) > 0] = 255, 214, 10
    return pixels


def draw_edges(image: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns the darkened image with each pixel's strongest class of `edges`, uint8 `[classes, H, W]`, in colour."""
    size, canvas = compute_display_size(image), _create_canvas(image).point(lambda value: value // 3)
    colors = get_palette()[resize_mask(edges.argmax(0).astype(np.uint8) + 1, size)]
    canvas.paste(Image.fromarray(colors), mask=Image.fromarray(resize_image(edges.max(0), size)))
    return np.asarray(canvas)


def build_legend(classes: Classes) -> dict[str, str]:
    """Returns the CSS colour of each class."""
    return {name: "#" + color.tobytes().hex() for name, color in zip(classes.names, get_palette()[1:], strict=False)}
