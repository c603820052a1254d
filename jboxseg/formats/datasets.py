"""Writes annotations in several formats at once."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from jboxseg.formats import coco, cvat, label_studio, labelme, writing, yolo
from jboxseg.formats.history import MaskVersion, ModelMask
from jboxseg.io.files import copy_file, link_file, write_bytes
from jboxseg.structures.annotations import ImageRecord
from jboxseg.structures.instances import ImageInstances
from jboxseg.structures.shapes import Bitmap

ANNOTATION_FILE_NAMES = (*coco.FILE_NAMES, *cvat.FILE_NAMES)


def encode_annotations(annotated_images: Sequence[ImageInstances], names: Sequence[str]) -> dict[str, bytes]:
    """Returns the content of each of `ANNOTATION_FILE_NAMES`. `names` are the class names of labels 1 and up."""
    images = [writing.merge_instances(image, names) for image in annotated_images]
    files = (*coco.encode_files(images, names), *cvat.encode_files(images, names))
    return {name: content for name, content in files if isinstance(content, bytes)}


def write_annotations(directory: Path, annotated_images: Sequence[ImageInstances], names: Sequence[str]) -> None:
    """Writes each of `ANNOTATION_FILE_NAMES` into `directory`."""
    for file_name, content in encode_annotations(annotated_images, names).items():
        write_bytes(directory / file_name, content)


def list_dataset_files(images: Iterable[tuple[str, ImageRecord]]) -> list[str]:
    """Returns the annotation files that `write_dataset` writes, given each image's `file_name` and record."""
    names = [*ANNOTATION_FILE_NAMES, *label_studio.FILE_NAMES, *yolo.FILE_NAMES]
    for file_name, record in images:
        names += [yolo.get_image_paths(record)[0], labelme.get_image_paths(file_name)[0]]
    return names


def write_dataset(
    directory: Path, annotated_images: Sequence[ImageInstances], names: Sequence[str], copy_images: bool = False
) -> None:
    """Writes COCO, CVAT, Label Studio, LabelMe and YOLO. Every image needs its `record`.

    LabelMe and YOLO need the images beside their labels. These are symbolic links, unless `copy_images`.
    """
    images = [writing.merge_instances(image, names) for image in annotated_images]
    for module in (coco, cvat, label_studio, labelme, yolo):
        for name, content in module.encode_files(images, names):
            if isinstance(content, bytes):
                write_bytes(directory / name, content)
            else:
                (copy_file if copy_images else link_file)(content, directory / name)


def describe_masks(image: ImageInstances, names: Sequence[str], class_mask_digest: str) -> MaskVersion:
    """Returns the entry of the mask history for what `write_dataset` writes for `image`."""
    masks, own_boxes = [], []
    for (name, box, parts, *_), score in writing.merge_instances(image, names).objects:
        x0, y0, x1, y1 = map(float, box)
        if score is not None and isinstance(parts[0], Bitmap):
            masks.append(ModelMask(name, (x0, y0, x1, y1), parts[0]))
        elif parts:
            own_boxes.append((x0, y0, x1, y1))
    return MaskVersion(image.size, class_mask_digest if masks else "", tuple(masks), tuple(own_boxes))
