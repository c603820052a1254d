"""The Semantic Boundaries Dataset (Hariharan et al., 2011): `img/`, `cls/`, `inst/` and a list for each split."""

from pathlib import Path

from jboxseg.errors import UserError
from jboxseg.formats import voc
from jboxseg.formats.reading import read_lines
from jboxseg.structures.annotations import IGNORED, AnnotationSet, ImageRecord, MaskFile, Problem
from jboxseg.structures.classes import IGNORE

_LEGEND = dict(enumerate(voc.NAMES)) | {IGNORE: IGNORED}


def find_root(root: Path) -> Path | None:
    """Returns the directory with `img/` and `cls/`, at any of the depths to which the archive unpacks."""
    directories = (root / suffix for suffix in ("", "dataset", "benchmark_RELEASE/dataset"))
    return next(
        (directory for directory in directories if (directory / "img").is_dir() and (directory / "cls").is_dir()), None
    )


def read_annotations(root: Path, annotation_directory: Path | None) -> AnnotationSet:
    """`annotation_directory` may contain other `cls/` and `inst/` directories, and other lists."""
    if (directory := find_root(root)) is None:
        raise UserError(f"{root} is not SBD: it has no img/ and cls/. Set data.root to the directory with both.")
    label_directory = annotation_directory or directory
    annotations = AnnotationSet(classes=list(voc.NAMES[1:]), declared_classes=list(voc.NAMES[1:]))
    for split in ("train", "val"):
        list_file = next(
            (file for parent in (label_directory, directory) if (file := parent / f"{split}.txt").is_file()), None
        )
        if list_file is None:
            annotations.problems.append(
                Problem(str(directory / f"{split}.txt"), "is missing. It lists the split's images.")
            )
            continue
        for name in dict.fromkeys(filter(None, read_lines(list_file))):
            if Path(name).name != name:
                annotations.problems.append(
                    Problem(str(list_file), f"{name!r} is a path. List the images' stems alone.")
                )
                continue
            instances = label_directory / "inst" / f"{name}.mat"
            mask = MaskFile(
                label_directory / "cls" / f"{name}.mat", _LEGEND, instances=instances if instances.exists() else None
            )
            annotations.records.append(ImageRecord(name, directory / "img" / f"{name}.jpg", split, mask))
    return annotations
