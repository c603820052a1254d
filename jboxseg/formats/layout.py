"""Sorts the files under `data.root` into images, masks and annotation files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jboxseg.formats import exports, png_masks, recognize, yolo
from jboxseg.formats.png_masks import MaskSet
from jboxseg.io import images

_MASK_DIRECTORIES = ("masks", "SegmentationClass")
_LIKELY_MASK_DIRECTORY = re.compile(
    r"(^|[-_ ])(masks?|labels?|gt|ground[-_ ]?truth|annotations?)($|[-_ ])|annot$", re.I
)


class Layout(NamedTuple):
    image_files: list[Path]
    annotation_files: list[Path]
    masks: MaskSet | None
    """The masks within the root."""


def scan_root(root: Path, excluded_paths: Sequence[Path]) -> Layout:
    """`excluded_paths` are the values of `data.masks` and `data.rough`, which may lie within `root`."""
    image_files, annotation_files, mask_files = list[Path](), list[Path](), list[Path]()
    for file in images.find_files(root, images.SUFFIXES | exports.SUFFIXES):
        directories, is_image = file.parts[len(root.parts) : -1], file.suffix.lower() in images.SUFFIXES
        if "SegmentationObject" in directories or any(p != root and file.is_relative_to(p) for p in excluded_paths):
            continue
        if not any(name in directories for name in _MASK_DIRECTORIES):
            (image_files if is_image else annotation_files).append(file)
        elif is_image and "overlays" not in directories:
            mask_files.append(file)
    top_directory = next((root / name for name in _MASK_DIRECTORIES if (root / name).is_dir()), None)
    if top_directory:
        masks = None if top_directory in excluded_paths else png_masks.list_masks(top_directory)
    else:
        masks = _create_mask_set(root, mask_files, re.compile(f"^({'|'.join(_MASK_DIRECTORIES)})$"))
    return Layout(image_files, annotation_files, masks)


def separate_masks_by_name(root: Path, layout: Layout) -> Layout:
    """Moves the images that are named as masks, such as `label/a.png` or `a_mask.png`, to `masks`."""
    stems = {file.with_suffix("") for file in layout.image_files}

    def is_mask(file: Path) -> bool:
        image_stem = file.with_name(png_masks.MASK_SUFFIX.sub("", file.stem) or file.stem)
        is_sibling = image_stem.name != file.stem and image_stem in stems
        return is_sibling or any(map(_LIKELY_MASK_DIRECTORY.search, file.parts[len(root.parts) : -1]))

    mask_files = list(filter(is_mask, layout.image_files))
    image_files = [file for file in layout.image_files if not is_mask(file)]
    if not (mask_files and image_files):
        return layout
    return layout._replace(image_files=image_files, masks=_create_mask_set(root, mask_files, _LIKELY_MASK_DIRECTORY))


def _create_mask_set(root: Path, files: list[Path], directory_pattern: re.Pattern[str]) -> MaskSet | None:
    def find_mask_directory(parent: Path) -> Path:
        ancestors = (path for path in (parent, *parent.parents) if path != root and path.is_relative_to(root))
        return next((path for path in ancestors if directory_pattern.search(path.name)), parent)

    directories = sorted({find_mask_directory(parent) for parent in {file.parent for file in files}})
    if len(directories) == 1 and directories[0].name == "SegmentationClass":
        return MaskSet(directories[0], files, directories)
    return MaskSet(root, files, directories) if files else None


def list_export_files(path: Path, root_files: Sequence[Path] = ()) -> list[Path]:
    """Returns the annotation files of `path`. YOLO's labels, names and YAML file may also be among `root_files`."""
    files = images.find_files(path, exports.SUFFIXES) if path.is_dir() else [path]
    if not any(file.suffix.lower() in yolo.SUFFIXES for file in files) or recognize.group_by_format(files):
        return files
    if path.is_dir():
        others = [file for file in root_files if file.suffix != ".txt" or file.name in yolo.NAME_LISTS]
    else:
        others = [file for file in root_files if file.suffix == ".txt"]
    return list(dict.fromkeys(files + [file for file in others if file.suffix.lower() in yolo.SUFFIXES]))
