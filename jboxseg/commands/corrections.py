"""`label --corrections`: reads corrections, and keeps them in the output directory for every later call."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from jboxseg import config, formats
from jboxseg.data import dataset
from jboxseg.data.corrections import storage as correction_storage
from jboxseg.data.corrections.dataset_editor import DatasetEditor
from jboxseg.data.corrections.storage import Revision
from jboxseg.errors import UserError
from jboxseg.formats import class_names, exports, history
from jboxseg.formats.corrections import CorrectionReader, index_images
from jboxseg.formats.history import MaskHistory
from jboxseg.io import cache, images, storage
from jboxseg.io.files import copy_file
from jboxseg.io.guard import guard_outputs
from jboxseg.io.manifest import MANIFEST_NAME, Manifest, compute_file_digest
from jboxseg.structures.annotations import AnnotationSet, normalize_class_name

log = logging.getLogger(__name__)
_BACKUP_DIRECTORY = "corrections"
_MIN_SUSPECT_DELETIONS = 10
"""From this number, deleting most objects of the corrected images needs `--overwrite`."""


class Corrections:
    """The stored corrections of `output`, and the new ones in `paths`. Nothing is written before `save`."""

    def __init__(self, output: Path, paths: Sequence[Path], data_config: config.Data, overwrite: bool) -> None:
        for path in paths:
            if not path.exists():
                raise UserError(f"--corrections: there is no file or directory {path}.")
        self._output, self._overwrite = output.resolve(), overwrite
        self._paths = [path.resolve() for path in paths]
        data_paths = [Path(path).expanduser() for key in config.DATA_PATHS if (path := getattr(data_config, key))]
        self.history = MaskHistory([*data_paths, *self._paths, self._output])
        # A new output directory continues the one that the corrections were made in.
        directories = [self._output, *filter(None, map(history.find_output_directory, self._paths))]
        self.revisions = next(filter(None, map(correction_storage.read_revisions, directories)), [])
        self._edited_files: dict[Path, list[Path]] = collections.defaultdict(list)
        """The outputs that were edited in place, by the directory of their manifest."""

    def read_annotations(self, data_config: config.Data) -> AnnotationSet:
        """`formats.read_annotations`, with all corrections applied."""
        annotations = formats.read_annotations(data_config, self.history)
        if not (self.revisions or self._paths):
            return annotations
        dataset.raise_for_problems([problem for problem in annotations.problems if problem.fatal])
        image_index = index_images(annotations, storage.fetch_path(data_config.root).resolve())
        unboxed = {*annotations.unboxed, *map(normalize_class_name, data_config.unboxed)}
        editor = DatasetEditor(annotations, image_index, unboxed)
        editor.apply_revisions(self.revisions)
        if self._paths:
            if not any(map(self.history.list_versions, annotations.records)):
                raise UserError(
                    f"--corrections needs the {history.FILE_NAME} of the labels that were corrected, and "
                    f"{self._output} has none for these images. Set --output to the directory of those labels."
                )
            corrected_sets = self._read_paths(CorrectionReader(annotations, image_index, data_config, self.history))
            dataset.raise_for_problems([item for each in corrected_sets for item in each.problems if item.fatal])
            is_final = data_config.empty_images == "background"
            revisions, object_count = editor.find_revisions(corrected_sets, self.history, is_final)
            self._report_revisions(revisions, object_count)
            editor.apply_revisions(revisions)
            self.revisions = self.revisions + revisions
        annotations = editor.build_annotations()
        problems = class_names.check_spellings("--corrections", annotations.classes, data_config)
        return dataclasses.replace(annotations, problems=annotations.problems + problems)

    def save(self) -> None:
        """Stores the revisions. Outputs that were edited in place are then copied, and become replaceable."""
        if not self._paths:
            return
        edited_files = {key: files for key, files in self._edited_files.items() if key.is_relative_to(self._output)}
        digests = {file: compute_file_digest(file) for files in edited_files.values() for file in files}
        backup_directory = (
            self._output / _BACKUP_DIRECTORY / cache.compute_digest(*map(str.encode, digests.values()))[:8]
        )
        with guard_outputs(self._output, "label", [correction_storage.FILE_NAME], self._overwrite):
            if self.revisions:
                correction_storage.write_revisions(self._output, self.revisions)
            for file in digests:
                copy_file(file, backup_directory / file.relative_to(self._output))
        for directory, files in edited_files.items():
            manifest = Manifest(directory)
            names = {file: file.relative_to(directory).as_posix() for file in files}
            manifest.add_versions(
                [
                    (name, max(manifest.get_versions(name))._replace(digest=digests[file]))
                    for file, name in names.items()
                ]
            )
        if digests:
            log.info("Copied the %d files that you edited to %s.", len(digests), backup_directory)

    def _read_paths(self, reader: CorrectionReader) -> list[AnnotationSet]:
        corrected_sets = []
        for path in self._paths:
            if (edited_files := _find_edited_outputs(path)) is None:
                corrected_sets.append(reader.read_export(path))
            for directory, files in (edited_files or {}).items():
                corrected_sets += reader.read_edited_files(directory, files)
                self._edited_files[directory] += files
        return corrected_sets

    def _report_revisions(self, revisions: Sequence[Revision], object_count: int) -> None:
        counts = collections.Counter(
            "added" if not old else "deleted" if not new else "masks" if new.parts else "other"
            for revision in revisions
            for old, new in revision.edits
        )
        if counts["deleted"] >= max(_MIN_SUSPECT_DELETIONS, object_count / 2) and not self._overwrite:
            raise UserError(
                f"--corrections would delete {counts['deleted']} of the {object_count} objects of its images. If it "
                "holds only the corrected objects, pass it as data.masks. To delete the others, add --overwrite."
            )
        log.info(
            "Corrections in %d images: %d masks changed, %d objects added, %d deleted, %d with another class, box or "
            "attribute.",
            len(revisions),
            *(counts[kind] for kind in ("masks", "added", "deleted", "other")),
        )


def _find_edited_outputs(path: Path) -> dict[Path, list[Path]] | None:
    """Returns the changed outputs at or below `path` by their manifest's directory, or None if there is no output."""

    @functools.cache
    def find_manifest(directory: Path) -> tuple[Path, Manifest] | None:
        if (directory / MANIFEST_NAME).is_file():
            return directory, Manifest(directory)
        return None if directory == directory.parent else find_manifest(directory.parent)

    edited_files: dict[Path, list[Path]] = {}
    for file in images.find_files(path, exports.SUFFIXES | {".png"}) if path.is_dir() else [path]:
        if (found := find_manifest(file.parent)) and not file.is_symlink():
            directory, name = found[0], file.relative_to(found[0])
            if (versions := found[1].get_versions(name.as_posix())) and name.parts[0] != _BACKUP_DIRECTORY:
                is_edited = compute_file_digest(file) not in {version.digest for version in versions}
                edited_files.setdefault(directory, []).extend([file] * is_edited)
    return edited_files or None
