"""Groups pixels into objects by the boxes that they predict.

It follows Hou et al., "Real-Time Panoptic Segmentation from Dense Detections" (CVPR 2020). Here the grouping ignores
classes, so that an object whose pixels disagree on the class stays one object.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from jboxseg.inference import tiling

_STRIP_PIXELS = 1 << 20
"""Bounds the temporary arrays."""
_MAX_OVERLAP = 0.5
"""A box that has a higher IoU with a better-scored box is suppressed."""
_MIN_MATCH = 0.1
"""A pixel whose box has a lower IoU with the nearest remaining box joins no object."""
_MAX_MERGE_COST = 0.2
"""See `_link_fragments`. Two objects with exact boxes that both survive suppression cost at least 0.5."""


def group_pixels(scores: np.ndarray, distances: np.ndarray, min_score: float) -> np.ndarray:
    """Returns int32 `[h, w]`: the id of each pixel's object, or 0. Some ids may be unused.

    Args:
        scores: `[h, w]`, positive exactly at the pixels of classes that have boxes.
        distances: `[h, w, 4]`, from each pixel's centre to the left, top, right and bottom of its box.
        min_score: a pixel with a lower score proposes no box.
    """
    ids = np.zeros(scores.shape, np.int32)
    strips = list(_split_rows(scores.shape))
    rows, columns = np.concatenate([_find_peaks(scores, strip, min_score) for strip in strips], 1)
    if not len(rows):
        return ids
    order = np.argsort(-scores[rows, columns], kind="stable")
    boxes = suppress_overlaps(_get_boxes(distances, rows[order], columns[order]), _MAX_OVERLAP)
    tree = KDTree(boxes)
    for strip in strips:
        rows, columns = np.nonzero(scores[strip])
        pixel_boxes = _get_boxes(distances, rows + strip.start, columns)
        nearest = tree.query(pixel_boxes)[1]
        is_match = compute_box_iou(pixel_boxes, boxes[nearest]) >= _MIN_MATCH
        ids[strip][rows, columns] = (nearest + 1) * is_match
    links = np.concatenate([_link_fragments(ids, boxes), _link_across_seams(ids, distances)])
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(boxes) + 1,) * 2)
    # Components are numbered in the order of their first id, so 0 stays 0.
    merged_ids = sparse.csgraph.connected_components(graph, directed=False)[1]
    for strip in strips:
        ids[strip] = merged_ids[ids[strip]]
    return ids


def compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The elementwise IoU of corners `[..., 4]`."""
    (a0, a1, a2, a3), (b0, b1, b2, b3) = np.unstack(first, axis=-1), np.unstack(second, axis=-1)
    width, height = np.minimum(a2, b2) - np.maximum(a0, b0), np.minimum(a3, b3) - np.maximum(a1, b1)
    intersection = width.clip(0) * height.clip(0)
    return intersection / np.maximum((a2 - a0) * (a3 - a1) + (b2 - b0) * (b3 - b1) - intersection, 1e-9)


def suppress_overlaps(boxes: np.ndarray, max_overlap: float) -> np.ndarray:
    """Greedy non-maximum suppression of `boxes`, which are sorted best first. Only nearby boxes are compared."""
    tree, is_kept = KDTree(boxes), np.ones(len(boxes), bool)
    # A box that has an edge farther away than this has an IoU below `max_overlap`.
    radii = (boxes[:, 2:] - boxes[:, :2]).max(1) * (1 / max_overlap - 1)
    for index in range(len(boxes)):
        if is_kept[index]:
            nearby = np.array(tree.query_ball_point(boxes[index], radii[index], p=np.inf))
            is_kept[nearby[(nearby > index) & (compute_box_iou(boxes[nearby], boxes[index]) > max_overlap)]] = False
    return boxes[is_kept]


def _split_rows(shape: tuple[int, ...]) -> Iterator[slice]:
    height = max(1, _STRIP_PIXELS // shape[1])
    return (slice(top, min(top + height, shape[0])) for top in range(0, shape[0], height))


def _get_boxes(distances: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.column_stack([columns, rows] * 2) + 0.5 + distances[rows, columns] * np.array([-1.0, -1, 1, 1])


def _find_peaks(scores: np.ndarray, strip: slice, min_score: float) -> np.ndarray:
    """Returns the rows and columns `[2, n]` of the local maxima within `strip`."""
    rows, columns = np.nonzero(scores[strip] >= min_score)
    rows += strip.start
    for dy, dx in itertools.product((-1, 0, 1), repeat=2):
        y, x = (rows + dy).clip(0, scores.shape[0] - 1), (columns + dx).clip(0, scores.shape[1] - 1)
        is_peak = scores[rows, columns] >= scores[y, x]
        rows, columns = rows[is_peak], columns[is_peak]
    return np.stack([rows, columns])


def _link_fragments(ids: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Returns the pairs `[n, 2]` of touching ids that are one object, such as a body and a limb with a poor box.

    Each id has a predicted box and the box of its pixels. The cost of a merge is the sum, over both ids, of the IoU
    that the predicted box loses when the box of their union replaces that of its own pixels.
    """
    contacts = []
    for strip in _split_rows(ids.shape):
        rows = ids[strip.start : strip.stop + 1]
        for first, second in ((rows[1:], rows[:-1]), (rows[:, 1:], rows[:, :-1])):
            is_contact = (first != second) & (first > 0) & (second > 0)
            contacts.append(np.column_stack([first[is_contact], second[is_contact]]))
    pairs = np.unique(np.concatenate(contacts), axis=0)
    windows = [window or np.s_[0:0, 0:0] for window in ndimage.find_objects(ids, len(boxes))]
    own = np.array([(x.start, y.start, x.stop, y.stop) for y, x in windows])[pairs - 1]
    union = np.concatenate([own.min(1, keepdims=True)[..., :2], own.max(1, keepdims=True)[..., 2:]], -1)
    costs = compute_box_iou(boxes[pairs - 1], own) - compute_box_iou(boxes[pairs - 1], union)
    return pairs[costs.sum(1) < _MAX_MERGE_COST]


def _link_across_seams(ids: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Returns the pairs `[n, 2]` of ids that are parts of an object which is too large for any tile.

    A part whose boxes extend far beyond a seam joins the object that holds most of the pixels opposite it.
    """
    links = []
    for axis, (plane, sides) in enumerate([(ids, distances[..., 1::2]), (ids.T, distances[..., ::2].swapaxes(0, 1))]):
        for seam in tiling.list_seams(ids.shape[axis]):
            for own, opposite, side in ((seam - 1, seam, 1), (seam, seam - 1, 0)):
                is_cut = (sides[own, :, side] > tiling.HALO / 2) & (plane[own] > 0) & (plane[opposite] > 0)
                for part in np.unique(plane[own, is_cut]):
                    links.append((part, np.bincount(plane[opposite, is_cut & (plane[own] == part)]).argmax()))
    return np.array(links, int).reshape(-1, 2)
