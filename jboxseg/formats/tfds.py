"""Prepared TensorFlow Datasets, read without TensorFlow.

A set is unpacked once into the cache, as the files of a layout that another reader supports. The encoded images are
copied as they are, so batches equal those of the directory that the set was built from.
"""

import contextlib
import io
import itertools
import json
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from PIL import Image

from jboxseg import config
from jboxseg.errors import FileError, UserError, make_unknown_name_error
from jboxseg.formats import paths
from jboxseg.io import cache
from jboxseg.io.files import get_cache_directory, write_bytes, write_json

_TFDS_FEATURE_CLASS = re.compile(r"tensorflow_datasets\.core\.features\.[\w.]+")
_DEFAULT_FEATURES = {
    "image": ("image", "image_left"),
    "name": ("image_id", "image/filename", "file_name"),
    "mask": ("mask", "segmentation_label", "segmentation_mask"),
    "instances": ("instance_ids",),
    "boxes": ("objects/bbox",),
    "labels": ("objects/label",),
    "crowd": ("objects/is_crowd",),
}
"""For each role of `data.features`, the features that are used unless another is set."""


def find_root(root: Path) -> Path | None:
    """Returns the directory of the only prepared set at or under `root`."""
    versions = (root.glob("*/" * depth + "[0-9]*.*.*[0-9]") for depth in range(3))
    candidates = [path for path in itertools.chain([root], *versions) if (path / "features.json").is_file()]
    if len(candidates) > 1:
        raise UserError(
            f"{root} holds several TFDS sets, such as {candidates[0]} and {candidates[1]}. Set data.root to one."
        )
    return candidates[0] if candidates else None


def unpack_dataset(root: Path, data_config: config.Data) -> Path:
    if (directory := find_root(root)) is None:
        raise UserError(f"{root} holds no prepared TFDS set: there is no features.json.")
    key = repr(([cache.get_file_signature(path) for path in sorted(directory.iterdir())], data_config.features))
    target = get_cache_directory() / "tfds" / cache.compute_digest(key.encode(errors="backslashreplace"))
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target.with_suffix(".lock")):
        if not target.is_dir():
            temporary = target.with_suffix(".partial")
            shutil.rmtree(temporary, ignore_errors=True)
            try:
                _unpack(directory, data_config.features, temporary)
            except (UserError, OSError):
                raise
            except Exception as error:  # TFDS, ArrayRecord and protobuf each have errors of their own.
                raise FileError(directory, f"cannot be read as a TFDS set ({error}). Prepare it again.") from error
            temporary.rename(target)
    return target


def _resolve_roles(features: Any, assignments: tuple[str, ...]) -> dict[str, str]:
    def iterate_leaves(info: Any, prefix: str) -> Iterator[str]:
        for name, inner in info.items():
            yield from iterate_leaves(inner, f"{prefix}{name}/") if isinstance(inner, dict) else [prefix + name]

    feature_names = list(iterate_leaves(features.get_serialized_info(), ""))
    roles = {
        role: name
        for role, defaults in _DEFAULT_FEATURES.items()
        for name in reversed(defaults)
        if name in feature_names
    }
    for pair in assignments:
        role, _, name = map(str.strip, pair.partition("="))
        if role not in _DEFAULT_FEATURES:
            raise make_unknown_name_error("role in data.features", role, _DEFAULT_FEATURES)
        if name and name not in feature_names:
            raise make_unknown_name_error("feature", name, feature_names)
        roles[role] = name
    roles = {role: name for role, name in roles.items() if name}
    if "image" not in roles or not roles.keys() & {"mask", "boxes"}:
        raise UserError(
            f"Set data.features, as in image=A,mask=B,boxes=C,labels=D. This set has: {', '.join(feature_names)}."
        )
    return roles


def _iterate_records(builder: Any, split: str) -> Iterator[bytes]:
    if builder.info.file_format.value != "tfrecord":
        from tensorflow_datasets.core.decode import DeserializeMethod

        yield from builder.as_data_source(split, deserialize_method=DeserializeMethod.RAW_BYTES)
        return
    count = 0
    for path in builder.info.splits[split].filepaths:  # TFDS would need TensorFlow for these.
        with Path(path).open("rb") as file:
            while header := file.read(12):
                yield file.read(struct.unpack("<Q4x", header)[0] + 4)[:-4]
                count += 1
    if count != builder.info.splits[split].num_examples:
        raise ValueError(f"its split {split} is truncated")


def _check_feature_classes(file: Path) -> None:
    """Raises unless every feature class is TFDS's own: TFDS imports the module of any class that `file` names."""
    pending = [json.loads(file.read_bytes())]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # Legacy features nest JSON as text.
            with contextlib.suppress(ValueError):
                pending.append(json.loads(value))
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            for name in (value.get(key) for key in ("pythonClassName", "python_class_name", "type")):
                if isinstance(name, str) and "." in name and not _TFDS_FEATURE_CLASS.fullmatch(name):
                    raise FileError(file, f"the feature class {name!r} is not part of TFDS, and is not imported.")


def _unpack(directory: Path, assignments: tuple[str, ...], output_directory: Path) -> None:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    _check_feature_classes(directory / "features.json")
    builder = tfds.builder_from_directory(directory)
    roles, names = _resolve_roles(builder.info.features, assignments), ["object"]
    if "labels" in roles:
        feature = builder.info.features
        for part in roles["labels"].split("/") if roles["labels"] not in feature else [roles["labels"]]:
            feature = feature[part]
        names = feature.names
    for split_name in builder.info.splits:
        # A test split has no labels, and the role of a split with any other name is unknown.
        if (split := paths.find_split_name(split_name)) not in ("train", "val"):
            continue
        coco: dict[str, list[Any]] = {"images": [], "annotations": []}
        for index, record in enumerate(_iterate_records(builder, split_name)):
            stored = tf_example_pb2.Example.FromString(record).features.feature
            row = {role: _get_values(stored[name]) for role, name in roles.items()}
            name = _sanitize_name(row["name"][0]) if "name" in row else f"{index:08}"
            if builder.name.endswith("cityscapes"):
                _write_cityscapes_example(output_directory, split, name, row)
            else:
                _write_example(output_directory, split, name, row, coco)
        if coco["images"]:
            categories = [{"id": i, "name": name} for i, name in enumerate(names)]
            write_json(
                output_directory / "annotations" / f"{split}_{split_name}.json", coco | {"categories": categories}
            )
    if not output_directory.is_dir():
        raise FileError(directory, f"has no split named train or validation, only: {', '.join(builder.info.splits)}.")


def _get_values(feature: Any) -> list[Any]:
    return list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []


def _sanitize_name(name: bytes | int) -> str:
    """Returns a relative path without `..` or hidden components."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    return "/".join(part.lstrip(".") or "_" for part in paths.parse_path(text)[1])


def _write_new_file(path: Path, content: bytes) -> None:
    if path.exists():
        raise UserError(f"Two examples are named {path.stem}. Number them instead, with data.features=name=.")
    write_bytes(path, content)


def _write_cityscapes_example(output_directory: Path, split: str, name: str, row: dict[str, list[Any]]) -> None:
    _write_new_file(output_directory / "leftImg8bit" / split / f"{name}_leftImg8bit.png", row["image"][0])
    for role, kind in (("mask", "label"), ("instances", "instance")):
        if role in row:
            write_bytes(output_directory / "gtFine" / split / f"{name}_gtFine_{kind}Ids.png", row[role][0])


def _write_example(
    output_directory: Path, split: str, name: str, row: dict[str, list[Any]], coco: dict[str, list[Any]]
) -> None:
    with Image.open(io.BytesIO(row["image"][0])) as image:
        (width, height), file = image.size, f"images/{split}/{name}.{str(image.format).lower()}"
    _write_new_file(output_directory / file, row["image"][0])
    if any(row.get("mask", ())):
        write_bytes(output_directory / "masks" / split / f"{name}.png", row["mask"][0])
    if "boxes" in row:
        index, corners = len(coco["images"]), zip(*[iter(row["boxes"])] * 4, strict=True)
        coco["images"].append({"id": index, "file_name": file, "width": width, "height": height})
        labels, crowds = (row.get(role, itertools.repeat(0)) for role in ("labels", "crowd"))
        for (y0, x0, y1, x1), label, crowd in zip(corners, labels, crowds, strict=False):
            box = [round(value, 3) for value in (x0 * width, y0 * height, (x1 - x0) * width, (y1 - y0) * height)]
            coco["annotations"].append({"image_id": index, "category_id": label, "bbox": box, "iscrowd": crowd})
