"""The class masks and annotation files that `label` writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jboxseg import formats
from jboxseg.commands import outputs
from jboxseg.data.examples import Example
from jboxseg.formats import history
from jboxseg.formats.history import MaskHistory
from jboxseg.io import images
from jboxseg.io.files import write_bytes
from jboxseg.io.georeference import build_sidecars
from jboxseg.structures.annotations import IGNORED, ImageRecord
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.instances import ImageInstances, Instance

InstancesByName = Mapping[str, Sequence[Instance]]


class LabelWriter:
    """Writes the images of `listed`, which maps output names to examples, into `directory`."""

    def __init__(self, directory: Path, root: Path, listed: Mapping[str, Example], classes: Classes) -> None:
        self._directory, self._listed, self._classes = directory, listed, classes
        self._file_names = {name: _get_file_name(example.record, root) for name, example in listed.items()}
        self._sidecars = {name: build_sidecars(e.record.image, [f"{name}.png"]) for name, e in listed.items()}
        self._legend = {IGNORE: IGNORED} | dict(enumerate(classes.names_with_background))
        self._class_mask_digests: dict[str, str] = {}

    def list_dataset_files(self) -> list[str]:
        return formats.list_dataset_files((self._file_names[name], e.record) for name, e in self._listed.items())

    def list_all_files(self) -> list[str]:
        mask_files = (file for name in self._listed for file in (f"{name}.png", *self._sidecars[name]))
        return [*mask_files, *self.list_dataset_files(), "classes.txt", history.FILE_NAME]

    def write_class_mask(self, name: str, mask: np.ndarray, is_model_labelled: bool) -> None:
        images.write_mask(self._directory / f"{name}.png", mask, is_model_labelled)
        for file_name, content in self._sidecars[name].items():
            write_bytes(self._directory / file_name, content)
        if is_model_labelled:
            self._class_mask_digests[name] = history.compute_class_mask_digest(mask, self._legend)

    def write_history(self, labelled: InstancesByName, mask_history: MaskHistory, withholds_masks: bool) -> None:
        """With `withholds_masks`, it omits the images whose true masks were replaced by predictions.

        A perfect prediction would otherwise make the user's own mask count as model-labelled.
        """
        versions = []
        for name, example in self._listed.items():
            record, digest = example.record, self._class_mask_digests.get(name, "")
            has_true_masks = record.mask or (record.objects and any(record.objects.parts))
            if not (withholds_masks and digest and has_true_masks):
                image = self._create_image(name, labelled)
                versions.append((record, formats.describe_masks(image, self._classes.names, digest)))
        mask_history.write_versions(self._directory, versions)

    def write_dataset(self, labelled: InstancesByName, copy_images: bool = False) -> None:
        annotated = [self._create_image(name, labelled) for name in self._listed]
        formats.write_dataset(self._directory, annotated, self._classes.names, copy_images)

    def write_class_list(self) -> None:
        outputs.write_class_list(self._directory, self._classes)

    def _create_image(self, name: str, labelled: InstancesByName) -> ImageInstances:
        example = self._listed[name]
        return ImageInstances(self._file_names[name], example.size, list(labelled[name]), example.record)


def _get_file_name(record: ImageRecord, root: Path) -> str:
    """The images of a TFDS set are outside `root`."""
    if record.image.is_relative_to(root):
        return record.image.relative_to(root).as_posix()
    return f"{record.split}/{record.name}{record.image.suffix}"
