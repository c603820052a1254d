"""Reads mask images that are named after their images, and decides the meaning of their values over the whole set."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jboxseg import config
from jboxseg.errors import FileError
from jboxseg.formats import cityscapes, class_lists, class_names, history, mask_files, paths, voc
from jboxseg.formats.mask_files import INSTANCE_BASE, MaskSummary
from jboxseg.formats.paths import ImageEntry, ImageIndex
from jboxseg.formats.reading import AnnotationCollector
from jboxseg.io import images
from jboxseg.io.threads import map_with_prefetch
from jboxseg.structures.annotations import IGNORED, AnnotationSet, ImageRecord, MaskFile, normalize_class_name
from jboxseg.structures.classes import BACKGROUND, IGNORE

MASK_SUFFIX = re.compile(r"[_-](masks?|label|seg|gt)$")
_VOC_VOID_COLOR = 224 << 16 | 224 << 8 | 192
_STUDIO_BRUSH_NAME = re.compile(r"task-\d+-annotation-\d+-")
_DEFAULT_CLASS = "object"
_OUTPUT_DIRECTORY = re.compile("overlays|labeller")
"""`predict` and `label` write these beside their masks."""
_LABEL_DIRECTORY = re.compile(r"labeller|yolo|labelme|corrections|review|job-\w+")
"""Skipped only in an output directory of `label`, since the user's own directories may have these names."""


class MaskSet(NamedTuple):
    base: Path
    """The path of a mask relative to `base` names its image."""
    files: list[Path]
    directories: list[Path]
    """The directories in or beside which a class list is looked up."""


def list_masks(directory: Path) -> MaskSet:
    base = directory / "SegmentationClass" if (directory / "SegmentationClass").is_dir() else directory
    is_label_output = (base / history.FILE_NAME).is_file()
    skipped = _LABEL_DIRECTORY if is_label_output else _OUTPUT_DIRECTORY
    directories = {file: file.relative_to(base).parts[:-1] for file in images.find_files(base)}
    files = [file for file, names in directories.items() if not (names and skipped.fullmatch(names[0]))]
    return MaskSet(base, files, [base])


def read_annotations(
    masks: MaskSet, data_config: config.Data, boxes: AnnotationSet, collector: AnnotationCollector
) -> None:
    """Adds a record for each mask, with a model-labelled mask as its `coarse`. `boxes` may be empty."""
    if not masks.files:
        raise FileError(masks.base, "data.masks must contain PNG masks or an annotation export, but has neither.")
    if coarse_files := [file for file in masks.files if file.name.endswith(cityscapes.COARSE_SUFFIX)]:
        cityscapes.read_coarse_annotations(coarse_files, collector)
        return
    if any(_STUDIO_BRUSH_NAME.match(file.name) for file in masks.files):
        remedy = "Export the project as JSON, which has the same masks, and set data.masks to that file"
        raise FileError(masks.base, f"Label Studio names these masks by task, not by image. {remedy}.")
    summaries = dict(zip(masks.files, map_with_prefetch(mask_files.summarize_mask, masks.files), strict=True))
    class_list = class_lists.find_class_list(masks.directories, boxes.declared_classes, collector.image_index.root)
    names, colors = (class_list.names, class_list.colors) if class_list else ([], {})
    color_modes = ["P", "RGB", "RGBA"] if colors else []
    is_voc = masks.base.name == "SegmentationClass"
    if not class_list and is_voc and set(boxes.classes) <= set(voc.NAMES):
        names, colors, color_modes = list(voc.NAMES), voc.build_color_legend(), ["RGB", "RGBA"]
    is_numbered = not colors and _are_numbered(summaries, bool(class_list), data_config, boxes.classes)
    if not (colors or is_numbered):
        _check_hard_edges(summaries, len(names) or 1 + len(data_config.classes or boxes.classes or [_DEFAULT_CLASS]))
    value_sets = [] if colors or is_numbered else [set(summary.values) for summary in summaries.values()]
    names = names or _infer_names(masks.base, data_config, boxes.classes, value_sets)
    list_file = class_list.file if class_list else masks.base

    def resolve_void(name: str) -> str:
        return IGNORED if class_names.is_ignored_void(name, data_config) else name

    void_values = {value: name for value, name in enumerate(names) if resolve_void(name) != name and 0 < value < IGNORE}
    void_colors = {
        color: name for color, name in colors.items() if resolve_void(name) != name and color != _VOC_VOID_COLOR
    }
    names = _insert_background(list(map(resolve_void, names)))
    legend = _build_legend(names, value_sets, list_file, data_config.mask_255)
    colors = {_VOC_VOID_COLOR: IGNORED} | {color: resolve_void(name) for color, name in colors.items()}
    object_names = [name for name in names if name not in (BACKGROUND, IGNORED)]
    if is_numbered and len(object_names) != 1:
        raise FileError(list_file, "data.mask_values=instances needs masks of one class. Set data.classes to it.")

    splits = voc.read_splits(masks.base.parent) if is_voc else {}
    used_names: set[str | None] = set()
    void_names: set[str] = set()
    for file, summary in summaries.items():
        with collector.catch_errors(file):
            entry = _find_image(file, masks.base, collector.image_index)
            if summary.mode in color_modes:
                mask, values = MaskFile(file, colors, colors=True), mask_files.summarize_mask(file, colors=True).values
            elif is_numbered:
                values = summary.values
                mask = MaskFile(file, dict.fromkeys([1, *values], object_names[0]) | {0: BACKGROUND}, is_numbered=True)
            else:
                mask, values = MaskFile(file, legend), summary.values
            record = ImageRecord(entry.name, entry.path, entry.split or splits.get(file.stem, "train"))
            is_model_labelled = summary.is_model_labelled or _is_in_history(record, mask, summary, collector.history)
            key = "coarse" if is_model_labelled else "mask"
            collector.annotations.records.append(dataclasses.replace(record, **{key: mask}))  # type: ignore[arg-type]
            keys = {mask_files.get_class_value(value, mask.legend) for value in values}
            used_names.update(map(mask.legend.get, keys))
            void_names.update(
                name for key, name in (void_colors if mask.colors else void_values).items() if key in keys
            )
    collector.annotations.problems += class_names.check_void(list_file, void_names, data_config)
    collector.annotations.declared_classes += names
    # Beside boxes, a listed class that no mask contains gets no output channel.
    collector.annotations.classes += [name for name in names if name in used_names or not boxes.classes]


def _is_in_history(
    record: ImageRecord, mask: MaskFile, summary: MaskSummary, mask_history: history.MaskHistory
) -> bool:
    """Returns whether `label` wrote this class mask, which another program has saved since."""
    if not (summary.values and (versions := mask_history.list_versions(record))):
        return False
    digest = history.compute_class_mask_digest(mask_files.read_mask_values(mask.path, mask.colors), mask.legend)
    return any(version.class_mask_digest == digest for version in versions)


def _find_image(file: Path, base: Path, image_index: ImageIndex) -> ImageEntry:
    listed = file.relative_to(base).with_suffix("").as_posix()
    directories = paths.parse_path(listed)[1][:-1]
    for spelling in (listed, MASK_SUFFIX.sub("", listed)):
        entry = image_index.find_image(spelling, file)
        # If both masks and images are in subdirectories, the mask's must be named as one of the image's.
        if entry and (not directories or "/" not in entry.name or set(directories) & set(entry.parts[:-1])):
            return entry
    raise FileError(file, f"no image in {image_index.root} has this mask's path and name. Add it, or remove the mask.")


def _are_numbered(
    summaries: dict[Path, MaskSummary], has_class_list: bool, data_config: config.Data, box_classes: Sequence[str]
) -> bool:
    """Returns whether the values number the instances of one class, as Cellpose, StarDist and QuPath write them."""
    if data_config.mask_values != "auto":
        return data_config.mask_values == "instances"
    if has_class_list or len(data_config.classes or box_classes) != 1:
        return False
    nonzero = [values for summary in summaries.values() if (values := [value for value in summary.values if value])]
    return (
        all(summary.is_wide for summary in summaries.values())
        and any(len(set(values) - {IGNORE}) > 1 for values in nonzero)
        and all(values[0] < INSTANCE_BASE and values[-1] <= 2 * len(values) + 10 for values in nonzero)
        and all(summary.has_connected_values for summary in summaries.values())
    )


def _check_hard_edges(summaries: dict[Path, MaskSummary], name_count: int) -> None:
    """Raises if a mask has the intermediate values that JPEG, a soft brush or interpolation produce."""
    for file, summary in summaries.items():
        intermediate = [value for value in summary.values if name_count <= value < IGNORE]
        remedy = "Threshold the masks, for example at 128, and save them as PNG"
        if intermediate and file.suffix.lower() in images.JPEG_SUFFIXES:
            raise FileError(
                file, f"JPEG compression has blurred its values, to {intermediate[-1]} and others. {remedy}."
            )
        if intermediate and intermediate[-1] >= 32 and summary.values[-1] == IGNORE and summary.has_soft_edges:
            raise FileError(file, f"has soft edges, with in-between values such as {intermediate[-1]}. {remedy}.")


def _infer_names(
    directory: Path, data_config: config.Data, box_classes: Sequence[str], value_sets: list[set[int]]
) -> list[str]:
    if data_config.classes or len(box_classes) == 1:
        return [BACKGROUND, *map(normalize_class_name, data_config.classes or box_classes)]
    if not box_classes and set().union(*value_sets) <= {0, 1, IGNORE}:
        return [BACKGROUND, _DEFAULT_CLASS]
    raise FileError(
        directory,
        "nothing says which class each mask value is. Add classes.txt, where line n names value n from 0 "
        "(background first), or set data.classes to the names of values 1, 2, ... "
        "If the values number the objects of one class, set data.mask_values=instances.",
    )


def _insert_background(names: list[str]) -> list[str]:
    if len(names) == 1 and names != [BACKGROUND]:
        return [BACKGROUND, *names]
    if names[:1] == [IGNORED] and BACKGROUND not in names:  # Many tools name the background "unlabeled".
        return [BACKGROUND, *names[1:]]
    return names


def _build_legend(names: list[str], value_sets: list[set[int]], file: Path, mask_255: str) -> dict[int, str]:
    legend = {IGNORE: IGNORED} | dict(enumerate(names))
    object_names = [name for name in names if name not in (BACKGROUND, IGNORED)]
    values = set().union(*value_sets)
    if BACKGROUND not in names and len(names) in values and len(names) != IGNORE:
        raise FileError(
            file, f"the masks go up to {len(names)}, and line n names value n from 0. Put background first."
        )
    if len(names) == 2 and {1, 2} <= values:
        raise FileError(
            file,
            f"only the value 1 has a name, but the masks go up to {max(values - {IGNORE})}. Name all classes in "
            "classes.txt or data.classes. If the values number the objects, set data.mask_values=instances.",
        )
    if mask_255 == "auto" and IGNORE in values and len(names) <= IGNORE:
        is_binary = values <= {0, IGNORE}
        is_inconsistent = len(object_names) == 1 and 1 in values and not any({1, IGNORE} <= each for each in value_sets)
        if is_inconsistent or (is_binary and len(object_names) > 1):
            raise FileError(
                file, "255 in the masks could be an object or ignored. Set data.mask_255 to object or ignore."
            )
        mask_255 = "object" if is_binary else "ignore"
    if mask_255 == "object":
        if len(object_names) != 1:
            raise FileError(file, "data.mask_255=object needs masks of one class.")
        legend[IGNORE] = object_names[0]
    return legend
