"""Applies stored corrections to a data set, and finds new ones."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Sequence

from jboxseg.data import objects
from jboxseg.data.corrections import class_masks, edits
from jboxseg.data.corrections.edits import Edit
from jboxseg.data.corrections.storage import Revision
from jboxseg.data.examples import check_label_size
from jboxseg.errors import FileError
from jboxseg.formats import exports
from jboxseg.formats.history import MaskHistory
from jboxseg.formats.paths import ImageEntry, ImageIndex
from jboxseg.io import images
from jboxseg.structures.annotations import IGNORED, AnnotationSet, ImageRecord, ObjectTable
from jboxseg.structures.classes import BACKGROUND, Classes
from jboxseg.structures.image_size import Size

log = logging.getLogger(__name__)
_MIN_EMPTIED_IMAGES = 3


class DatasetEditor:
    """`unboxed` are the names of the classes without boxes."""

    def __init__(self, annotations: AnnotationSet, image_index: ImageIndex, unboxed: Collection[str]) -> None:
        self._annotations, self._image_index, self._unboxed = annotations, image_index, unboxed
        self._records = {record.image: record for record in annotations.records}
        self._entries = {entry.path: entry for entry in image_index.entries}
        self._edited_paths: set[object] = set()

    def apply_revisions(self, revisions: Sequence[Revision]) -> None:
        for file_name, size, image_edits in revisions:
            root = self._image_index.root
            entry = self._entries.get(root / file_name) or self._image_index.find_image(file_name, root)
            if entry is None:
                log.warning("%s is not in %s. Its corrections stay stored, and are not applied.", file_name, root)
                continue
            check_label_size("corrections.json", size, entry.path, images.read_size(entry.path))
            table = edits.apply_edits(self._load_table(entry, size), image_edits)
            record = dataclasses.replace(self._get_record(entry), objects=table, mask=None)
            self._records[entry.path] = record
            self._edited_paths.add(entry.path)

    def find_revisions(
        self, corrected_sets: Sequence[AnnotationSet], history: MaskHistory, are_empty_images_final: bool
    ) -> tuple[list[Revision], int]:
        """Returns the edits in `corrected_sets`, and the number of objects that their images have now.

        Of several edits of one object, the last counts.
        """
        sizes: dict[ImageEntry, Size] = {}
        found: dict[ImageEntry, dict[object, Edit]] = collections.defaultdict(dict)
        object_count = 0
        for corrected_set in corrected_sets:
            records = [record for record in corrected_set.records if record.objects or record.mask]
            for record in records if are_empty_images_final else self._omit_unfinished(records):
                entry = self._entries[record.image]
                size = sizes[entry] = images.read_size(entry.path)
                current = [item for item in self._load_table(entry, size).to_objects() if not item.source.is_remainder]
                versions = [v for v in history.list_versions(self._get_record(entry)) if v.size == size]
                if record.objects:
                    corrected = _convert_to_pixels(record.objects, record, size).to_objects()
                elif versions:
                    corrected = class_masks.apply_class_mask(current, record, versions[-1], self._unboxed)
                else:
                    raise FileError(record.image, "was not labelled, so its mask is no correction. Use data.masks.")
                object_count += len(current)
                occurrences = collections.Counter[object]()
                for edit in edits.find_edits(current, corrected, size, versions[-1] if versions else None):
                    key = edit.original or (edit.replacement and edit.replacement[:2])
                    occurrences[key] += 1
                    found[entry][key, occurrences[key]] = edit
        root = self._image_index.root
        revisions = [
            Revision(entry.path.relative_to(root).as_posix(), sizes[entry], list(image_edits.values()))
            for entry, image_edits in found.items()
        ]
        return revisions, object_count

    def build_annotations(self) -> AnnotationSet:
        """Returns the data set with all revisions that have been applied."""
        annotations = self._annotations
        known_paths = {record.image for record in annotations.records}
        records = [
            dataclasses.replace(self._records[r.image], split=r.split) if r.image in self._edited_paths else r
            for r in annotations.records
        ]
        added = [record for path, record in self._records.items() if path not in known_paths]
        records = [
            exports.mark_outlined_records([record])[0] if record.image in self._edited_paths else record
            for record in records + added
        ]
        tables = [record.objects for record in records if record.objects and record.image in self._edited_paths]
        names = sorted({name for table in tables for name in table.names} - {BACKGROUND, IGNORED})
        added_files = {str(record.image) for record in added}
        return dataclasses.replace(
            annotations,
            records=records,
            classes=list(dict.fromkeys(annotations.classes + names)),
            declared_classes=list(dict.fromkeys(annotations.declared_classes + names)),
            problems=[problem for problem in annotations.problems if problem.file not in added_files],
        )

    def _get_record(self, entry: ImageEntry) -> ImageRecord:
        return self._records.get(entry.path) or ImageRecord(entry.name, entry.path, entry.split or "train")

    def _load_table(self, entry: ImageEntry, size: Size) -> ObjectTable:
        record = self._get_record(entry)
        if record.mask:
            return class_masks.convert_mask_file(record, size, self._unboxed)
        return record.objects.convert_to_pixels(size) if record.objects else ObjectTable.from_objects([], entry.path)

    def _omit_unfinished(self, records: list[ImageRecord]) -> list[ImageRecord]:
        """A job that was uploaded to a task with all images comes back with the other images empty."""

        def is_emptied(record: ImageRecord) -> bool:
            current = self._get_record(self._entries[record.image])
            had_objects = bool(current.mask or (current.objects and current.objects.names))
            return had_objects and record.objects is not None and not record.objects.names

        kept = [record for record in records if not is_emptied(record)]
        if (emptied_count := len(records) - len(kept)) < max(_MIN_EMPTIED_IMAGES, len(kept) + 1):
            return records
        log.warning(
            "%d of %d images of the corrections have no objects, so they count as not reviewed. "
            "Set data.empty_images=background to delete their objects.",
            emptied_count,
            len(records),
        )
        return kept


def _convert_to_pixels(table: ObjectTable, record: ImageRecord, size: Size) -> ObjectTable:
    """Raises `FileError` if the table is for another size, or in other units."""
    if table.size and max(abs(a - b) for a, b in zip(table.size, size, strict=True)) > 1:
        check_label_size(table.file, table.size, record.image, size)
    objects.convert_to_boxes(table, size, Classes(()))
    table = table.convert_to_pixels(size)
    for row in range(len(table.names)):
        objects.check_outline_range(table, row, size)
    return table
