"""Operations on label arrays."""

import numpy as np


def find_unique_values(values: np.ndarray) -> np.ndarray:
    """Returns the sorted distinct values of a mask. Masks have long runs, so only the start of each is sorted."""
    flat = values.ravel()
    return np.union1d(flat[:1], flat[1:][flat[1:] != flat[:-1]])
