"""Reads YOLO: one text file for each image, with boxes, polygons, oriented boxes or poses in fractions of its size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jboxseg.errors import FileError
from jboxseg.formats import paths
from jboxseg.formats.paths import ImageEntry
from jboxseg.formats.reading import AnnotationCollector, read_lines, read_text
from jboxseg.io import images
from jboxseg.structures.annotations import ImageSource, ObjectAnnotation, ObjectTable
from jboxseg.structures.shapes import Polygon

_YAML_SUFFIXES = (".yaml", ".yml")
SUFFIXES = {".txt", ".names", ".data", ".labels", *_YAML_SUFFIXES}
NAME_LISTS = ("classes.txt", "labels.txt", "class_names.txt")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_DOTA_HEADERS = ("imagesource:", "gsd:")


def find_label_files(files: Sequence[Path], image_index: paths.ImageIndex) -> dict[ImageEntry, Path]:
    """Returns the text files that are named after an image."""
    label_files: dict[ImageEntry, Path] = {}
    for file in files:
        if file.suffix.lower() == ".txt" and "ImageSets" not in file.parts:
            is_inside = file.is_relative_to(image_index.root)
            listed = file.relative_to(image_index.root) if is_inside else _get_outside_name(file)
            entry = image_index.find_image(listed.with_suffix("").as_posix(), file)
            if entry and label_files.setdefault(entry, file) != file:
                raise FileError(file, f"it and {label_files[entry]} both label {entry.path}. Set data.annotations.")
    return label_files


def _get_outside_name(file: Path) -> Path:
    """Returns the part of a path outside the root that names an image: from its split's directory, if it has one."""
    for start in range(len(file.parts) - 2, 0, -1):
        if file.parts[start - 1] == "labels" and paths.match_split_directory(file.parts[start]):
            return Path(*file.parts[start:])
    return Path(*file.parts[-3:] if paths.match_split_directory(file.parts[-3:][0]) else file.parts[-2:])


def read_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    name_lists: dict[Path, dict[int, str]] = {}
    splits: dict[Path, str] = {}
    exported: set[Path] = set()
    has_keypoints = False
    for file in sorted(files, key=lambda file: not _is_yaml(file)):
        with collector.catch_errors(file):
            description = _read_description(file)
            has_keypoints |= "kpt_shape" in description
            if isinstance(names := description.get("names"), list | dict) and not any(map(_is_yaml, name_lists)):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                name_lists[file] = {int(number): name.strip() for number, name in pairs}
            for key, split in _SPLIT_KEYS.items():
                members = _list_members(description.get(key) or [], split, file, collector)
                splits = {entry.path: split for entry in members} | splits
                # CVAT lists every frame in a text file, and writes no label file for a frame without objects.
                if _is_yaml(file) and description.get("path") == "." and str(description.get(key)).endswith(".txt"):
                    exported.update(entry.path for entry in members)
    root, name_lists = collector.image_index.root, {file: names for file, names in name_lists.items() if names}
    if not name_lists:
        if collector.annotations.problems:
            return
        raise FileError(root, "YOLO's class names are missing. Add data.yaml, obj.names or classes.txt.")
    collector.annotations.declared_classes += [name for names in name_lists.values() for name in names.values()]

    label_files = find_label_files(files, collector.image_index)
    entries = [entry for entry in collector.image_index.entries if not splits or entry.path in splits]
    tables: dict[ImageEntry, ObjectTable] = {}
    sources = {file: _create_source(names) for file, names in name_lists.items()}
    for entry in entries:
        if label_file := label_files.get(entry):
            with collector.catch_errors(label_file):
                list_file = _select_name_list(name_lists, label_file)
                table = _read_label_file(label_file, name_lists[list_file], has_keypoints)
                tables[entry] = table._replace(image_source=sources[list_file])
        elif entry.path in exported and label_files:
            tables[entry] = ObjectTable.from_objects([], root, fractions=True)
    # Oriented boxes have the syntax of polygons, but all of them have four corners.
    polygons = (part for table in tables.values() for parts in table.parts for part in parts)
    is_oriented = {len(part.points) for part in polygons if isinstance(part, Polygon)} == {4}
    for entry, table in tables.items():
        if is_oriented:
            table = table._replace(parts=((),) * len(table.parts), loose=tuple(map(bool, table.parts)))
        collector.add_record(entry, table, splits.get(entry.path, ""))

    _report_unmatched_files(files, set(label_files.values()), collector)
    missing = [entry for entry in entries if entry not in label_files and entry not in tables]
    if len(missing) > len(entries) / 2 and not collector.is_partial:
        summary = f"{len(missing)} of {len(entries)} images have no label file, such as {missing[0].path}"
        raise FileError(root, f"{summary}. Set data.annotations; an empty file means no objects.")


def _create_source(names: dict[int, str]) -> ImageSource:
    is_contiguous = sorted(names) == list(range(len(names)))
    return ImageSource("yolo", "", class_names=tuple(names[number] for number in sorted(names) if is_contiguous))


def _is_yaml(file: Path) -> bool:
    return file.suffix.lower() in _YAML_SUFFIXES


def _report_unmatched_files(files: Sequence[Path], label_files: set[Path], collector: AnnotationCollector) -> None:
    directories = {file.parent for file in label_files}
    for file in files:
        is_label = file.suffix.lower() == ".txt" and (file.parent in directories or "labels" in file.parts[-3:-1])
        is_other = (
            file.name in NAME_LISTS or file.stem.lower().startswith("readme") or paths.match_split_directory(file.stem)
        )
        if is_label and not is_other and file not in label_files:
            collector.add_warning(file, f"no image in {collector.image_index.root} has its name, so it is skipped.")


def _select_name_list(name_lists: dict[Path, dict[int, str]], label_file: Path) -> Path:
    """Returns the list that is nearest to `label_file` in the directory tree: labelImg writes one per directory."""
    ranks = {
        file: (paths.count_common_parts([file.parent.parts, label_file.parent.parts]), -len(file.parts))
        for file in name_lists
    }
    first, *others = (file for file, rank in ranks.items() if rank == max(ranks.values()))
    for other in others:
        if any(name_lists[other].get(number, name) != name for number, name in name_lists[first].items()):
            raise FileError(label_file, f"the class lists {first} and {other} disagree. Remove one.")
    return first


def _read_description(file: Path) -> dict[str, Any]:
    """Returns the keys of a data set's YAML file, of Darknet's `.data` file, or of a list of names."""
    if _is_yaml(file):
        # BaseLoader constructs only strings, so a class named `no` or `007` keeps its name.
        content = yaml.load(read_text(file), yaml.BaseLoader)
        return content if isinstance(content, dict) and "names" in content else {}
    if file.suffix == ".data":
        return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(file))}
    if file.suffix in (".names", ".labels") or file.name in NAME_LISTS:
        return {"names": list(filter(None, read_lines(file)))}
    return {}


def _list_members(values: str | list[str], split: str, file: Path, collector: AnnotationCollector) -> list[ImageEntry]:
    """Returns the images of one split. Each of `values` is a directory, an image, or a file that lists images."""
    image_index, members = collector.image_index, []
    for value in [values] if isinstance(values, str) else values:
        # Roboflow writes ../valid/images for valid/images, and exports get moved: use the longest suffix that exists.
        parts = [part for part in value.replace("\\", "/").split("/") if part.strip(".")]
        bases = file.parent, image_index.root
        candidates = (base.joinpath(*parts[start:]) for start in range(len(parts)) for base in bases)
        path = next((path for path in candidates if path.exists()), None)
        if path is None or (
            path.is_dir() and paths.parse_path(f"{value}/_")[0] and not collector.get_split(path / "_")
        ):
            members += [entry for entry in image_index.entries if entry.split == split]
        elif path.is_dir() and not (path.is_relative_to(image_index.root) or image_index.root.is_relative_to(path)):
            names = (image.relative_to(path.parent).as_posix() for image in images.find_files(path))
            members += filter(None, (image_index.find_image(name, file) for name in names))
        elif path.is_dir():
            members += [entry for entry in image_index.entries if entry.path.is_relative_to(path)]
        else:
            for line in filter(None, read_lines(path)) if path.suffix == ".txt" else [value]:
                with collector.catch_errors(path):
                    members.append(collector.find_image(path, line, split=paths.parse_path(line)[0] or split))
    return members


def _read_label_file(file: Path, names: dict[int, str], has_keypoints: bool) -> ObjectTable:
    lines = [(number, line.split()) for number, line in enumerate(read_lines(file), 1) if line]
    lines = [(number, fields) for number, fields in lines if not fields[0].startswith(_DOTA_HEADERS)]
    if lines and all(len(fields) in (9, 10) and fields[8] in names.values() for _, fields in lines):
        # DOTA's oriented boxes: four corners in pixels, the class name, and optionally a difficulty flag.
        polygons = [(fields[8], Polygon.from_coordinates(fields[:8])) for _, fields in lines]
        if max(polygon.points.max() for _, polygon in polygons) > len(names):
            boxes = [ObjectAnnotation(name, part.compute_box(), loose=not part.is_box()) for name, part in polygons]
            return ObjectTable.from_objects(boxes, file)
    objects = [_parse_object(fields[:5] if has_keypoints else fields, number, names) for number, fields in lines]
    return ObjectTable.from_objects(objects, file, fractions=True)


def _parse_object(fields: list[str], line_number: int, names: dict[int, str]) -> ObjectAnnotation:
    try:
        label, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"line {line_number} is not numbers separated by spaces") from None
    if label not in names:
        raise ValueError(f"line {line_number} has class {label:g}, but the names go from 0 to {max(names)}")
    name = names[int(label)]
    if len(values) == 4:
        x, y, width, height = values
        return ObjectAnnotation(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    if len(values) < 6 or len(values) % 2:
        raise ValueError(
            f"line {line_number} has {len(values)} coordinates, but a box has 4, a polygon has 3 or more pairs, "
            "and keypoints need kpt_shape in the YAML file"
        )
    polygon = Polygon.from_coordinates(values)
    return ObjectAnnotation(name, polygon.compute_box(), () if polygon.is_box() else (polygon,))
