"""Assigns the regions of a mask file to boxes that were annotated separately.

A region belongs to the box of its class that fits it best. A box that its own regions do not span shares the other
regions in it. Each box reads only its own window, so the cost is the sum of the box areas.
"""

import numpy as np
from scipy import ndimage

from jboxseg.data.masks import Regions
from jboxseg.structures.boxes import Boxes, compute_box_windows
from jboxseg.structures.classes import IGNORE

_MIN_CONTAINED = 0.8
"""A box can own a region only if it contains this fraction of the region's pixels."""
_MIN_SPAN = 0.6
"""Pixels span a box if their extent is at least this fraction of its width and of its height."""
_MIN_COVERED = 0.5
"""A region's pixels outside all boxes join the nearest box, if boxes cover this fraction of the region."""
_MIN_CONFLICTING = 0.02
"""The fraction of a box that another class must fill for a conflict."""


def assign_pixels(regions: Regions, boxes: Boxes) -> np.ndarray:
    """Returns int32 `[h, w]`: 1 + the row of `boxes` that each pixel belongs to, or 0."""
    windows = compute_box_windows(boxes.corners)
    areas = np.bincount(regions.ids.ravel(), minlength=len(regions.boxes.labels) + 1)
    owners = np.zeros(regions.ids.shape, np.int32)
    costs = np.full(regions.ids.shape, np.inf, np.float32)
    for row, (window, ids) in enumerate(zip(windows, _select_regions(regions, boxes, areas), strict=True)):
        if len(ids):
            cost = _compute_pixel_costs(owners[window].shape)
            is_closer = np.isin(regions.ids[window], ids) & (cost < costs[window])
            owners[window][is_closer], costs[window][is_closer] = row + 1, cost[is_closer]

    covered = np.bincount(regions.ids[owners > 0], minlength=len(areas))
    incomplete = np.flatnonzero((covered < areas) & (covered >= _MIN_COVERED * areas))
    for region_id, window in zip(incomplete, compute_box_windows(regions.boxes.corners[incomplete - 1]), strict=True):
        inside = regions.ids[window] == region_id
        is_source = inside & (owners[window] > 0)
        nearest = ndimage.distance_transform_edt(~is_source, return_distances=False, return_indices=True)
        np.copyto(owners[window], owners[window][*nearest], where=inside)
    return owners


def find_unassigned_regions(regions: Regions, owners: np.ndarray) -> np.ndarray:
    """The rows of `regions.boxes` whose pixels `owners` does not all assign."""
    return np.unique(regions.ids[(owners == 0) & (regions.ids > 0)]) - 1


def find_conflicting_boxes(labels: np.ndarray, regions: Regions, owners: np.ndarray, boxes: Boxes) -> list[int]:
    """The rows of `boxes` that have no complete region, and lie on unassigned pixels of another class."""
    is_complete = np.ones(len(regions.boxes.labels) + 1, bool)
    is_complete[find_unassigned_regions(regions, owners) + 1] = False
    rows = []
    for row, window in enumerate(compute_box_windows(boxes.corners)):
        is_foreign = (owners[window] == 0) & ~np.isin(labels[window], (0, IGNORE, boxes.labels[row]))
        has_region = is_complete[regions.ids[window][owners[window] == row + 1]].any()
        if not has_region and is_foreign.sum() > _MIN_CONFLICTING * is_foreign.size:
            rows.append(row)
    return rows


def _select_regions(regions: Regions, boxes: Boxes, areas: np.ndarray) -> list[np.ndarray]:
    """For each box, the ids of the regions that it owns or shares."""
    windows = compute_box_windows(boxes.corners)
    region_labels = np.pad(regions.boxes.labels, (1, 0))
    best_rows, best_ious = np.full(len(areas), -1), np.zeros(len(areas))
    candidates = []
    for row, window in enumerate(windows):
        ids, counts = np.unique(regions.ids[window], return_counts=True)
        has_label = region_labels[ids] == boxes.labels[row]
        ids, counts = ids[has_label], counts[has_label]
        candidates.append(ids)
        ious = _compute_box_ious(regions.boxes.corners[ids - 1], boxes.corners[row])
        is_best = (counts >= _MIN_CONTAINED * areas[ids]) & (ious > best_ious[ids])
        best_rows[ids[is_best]], best_ious[ids[is_best]] = row, ious[is_best]

    selected = []
    is_in_box, is_selected = np.zeros((2, *regions.ids.shape), bool)
    for row, (window, ids) in enumerate(zip(windows, candidates, strict=True)):
        owned, available = ids[best_rows[ids] == row], ids[np.isin(best_rows[ids], (row, -1))]
        options = (owned, available) if len(owned) else (available, ids)
        selected.append(next((each for each in options if _spans_window(regions.ids[window], each)), owned))
        is_in_box[window] |= region_labels[regions.ids[window]] == boxes.labels[row]
        is_selected[window] |= np.isin(regions.ids[window], selected[-1])
    # A region that extends over several boxes has no owner, even if each of them is spanned by other regions.
    is_unclaimed = (best_rows < 0) & (
        np.bincount(regions.ids[is_in_box], minlength=len(areas)) >= _MIN_CONTAINED * areas
    )
    is_unclaimed &= np.bincount(regions.ids[is_selected], minlength=len(areas)) < _MIN_COVERED * areas
    return [np.union1d(own, ids[is_unclaimed[ids]]) for own, ids in zip(selected, candidates, strict=True)]


def _spans_window(region_ids: np.ndarray, selected_ids: np.ndarray) -> bool:
    pixels = np.isin(region_ids, selected_ids)
    return bool(pixels.any()) and all(
        np.ptp(np.flatnonzero(pixels.any(1 - axis))) + 1 >= _MIN_SPAN * pixels.shape[axis] for axis in (0, 1)
    )


def _compute_box_ious(corners: np.ndarray, box: np.ndarray) -> np.ndarray:
    intersection_areas = (np.minimum(corners[:, 2:], box[2:]) - np.maximum(corners[:, :2], box[:2])).clip(0).prod(1)
    area_sums = (corners[:, 2:] - corners[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
    return intersection_areas / (area_sums - intersection_areas)


def _compute_pixel_costs(shape: tuple[int, ...]) -> np.ndarray:
    """The negative log density of a Gaussian on a box's centre, with a quarter of each side as standard deviation."""
    y, x = (((np.arange(length, dtype=np.float32) + 0.5) / length - 0.5) * 4 for length in shape)
    return (y[:, None] ** 2 + x[None] ** 2) / 2 + np.float32(np.log(shape[0] * shape[1]))
