"""The Cityscapes download: `leftImg8bit/` and `gtFine/`, unpacked side by side."""

from collections.abc import Sequence
from pathlib import Path

from jboxseg.errors import UserError
from jboxseg.formats.reading import AnnotationCollector
from jboxseg.io import images
from jboxseg.structures.annotations import IGNORED, AnnotationSet, ImageRecord, MaskFile, Problem

_STUFF = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
}
_THINGS = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
LEGEND = dict.fromkeys([*range(34), 255], IGNORED) | _STUFF | _THINGS
"""Every id outside the benchmark's 19 classes is ignored."""
COARSE_SUFFIX = "_gtCoarse_labelIds.png"


def create_annotation_set() -> AnnotationSet:
    names = [*_STUFF.values(), *_THINGS.values()]
    return AnnotationSet(classes=names, declared_classes=list(names), unboxed=list(_STUFF.values()))


def read_coarse_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    """Adds a record for each gtCoarse mask whose image exists. `train_extra` counts as training."""
    collector.annotations = create_annotation_set()
    for file in files:
        if entry := collector.image_index.find_image(file.name.removesuffix(COARSE_SUFFIX) + "_leftImg8bit", file):
            instances = file.with_name(file.name.replace("labelIds", "instanceIds"))
            mask = MaskFile(file, LEGEND, instances=instances if instances.exists() else None)
            collector.annotations.records.append(ImageRecord(entry.name, entry.path, entry.split or "train", mask))
    if missing_count := len(files) - len(collector.annotations.records):
        message = f"lacks the images of {missing_count} coarse masks. train_extra's are in leftImg8bit_trainextra.zip."
        collector.annotations.problems.append(
            Problem(str(collector.image_index.root), message, fatal=not collector.annotations.records)
        )


def read_annotations(root: Path, label_directory: Path) -> AnnotationSet:
    """Reads `train` and `val`. The test split's labels are withheld, so it is never read or scored."""
    if not label_directory.is_dir():
        raise UserError(f"There is no directory {label_directory}. Unpack gtFine_trainvaltest.zip beside leftImg8bit.")
    annotations = create_annotation_set()
    for split in ("train", "val"):
        image_directory = root / "leftImg8bit" / split
        for image in images.find_files(image_directory):
            name = images.get_relative_name(image, image_directory)
            stem = label_directory / split / name.removesuffix("_leftImg8bit")
            label_file, instances = (Path(f"{stem}_gtFine_{kind}Ids.png") for kind in ("label", "instance"))
            if label_file.exists() or instances.exists():
                mask = MaskFile(
                    label_file if label_file.exists() else instances,
                    LEGEND,
                    instances=instances if instances.exists() else None,
                )
                annotations.records.append(ImageRecord(name, image, split, mask))
            else:
                annotations.problems.append(Problem(str(image), f"has no {label_file.name}. Unpack all of gtFine."))
    if not annotations.records and not annotations.problems:
        raise UserError(f"{root / 'leftImg8bit'} has no images in train/ or val/. The test split has no labels.")
    return annotations
