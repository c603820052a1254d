"""Reads a data set in any supported format, and writes one in the formats of annotation tools."""

import dataclasses
from pathlib import Path

from jboxseg import config
from jboxseg.errors import UserError, make_unknown_name_error
from jboxseg.formats import (
    cityscapes,
    class_lists,
    class_names,
    exports,
    joining,
    layout,
    png_masks,
    sbd,
    tfds,
)
from jboxseg.formats.datasets import (
    ANNOTATION_FILE_NAMES,
    describe_masks,
    encode_annotations,
    list_dataset_files,
    write_annotations,
    write_dataset,
)
from jboxseg.formats.history import MaskHistory
from jboxseg.formats.paths import ImageIndex
from jboxseg.formats.png_masks import MaskSet
from jboxseg.formats.reading import AnnotationCollector
from jboxseg.io import images, storage
from jboxseg.structures.annotations import AnnotationSet, Problem

__all__ = [
    "ANNOTATION_FILE_NAMES",
    "describe_masks",
    "encode_annotations",
    "list_dataset_files",
    "read_annotations",
    "write_annotations",
    "write_dataset",
]
_FORMATS = ("auto", "cityscapes", "sbd", "tfds", "folder", *exports.READERS, "scenes")


def read_annotations(data_config: config.Data, history: MaskHistory | None = None) -> AnnotationSet:
    """`history` defaults to that of the output directories of `label` that contain a path of `data_config`."""
    if data_config.format not in _FORMATS:
        raise make_unknown_name_error("data.format", data_config.format, _FORMATS)
    if not data_config.root:
        raise UserError("data.root is not set. Pass --config.data.root=YOUR_DATA, or try --config demo.")
    root, annotation_path, mask_path, coarse_path = (_resolve_path(data_config, key) for key in config.DATA_PATHS)
    if root is None or not root.is_dir():
        raise UserError(f"data.root must be a directory, but {root} is a file. Unpack it, or set data.annotations.")
    history = history or MaskHistory(filter(None, (root, annotation_path, mask_path)))
    format_name = _detect_fixed_layout(root) if data_config.format == "auto" else data_config.format
    if format_name == "tfds":
        root = tfds.unpack_dataset(root, data_config)
        # Every example of a TFDS set is labelled, including those without objects.
        policy = "background" if data_config.empty_images == "auto" else data_config.empty_images
        data_config = dataclasses.replace(data_config, format="auto", empty_images=policy)
        format_name = _detect_fixed_layout(root)
    if format_name not in ("cityscapes", "sbd"):
        return _read_directory(root, annotation_path, mask_path, coarse_path, data_config, history)
    if mask_path:
        raise UserError(f"The {format_name} layout has its own masks. Unset data.masks.")
    if format_name == "cityscapes":
        annotations = cityscapes.read_annotations(root, annotation_path or root / "gtFine")
        image_directory = root / "leftImg8bit"
    else:
        annotations, image_directory = (
            sbd.read_annotations(root, annotation_path),
            (sbd.find_root(root) or root) / "img",
        )
    if coarse_path is None:
        return annotations
    image_index = ImageIndex(image_directory, images.find_files(image_directory))
    return _add_coarse_masks(annotations, coarse_path, image_index, data_config)


def _detect_fixed_layout(root: Path) -> str:
    """Returns `cityscapes`, `sbd` or `tfds` if `root` has that layout, or else an empty string."""
    if (root / "leftImg8bit").is_dir():
        return "cityscapes"
    return "sbd" if sbd.find_root(root) else "tfds" if tfds.find_root(root) else ""


def _resolve_path(data_config: config.Data, key: str) -> Path | None:
    if not (value := getattr(data_config, key)):
        return None
    if not (path := storage.fetch_path(value)).exists():
        raise UserError(f"data.{key}: there is no file or directory {value if storage.is_url(value) else path}.")
    return path.resolve()


def _read_directory(
    root: Path,
    annotation_path: Path | None,
    mask_path: Path | None,
    coarse_path: Path | None,
    data_config: config.Data,
    history: MaskHistory,
) -> AnnotationSet:
    contents = layout.scan_root(root, [path for path in (mask_path, coarse_path) if path])
    image_index = ImageIndex(root, contents.image_files)
    files = contents.annotation_files
    files = layout.list_export_files(annotation_path, files) if annotation_path else files
    format_name, export_files = "", list[Path]()
    if data_config.format != "folder":
        format_name, export_files = exports.select_files(files, image_index, data_config.format)
    if not (export_files or mask_path or contents.masks):
        contents = layout.separate_masks_by_name(root, contents)
        image_index = ImageIndex(root, contents.image_files)
    if not image_index.entries and format_name != "labelme":  # Its reader reports embedded images.
        raise UserError(
            f"{root} contains no images. Set data.root to their directory, and data.annotations to the export."
        )
    needs_export = data_config.format != "folder" and (annotation_path or data_config.format != "auto")
    if not export_files and (needs_export or not (mask_path or contents.masks)):
        expected = format_name or "COCO, YOLO, Pascal VOC, CVAT, Label Studio or LabelMe"
        raise UserError(
            f"{annotation_path or root} contains no {expected} files in UTF-8, nor a masks/ directory. "
            "Set data.annotations, data.masks or data.format."
        )

    annotations = AnnotationSet()
    if export_files:
        export = exports.read_export(format_name, export_files, AnnotationCollector(image_index, history), data_config)
        annotations = joining.remove_duplicates(export)
        # An empty file has no detectable format, and would otherwise be skipped with all its images.
        siblings = (file for file in files if file.suffix == export_files[0].suffix and format_name != "yolo")
        empty_files = [file for file in siblings if not file.stat().st_size]
        annotations.problems += [Problem(str(file), "is empty. Export it again, or remove it.") for file in empty_files]
    annotations = _add_masks(annotations, mask_path, contents.masks, image_index, data_config, history)
    annotations.problems += class_names.check_spellings(annotation_path or root, annotations.classes, data_config)
    if export_files:
        exports.handle_empty_images(annotations, format_name, export_files[0], data_config.empty_images)
    if coarse_path:
        annotations = _add_coarse_masks(annotations, coarse_path, image_index, data_config)
    if not any(problem.fatal for problem in annotations.problems):
        labelled = {record.image for record in annotations.records}
        unlabelled = [entry.path for entry in image_index.entries if entry.path not in labelled]
        annotations.unlabelled_images = unlabelled
        annotations.problems += [Problem(str(path), "has no labels, so it is left out.", False) for path in unlabelled]
    return annotations


def _add_masks(
    boxes: AnnotationSet,
    mask_path: Path | None,
    root_masks: MaskSet | None,
    image_index: ImageIndex,
    data_config: config.Data,
    history: MaskHistory,
) -> AnnotationSet:
    """Adds the masks of `data.masks`, or else those in the root. Model-labelled masks do not replace the latter."""
    if mask_path and (second_export := _read_second_export(mask_path, image_index, data_config, history)):
        annotations = joining.join_outlines(boxes, second_export)
        tables = [record.objects for record in second_export.records if record.objects]
        uses_root_masks = any(source.is_model_labelled for table in tables for source in table.sources)
    elif mask_path:
        masks = _read_masks(png_masks.list_masks(mask_path), image_index, data_config, boxes, history)
        annotations, uses_root_masks = joining.join_masks(boxes, masks), any(record.coarse for record in masks.records)
    else:
        annotations, uses_root_masks = boxes, True
    if root_masks and uses_root_masks:
        annotations = joining.join_masks(annotations, _read_masks(root_masks, image_index, data_config, boxes, history))
    if count := sum(record.coarse is not None for record in annotations.records):
        message = f"{count} model-labelled masks are not ground truth: they are coarse labels, and are never scored."
        annotations.problems.append(Problem(str(mask_path or image_index.root), message, fatal=False))
    return annotations


def _read_second_export(
    path: Path, image_index: ImageIndex, data_config: config.Data, history: MaskHistory
) -> AnnotationSet | None:
    """Returns the export in `data.masks`, or None if `path` is a directory of mask images."""
    if (path / "SegmentationClass").is_dir() or all((path / name).is_file() for name in ("coco.json", "cvat.xml")):
        return None
    remedy = "Set data.masks to one of them"
    format_name, files = exports.select_files(layout.list_export_files(path), image_index, "auto", remedy)
    if not files:
        return None
    export = exports.read_export(
        format_name, files, AnnotationCollector(image_index, history, is_partial=True), data_config
    )
    tables = [record.objects for record in export.records if record.objects]
    has_outlines = any(any(table.parts) or any(s.is_model_labelled for s in table.sources) for table in tables)
    has_class_list = format_name != "yolo" and any((path / name).is_file() for name in class_lists.FILE_NAMES)
    if path.is_dir() and (has_class_list or not has_outlines) and images.find_files(path):
        return None
    if not (has_outlines or export.problems):
        export.problems.append(Problem(str(path), "is data.masks, but has only boxes. Set data.annotations to it."))
    return joining.remove_duplicates(export)


def _read_masks(
    masks: MaskSet,
    image_index: ImageIndex,
    data_config: config.Data,
    boxes: AnnotationSet,
    history: MaskHistory | None = None,
) -> AnnotationSet:
    collector = AnnotationCollector(image_index, history)
    with collector.catch_errors(masks.base):
        png_masks.read_annotations(masks, data_config, boxes, collector)
    return joining.remove_duplicates(collector.annotations)


def _add_coarse_masks(
    annotations: AnnotationSet, directory: Path, image_index: ImageIndex, data_config: config.Data
) -> AnnotationSet:
    coarse = _read_masks(png_masks.list_masks(directory), image_index, data_config, annotations)
    return joining.join_coarse_masks(annotations, coarse, directory)
