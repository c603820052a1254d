"""Reads a directory of predictions, from this or any other program.

Masks are `<image's stem>.png`, with or without the images' subdirectories. Edge maps are grey PNG or BMP images with
the same names, in `class_001/`, `class_002/` and so on, as in the SBD benchmark.
"""

import collections
from collections.abc import Callable, Sequence, Set
from pathlib import Path

import numpy as np
from PIL import Image

from jboxseg.data import dataset
from jboxseg.data.examples import Example
from jboxseg.errors import UserError
from jboxseg.formats import mask_files
from jboxseg.io import images
from jboxseg.structures.annotations import Problem
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.masks import find_unique_values

PredictionReader = Callable[[Example], np.ndarray]


def get_class_directory_name(label: int) -> str:
    return f"class_{label:03}"


def _find_prediction_files(directory: Path, examples: Sequence[Example], suffixes: Set[str]) -> dict[str, Path]:
    """Maps the name of each example to its file."""
    by_stem, by_name = collections.defaultdict(list), collections.defaultdict(list)
    for path in images.find_files(directory, suffixes):
        by_stem[images.get_relative_name(path, path.parent)].append(path)
        by_name[images.get_relative_name(path, directory)].append(path)
    paths, problems = {}, []
    for example in examples:
        matches = by_stem[example.name.rpartition("/")[2]]
        if len(matches) > 1:
            matches = by_name[example.name] + by_name[f"{example.record.split}/{example.name}"]
        if len(matches) == 1:
            paths[example.name] = matches[0]
        else:
            message = "this prediction is there twice." if matches else "this prediction is missing."
            problems.append(Problem(str(directory / f"{example.name}.png"), message))
    dataset.raise_for_problems(problems)
    return paths


def _check_size(path: Path, shape: tuple[int, ...], example: Example, *other_shapes: tuple[int, ...]) -> None:
    if shape not in (example.size, *other_shapes):
        expected = f"{example.size[1]}x{example.size[0]}"
        raise UserError(f"{path} must have its image's size, {expected}, but is {shape[1]}x{shape[0]}.")


def make_mask_reader(directory: Path, examples: Sequence[Example], classes: Classes) -> PredictionReader:
    """The reader returns labels at the source image's size. Pixels of 255 count as background."""
    paths, class_count = _find_prediction_files(directory, examples, {".png"}), len(classes.names)

    def read_mask(example: Example) -> np.ndarray:
        path = paths[example.name]
        values = mask_files.read_mask_values(path)
        _check_size(path, values.shape, example)
        unique_values = set(find_unique_values(values).tolist())
        if class_count == 1 and unique_values <= {0, 255}:
            return (values > 0).astype(np.uint8)
        if invalid_values := unique_values - {*range(class_count + 1), IGNORE}:
            raise UserError(
                f"{path} holds the value {min(invalid_values)}. Labels are 0 for background, then data.classes from 1."
            )
        return np.where(values == IGNORE, 0, values).astype(np.uint8)

    return read_mask


def make_edge_reader(
    directory: Path, examples: Sequence[Example], classes: Classes
) -> tuple[PredictionReader, list[int]]:
    """Returns a reader of uint8 `[classes, h, w]` at the training scale, and the class indices with no directory."""
    class_count = len(classes.names)
    class_directories = [directory / get_class_directory_name(label) for label in range(1, class_count + 1)]
    unknown_names = {path.name for path in directory.glob("class_*")} - {path.name for path in class_directories}
    if class_count == 1 and not unknown_names and not class_directories[0].is_dir():
        class_directories = [directory]
    if unknown_names or not any(path.is_dir() for path in class_directories):
        raise UserError(
            f"{directory} must hold a directory of edge maps for each of data.classes, from class_001 to "
            f"{get_class_directory_name(class_count)}{f', and no {min(unknown_names)}' if unknown_names else ''}."
        )
    paths_by_index = {
        index: _find_prediction_files(path, examples, {".png", ".bmp"})
        for index, path in enumerate(class_directories)
        if path.is_dir()
    }

    def read_edges(example: Example) -> np.ndarray:
        height, width, _ = example.image.shape
        planes = np.zeros((class_count, height, width), np.uint8)
        for index, paths in paths_by_index.items():
            pixels, size = images.read_image(paths[example.name])
            _check_size(paths[example.name], size, example, (height, width))
            planes[index] = images.resize_image(Image.fromarray(pixels[..., 0]), (height, width))
        return planes

    return read_edges, [index for index in range(class_count) if index not in paths_by_index]
