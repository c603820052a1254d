"""A TFDS builder of Cityscapes that keeps instances and their boxes, and needs no TensorFlow."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from jboxseg.data import masks
from jboxseg.errors import FileError, UserError
from jboxseg.formats import cityscapes
from jboxseg.structures.annotations import MaskFile
from jboxseg.structures.classes import Classes

ARCHIVES = ("leftImg8bit_trainvaltest.zip", "gtFine_trainvaltest.zip")
_ANNOTATIONS = cityscapes.create_annotation_set()
_BOXED_CLASSES = Classes(tuple(name for name in _ANNOTATIONS.classes if name not in _ANNOTATIONS.unboxed))


class JboxsegCityscapes(tfds.core.GeneratorBasedBuilder):
    """The `train` and `val` splits, from the two official archives in the manual directory."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"Download {' and '.join(ARCHIVES)} from cityscapes-dataset.com."

    def _info(self) -> tfds.core.DatasetInfo:
        objects = {
            "bbox": tfds.features.BBoxFeature(),
            "label": tfds.features.ClassLabel(names=_BOXED_CLASSES.names),
            "is_crowd": np.bool_,
        }
        features = {
            "image_id": tfds.features.Text(),
            "image": tfds.features.Image(encoding_format="png"),
            "segmentation_label": tfds.features.Image(shape=(None, None, 1), encoding_format="png"),
            "instance_ids": tfds.features.Image(shape=(None, None, 1), dtype=np.uint16, encoding_format="png"),
            "objects": tfds.features.Sequence(objects),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Cityscapes (Cordts et al., 2016) with label ids, instance ids and a box for each instance.",
            features=tfds.features.FeaturesDict(features),
            homepage="https://www.cityscapes-dataset.com",
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        directory = Path(dl_manager.manual_dir)
        return {
            "train": self._generate_examples(directory, "train"),
            "validation": self._generate_examples(directory, "val"),
        }

    def _generate_examples(self, directory: Path, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
        with (
            zipfile.ZipFile(directory / ARCHIVES[0]) as image_archive,
            zipfile.ZipFile(directory / ARCHIVES[1]) as label_archive,
        ):
            prefix, suffix = f"leftImg8bit/{split}/", "_leftImg8bit.png"
            for member in sorted(
                name for name in image_archive.namelist() if name.startswith(prefix) and name.endswith(suffix)
            ):
                name = member.removeprefix(prefix).removesuffix(suffix)
                try:
                    label_png, instance_png = (
                        label_archive.read(f"gtFine/{split}/{name}_gtFine_{kind}Ids.png")
                        for kind in ("label", "instance")
                    )
                except KeyError as error:
                    raise FileError(
                        directory / ARCHIVES[1], f"lacks the labels of {name}. Download it again."
                    ) from error
                files = {
                    "image": image_archive.read(member),
                    "segmentation_label": label_png,
                    "instance_ids": instance_png,
                }
                images = {key: io.BytesIO(content) for key, content in files.items()}
                yield name, {"image_id": name, "objects": _list_objects(name, label_png, instance_png), **images}


def _list_objects(name: str, label_png: bytes, instance_png: bytes) -> list[dict[str, Any]]:
    values, instances = (np.asarray(Image.open(io.BytesIO(content))) for content in (label_png, instance_png))
    labels = masks.convert_to_labels(values, MaskFile(Path(name), cityscapes.LEGEND), _BOXED_CLASSES)
    boxes = masks.find_regions(labels, instances, _BOXED_CLASSES).boxes
    fractions = (boxes.corners[:, [1, 0, 3, 2]] / np.tile(labels.shape, 2)).tolist()
    return [
        {"bbox": tfds.features.BBox(*box), "label": int(label) - 1, "is_crowd": bool(is_group)}
        for box, label, is_group in zip(fractions, boxes.labels, boxes.loose, strict=True)
    ]


def prepare_cityscapes(archives: Path, output: Path) -> Path:
    """Writes the set as ArrayRecord below `output`, and returns its directory."""
    if missing := [name for name in ARCHIVES if not zipfile.is_zipfile(archives / name)]:
        raise UserError(f"{archives} has no complete {missing[0]}. {JboxsegCityscapes.MANUAL_DOWNLOAD_INSTRUCTIONS}")
    builder = JboxsegCityscapes(data_dir=output, file_format="array_record")
    download_config = tfds.download.DownloadConfig(manual_dir=archives, try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=download_config)
    except zipfile.BadZipFile as error:
        raise UserError(f"An archive in {archives} is damaged ({error}). Download it again.") from error
    return Path(builder.data_dir)
