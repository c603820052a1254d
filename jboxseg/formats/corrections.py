"""Reads the files that come back from an annotation tool."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from jboxseg import config
from jboxseg.errors import UserError
from jboxseg.formats import exports, layout, png_masks, recognize
from jboxseg.formats.history import MaskHistory
from jboxseg.formats.paths import ImageIndex
from jboxseg.formats.png_masks import MaskSet
from jboxseg.formats.reading import AnnotationCollector
from jboxseg.io import images
from jboxseg.structures.annotations import AnnotationSet


@dataclasses.dataclass(frozen=True)
class CorrectionReader:
    """Each result has records with `objects`, or with the `mask` of an edited class PNG."""

    annotations: AnnotationSet
    """The data set that was labelled."""
    image_index: ImageIndex
    data_config: config.Data
    history: MaskHistory

    def read_export(self, path: Path) -> AnnotationSet:
        """Reads a tool's export in any format, or a directory of class masks."""
        remedy = "Set --corrections to the one that was corrected"
        format_name, files = exports.select_files(layout.list_export_files(path), self.image_index, "auto", remedy)
        if files and not (path / "SegmentationClass").is_dir():
            return self._read_files(format_name, files)
        if path.is_dir() and images.find_files(path):
            return self._read_masks(png_masks.list_masks(path))
        raise UserError(f"--corrections {path} has neither annotations nor masks. If it is an archive, unpack it.")

    def read_edited_files(self, directory: Path, files: Sequence[Path]) -> list[AnnotationSet]:
        """Reads `files`, which `label` wrote into `directory` in several formats."""
        groups = recognize.group_by_format(files)
        if label_files := [file for file in files if file.is_relative_to(directory / "yolo/labels")]:
            groups["yolo"] = [directory / "yolo/data.yaml", *label_files]
        results = [self._read_files(format_name, members) for format_name, members in groups.items()]
        if mask_files := sorted(set(files) & set(png_masks.list_masks(directory).files)):
            results.append(self._read_masks(MaskSet(directory, mask_files, [directory])))
        known_files = {*mask_files, *(file for members in groups.values() for file in members)}
        for file in set(files) - known_files:
            if file.name in ("coco.json", "coco-polygons.json", "cvat.xml", "label-studio.json"):
                raise UserError(f"{file} has changed, and is no longer an annotation file. Restore or remove it.")
        return results

    def _read_files(self, format_name: str, files: Sequence[Path]) -> AnnotationSet:
        collector = AnnotationCollector(self.image_index, self.history, is_partial=True)
        return exports.read_export(format_name, files, collector, self.data_config, is_corrections=True)

    def _read_masks(self, masks: MaskSet) -> AnnotationSet:
        collector = AnnotationCollector(self.image_index, self.history)
        with collector.catch_errors(masks.base):
            png_masks.read_annotations(masks, self.data_config, self.annotations, collector)
        return collector.annotations


def index_images(annotations: AnnotationSet, root: Path) -> ImageIndex:
    """Returns the index of all images of `annotations`. Those of a TFDS set are outside `root`."""
    paths = list(dict.fromkeys([*(record.image for record in annotations.records), *annotations.unlabelled_images]))
    if not all(path.is_relative_to(root) for path in paths):
        root = Path(os.path.commonpath([path.parent for path in paths]))
    return ImageIndex(root, paths)
