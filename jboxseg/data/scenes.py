"""Generated scenes for the demo and the tests: stars and rings, which fill little of their boxes."""

from pathlib import Path

import numpy as np
from PIL import Image

from jboxseg.io import images
from jboxseg.io.files import write_text
from jboxseg.structures.image_size import Size

CLASSES = ("star", "ring")


def _generate_texture(rng: np.random.Generator, size: Size, color: np.ndarray, contrast: float) -> np.ndarray:
    knots = rng.normal(color, contrast, (size[0] // 12 + 2, size[1] // 12 + 2, 3)).clip(0, 255)
    return np.array(Image.fromarray(knots.astype(np.uint8)).resize(size[::-1], Image.Resampling.BICUBIC))


def generate_scene(rng: np.random.Generator, size: Size, has_objects: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Returns an image and its mask."""
    image = _generate_texture(rng, size, rng.uniform((50, 80, 50), (120, 150, 110)), 22)
    mask = np.zeros(size, np.uint8)
    y, x = np.indices(size) + 0.5
    for _ in range(rng.integers(3, 7) * has_objects):
        label, radius = rng.integers(1, 3), min(size) * rng.uniform(0.12, 0.26)
        dy, dx = y - rng.uniform(0.1, 0.9) * size[0], x - rng.uniform(0.05, 0.95) * size[1]
        distance, angle = np.hypot(dy, dx) / radius, np.arctan2(dy, dx) + rng.uniform(0, 7)
        if label == 1:
            shape = distance < 0.45 + 0.55 * np.abs(angle * 5 / np.pi % 2 - 1) ** 1.5
            color = rng.uniform((170, 90, 20), (250, 200, 100))
        else:
            shape = (distance > 0.5) & (distance < 0.9)
            color = rng.uniform((50, 70, 150), (170, 170, 250))
        image[shape], mask[shape] = _generate_texture(rng, size, color, 18)[shape], label
    return rng.normal(image, 5).clip(0, 255).astype(np.uint8), mask


def write_scenes(directory: Path, train: int = 200, val: int = 24, size: Size = (128, 192)) -> Path:
    """Writes `images/`, `masks/` and `classes.txt`, unless `directory` already has a complete set."""
    if not (directory / "classes.txt").exists():
        for index in range(train + val):
            image, mask = generate_scene(np.random.default_rng(index), size)
            name = f"{'train' if index < train else 'val'}/scene_{index:04}.png"
            images.write_image(directory / "images" / name, image)
            images.write_mask(directory / "masks" / name, mask, is_model_labelled=False)
        write_text(directory / "classes.txt", "\n".join(("background", *CLASSES)) + "\n")
    return directory
