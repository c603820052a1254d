"""Splits images into padded tiles of few shapes, which bounds compilations and memory."""

from typing import NamedTuple

import numpy as np

from jboxseg.io import images

PADDED_SIDES = (64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280)
"""Inputs are padded to these sides. Longer ones are tiled."""
HALO = 128
"""The context on each side of a tile, whose outputs are discarded."""


class Span(NamedTuple):
    """One tile along one axis."""

    read: slice
    """The input pixels of the network, at the working size."""
    write: slice
    """The pixels that the tile predicts, at the working size."""
    output: slice
    """`write` at the output size."""

    @property
    def core(self) -> slice:
        """`write` relative to the tile."""
        return slice(self.write.start - self.read.start, self.write.stop - self.read.start)


def split_axis(length: int, output_length: int) -> list[Span]:
    core = length if length <= PADDED_SIDES[-1] else PADDED_SIDES[-1] - 2 * HALO
    spans = []
    for start in range(0, length, core):
        stop = min(start + core, length)
        read = slice(max(start - HALO, 0), min(stop + HALO, length))
        output = slice(start * output_length // length, stop * output_length // length)
        spans.append(Span(read, slice(start, stop), output))
    return spans


def list_seams(length: int) -> list[int]:
    """Returns the first pixel of each tile but the first, along an axis of the working size."""
    return [span.write.start for span in split_axis(length, length)[1:]]


def pad_tiles(tiles: np.ndarray, batch_size: int, repeats_border: bool) -> np.ndarray:
    """Pads `[n, h, w, 3]` to `batch_size` and to `PADDED_SIDES`. Makes no copy if it has that shape."""
    n, h, w, _ = tiles.shape
    shape = (batch_size, *(next(side for side in PADDED_SIDES if side >= length) for length in (h, w)), 3)
    if shape == tiles.shape:
        return tiles
    if repeats_border:
        return np.pad(tiles, [(0, padded - length) for padded, length in zip(shape, tiles.shape, strict=True)], "edge")
    padded = np.empty(shape, np.uint8)
    for padding in (padded[n:], padded[:n, h:], padded[:n, :h, w:]):
        images.fill_with_mean(padding)
    padded[:n, :h, :w] = tiles
    return padded
