"""The boxes of one image, by column."""

from typing import NamedTuple

import numpy as np


class Boxes(NamedTuple):
    corners: np.ndarray
    """float32 `[n, 4]`: x0 y0 x1 y1."""
    labels: np.ndarray
    """int32 `[n]`."""
    loose: np.ndarray
    """bool `[n]`: the object need not reach its box's sides, as with a group."""
    has_mask: np.ndarray
    """bool `[n]`: the image's mask contains the object."""
    indices: np.ndarray
    """int32 `[n]`: the object's row in its annotation table, or its index among the regions of its mask file."""

    def take(self, rows: np.ndarray) -> "Boxes":
        return Boxes(*(column[rows] for column in self))

    def to_rows(self) -> np.ndarray:
        """The inverse of `from_rows`. Cache entries and the run's fingerprint store this column order."""
        return np.column_stack([self.corners, self.labels, self.loose, self.has_mask])

    @staticmethod
    def from_rows(rows: list[list[float]] | np.ndarray) -> "Boxes":
        """From rows of x0, y0, x1, y1, label, loose, has_mask. `indices` counts the rows."""
        table = np.array(rows, np.float32).reshape(-1, 7)
        indices = np.arange(len(table), dtype=np.int32)
        return Boxes(table[:, :4], table[:, 4].astype(np.int32), table[:, 5] > 0, table[:, 6] > 0, indices)


def compute_box_windows(corners: np.ndarray) -> list[tuple[slice, slice]]:
    """The rows and columns of the pixels that each of `corners` `[n, 4]` touches, without negative indices."""
    starts, stops = np.floor(corners[:, :2] + 1e-3), np.ceil(corners[:, 2:] - 1e-3)
    bounds = np.column_stack([starts, stops]).clip(0).astype(int)
    return [(slice(y0, y1), slice(x0, x1)) for x0, y0, x1, y1 in bounds.tolist()]
