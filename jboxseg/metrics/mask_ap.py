"""COCO's mask AP, from pycocotools, with no limit on the objects of an image.

pycocotools compares all pairs of an image's objects in Python. Objects that cannot match do not affect each other, so
each group of those that can is passed as a separate image. The result is equal, and crowded images are fast.
"""

import collections
import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import sparse

from jboxseg.structures.image_size import Size
from jboxseg.structures.instances import Instance

_MIN_IOU = 0.5
"""COCO's lowest threshold."""
Annotation = dict[str, Any]


class MatchGroup(NamedTuple):
    """Objects of one class and image that match only each other, as COCO annotations without ids."""

    label: int
    truth: list[Annotation]
    predicted: list[Annotation]


def group_matches(
    predicted: Sequence[Instance], truth: Sequence[Instance], is_crowd: Sequence[bool], is_ignored: np.ndarray
) -> list[MatchGroup]:
    """Groups the objects of one image. Predictions that lie mostly in `is_ignored`, bool `[H, W]`, are left out."""
    size: Size = is_ignored.shape
    by_label: dict[int, MatchGroup] = collections.defaultdict(lambda: MatchGroup(0, [], []))
    for instance, crowd in [*zip(truth, is_crowd, strict=True), *((instance, None) for instance in predicted)]:
        if not (instance.bitmap and instance.bitmap.counts):
            continue
        patch = instance.bitmap.rasterize(size)
        rle = {"size": list(size), "counts": patch.encode_image_rle(size)}
        annotation = {"segmentation": rle, "area": int(patch.pixels.sum()), "iscrowd": int(bool(crowd))}
        if crowd is not None:
            by_label[instance.label].truth.append(annotation)
        elif is_ignored[patch.window][patch.pixels].mean() <= 0.5:
            by_label[instance.label].predicted.append(annotation | {"score": instance.score})
    return [group for label, whole in by_label.items() for group in _split_group(whole._replace(label=label))]


def _split_group(whole: MatchGroup) -> Iterable[MatchGroup]:
    if not (whole.truth and whole.predicted):
        return [whole]
    masks = ([annotation["segmentation"] for annotation in side] for side in (whole.predicted, whole.truth))
    rows, columns = np.nonzero(coco_mask.iou(*masks, [true["iscrowd"] for true in whole.truth]) >= _MIN_IOU)
    annotations = whole.predicted + whole.truth
    graph = sparse.coo_array((np.ones(len(rows)), (rows, columns + len(whole.predicted))), (len(annotations),) * 2)
    count, components = sparse.csgraph.connected_components(graph, directed=False)
    groups = [MatchGroup(whole.label, [], []) for _ in range(count)]
    for annotation, component in zip(annotations, components, strict=True):
        (groups[component].predicted if "score" in annotation else groups[component].truth).append(annotation)
    return groups


def compute_mask_ap(groups: Iterable[MatchGroup]) -> dict[str, float | None]:
    """Returns the means over the classes that have a true object: at IoU 0.5 to 0.95, and at 0.5."""
    by_label = collections.defaultdict(list)
    for group in groups:
        by_label[group.label].append(group)
    precisions = [precision for part in by_label.values() if (precision := _compute_precision(part)).min() >= 0]
    if not precisions:
        return {"mask_ap": None, "mask_ap50": None}
    return {"mask_ap": float(np.mean(precisions)), "mask_ap50": float(np.mean(precisions, (0, 2))[0])}


def _compute_precision(groups: Sequence[MatchGroup]) -> np.ndarray:
    """Returns one class's `[IoU thresholds, recall thresholds]`, which is -1 if it has no true object."""

    def build_dataset(annotations_by_image: list[list[Annotation]]) -> COCO:
        dataset = COCO()
        pairs = [(index, annotation) for index, part in enumerate(annotations_by_image) for annotation in part]
        dataset.dataset = {
            # The size of an image is read only to rasterize polygons.
            "images": [{"id": index, "height": 0, "width": 0} for index in range(len(groups))],
            "categories": [{"id": 1}],
            "annotations": [
                annotation | {"id": annotation_id, "image_id": index, "category_id": 1}
                for annotation_id, (index, annotation) in enumerate(pairs, 1)
            ],
        }
        dataset.createIndex()
        return dataset

    with contextlib.redirect_stdout(io.StringIO()):
        truth, predicted = [group.truth for group in groups], [group.predicted for group in groups]
        evaluation = COCOeval(build_dataset(truth), build_dataset(predicted), "segm")
        evaluation.params.maxDets = [max(map(len, predicted))]
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0]
