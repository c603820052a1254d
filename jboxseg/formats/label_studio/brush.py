"""Label Studio's brush masks: the image's RGBA bytes as a bit stream of runs. The alpha channel is the mask.

The header holds the word count (32 bits), the word width minus 1 (5), and four widths of run lengths, each minus 1
(4 each). A run is a repeat flag, the index of its length's width (2), its length minus 1, and then one word to repeat
or that many words.
"""

import io

import numpy as np

from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Patch, compute_run_lengths

_LENGTH_WIDTHS = (3, 4, 8, 16)


def decode_brush(packed: list[int], size: Size) -> Patch:
    """Allocates only the rows that have nonzero words."""
    bits = io.BytesIO((np.unpackbits(np.frombuffer(bytes(list(packed)), np.uint8)) + ord("0")).tobytes())

    def read_bits(count: int) -> int:
        if len(field := bits.read(count)) < count:
            raise ValueError("a brush mask is truncated")
        return int(field, 2)

    word_count, word_width = read_bits(32), read_bits(5) + 1
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    if word_count != 4 * size[0] * size[1] or word_width > 8:
        raise ValueError(f"a brush mask does not match its {size[1]}x{size[0]} image")
    runs, offset = [], 0
    while offset < word_count:
        is_repeated, length = read_bits(1), read_bits(length_widths[read_bits(2)]) + 1
        if words := read_bits(word_width) if is_repeated else [read_bits(word_width) for _ in range(length)]:
            runs.append((offset, offset + length, words))
        offset += length
    if not runs:
        return Patch(0, 0, np.zeros((0, 0), bool))
    row_length = 4 * size[1]
    top, bottom = runs[0][0] // row_length, min(-(-runs[-1][1] // row_length), size[0])
    rows = np.zeros((bottom - top) * row_length, np.uint8)
    for start, stop, words in runs:
        rows[start - top * row_length : stop - top * row_length] = words
    alpha = rows[3::4].reshape(-1, size[1])
    return Patch(0, top, alpha > alpha.max() // 2)


def encode_brush(patch: Patch, size: Size) -> list[int]:
    """Writes repeated runs only, each with the widest length field."""
    lengths, max_length = 4 * compute_run_lengths(patch, size), 1 << _LENGTH_WIDTHS[-1]
    piece_counts = -(-lengths // max_length)
    piece_lengths = np.full(piece_counts.sum(), max_length)
    piece_lengths[piece_counts.cumsum()[lengths > 0] - 1] = (lengths[lengths > 0] - 1) % max_length + 1
    words = np.repeat(np.arange(len(lengths)) % 2 * 255, piece_counts)
    runs = (0b111 << 24 | (piece_lengths - 1) << 8 | words).astype(">u4")
    header = f"{4 * size[0] * size[1]:032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in _LENGTH_WIDTHS)
    run_bits = np.unpackbits(runs.view(np.uint8)).reshape(-1, 32)[:, 5:]
    return np.packbits(np.append(np.frombuffer(header.encode(), np.uint8) - ord("0"), run_bits)).tolist()
