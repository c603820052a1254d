"""Morphological thinning (Guo and Hall, 1989; MATLAB's `bwmorph(..., "thin")`) of many thresholds of a map at once.

A pixel holds one bit for each threshold, so one iteration of bitwise arithmetic thins them all. An iteration visits
only the neighbours of an earlier change.
"""

import numpy as np

_BITS = 64


def thin_levels(levels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Thins `levels > i` for each `i < count`.

    Returns:
        The coordinates `[n, 2]` of the pixels that are in any result, and their membership in each, bool `[count, n]`.
    """
    padded = np.pad(levels, 1).astype(np.intp)
    ones = np.array([(1 << n) - 1 for n in range(_BITS + 1)], "<u8")
    words = np.stack([_thin_bit_planes(ones[(padded - start).clip(0, _BITS)]) for start in range(0, count, _BITS)], -1)
    is_remaining = words.any(-1)
    bits = np.unpackbits(words[is_remaining].view(np.uint8), axis=1, count=count, bitorder="little")
    return np.argwhere(is_remaining) - 1, np.ascontiguousarray(bits.T).view(bool)


def thin_mask(image: np.ndarray) -> np.ndarray:
    """Thins one bool image."""
    return _thin_bit_planes(np.pad(image, 1).astype(np.uint8))[1:-1, 1:-1] > 0


def _thin_bit_planes(words: np.ndarray) -> np.ndarray:
    """Thins every bit plane of `words`, whose border is zero, in place."""
    flat, w = words.ravel(), words.shape[1]
    neighbour_offsets = [1, 1 - w, -w, -1 - w, -1, w - 1, w, w + 1]  # Anticlockwise from the east.
    # `stale` marks, for each subiteration, the pixels whose neighbourhood has changed since it last ran.
    inner = np.roll(flat, 1) & np.roll(flat, -1) & np.roll(flat, w) & np.roll(flat, -w)
    stale = np.tile(flat & ~inner != 0, (2, 1))
    while stale.any():
        for subiteration in (0, 1):
            points = np.flatnonzero(stale[subiteration])
            points = points[flat[points] != 0]
            stale[subiteration] = False
            # The second subiteration is the first, rotated by 180 degrees.
            removed = flat[points] & _find_removable_bits(
                [flat[points + (-step if subiteration else step)] for step in neighbour_offsets]
            )
            points, removed = points[removed != 0], removed[removed != 0]
            flat[points] ^= removed
            neighbours = np.add.outer(neighbour_offsets, points).ravel()
            stale[0, neighbours] = stale[1, neighbours] = True
    return words


def _find_removable_bits(x: list[np.ndarray]) -> np.ndarray:
    """The three conditions on a pixel's eight neighbours, for each bit."""
    leading = [x[i] | x[i + 1] for i in (0, 2, 4, 6)]
    trailing = [x[i + 1] | x[(i + 2) % 8] for i in (0, 2, 4, 6)]
    crossings = [~x[2 * i] & pair for i, pair in enumerate(trailing)]
    connected = (crossings[0] | crossings[1] | crossings[2] | crossings[3]) & ~_has_two_set_bits(*crossings)
    surrounded = np.bitwise_and.reduce(leading + trailing)
    return (
        connected
        & _has_two_set_bits(*leading)
        & _has_two_set_bits(*trailing)
        & ~surrounded
        & ~((x[1] | x[2] | ~x[7]) & x[0])
    )


def _has_two_set_bits(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.ndarray:
    return (a & b) | (c & d) | ((a | b) & (c | d))
