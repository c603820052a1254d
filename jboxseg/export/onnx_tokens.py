"""`ops.tokens` as ONNX nodes on NCHW tensors, with sizes that the graph computes at run time."""

import functools
from collections.abc import Callable

import numpy as np

from jboxseg.ops import tokens

Add = Callable[..., str]
"""`onnx_graph.Graph.add`."""


def transpose_to_nchw(constant: np.ndarray) -> np.ndarray:
    return np.transpose(constant, (0, 3, 1, 2))


def _plan_windows(add: Add, grid: str, axis: int) -> tuple[str, str, str, str]:
    """As `tokens._plan_windows`, for an axis of `grid`. The count and the side have one element."""

    def add_range(stop: str) -> str:
        return add("Range", 0, add("Squeeze", stop), 1)

    length = add("Shape", grid, start=axis, end=axis + 1)
    count, side = add("Div", add("Add", length, tokens.WINDOW - 1), tokens.WINDOW), add("Min", length, tokens.WINDOW)
    gaps, cells = add("Max", add("Sub", count, 1), 1), add_range(length)
    starts = add("Div", add("Add", add("Mul", add_range(count), add("Sub", length, side)), add("Div", gaps, 2)), gaps)
    window_indices = add("Div", add("Mul", add("Add", add("Mul", cells, 2), 1), count), add("Mul", length, 2))
    cell_indices = add("Reshape", add("Add", add("Unsqueeze", starts, [1]), add_range(side)), [-1])
    return (
        count,
        side,
        cell_indices,
        add("Sub", add("Add", add("Mul", window_indices, side), cells), add("Gather", starts, window_indices)),
    )


def _to_windows(add: Add, channels: int, grid: str) -> str:
    (row_count, height, rows, _), (column_count, width, columns, _) = (
        _plan_windows(add, grid, 2),
        _plan_windows(add, grid, 3),
    )
    tiles = add("Gather", add("Gather", grid, rows, axis=2), columns, axis=3)
    tiles = add("Reshape", tiles, add("Concat", [-1, channels], row_count, height, column_count, width, axis=0))
    shape = add("Concat", [-1, channels], height, width, axis=0)
    return add("Reshape", add("Transpose", tiles, perm=[0, 2, 4, 1, 3, 5]), shape)


def _from_windows(add: Add, channels: int, windows: str, like: str) -> str:
    (row_count, height, _, rows), (column_count, width, _, columns) = (
        _plan_windows(add, like, 2),
        _plan_windows(add, like, 3),
    )
    tiles = add("Reshape", windows, add("Concat", [-1], row_count, column_count, [channels], height, width, axis=0))
    shape = add("Concat", [-1, channels], add("Mul", row_count, height), add("Mul", column_count, width), axis=0)
    tiles = add("Reshape", add("Transpose", tiles, perm=[0, 3, 1, 4, 2, 5]), shape)
    return add("Gather", add("Gather", tiles, rows, axis=2), columns, axis=3)


def _resize_positions(add: Add, channels: int, embedding: np.ndarray, like: str, **kernel: float) -> str:
    shape = add("Concat", [1], add("Shape", like, start=1), axis=0)
    return add("Resize", transpose_to_nchw(embedding), "", "", shape, mode="cubic", **kernel)


def _to_sequence(add: Add, channels: int, grid: str, class_token: np.ndarray) -> str:
    shape = add("Concat", add("Shape", grid, end=1), [channels, 1, 1], axis=0)
    class_tokens = add("Expand", transpose_to_nchw(class_token), shape)
    return add("Concat", class_tokens, add("Reshape", grid, [0, channels, 1, -1]), axis=3)


def _to_grid(add: Add, channels: int, sequence: str, like: str) -> str:
    shape = add("Concat", [0, channels], add("Shape", like, start=2), axis=0)
    return add("Reshape", add("Slice", sequence, [1], [np.iinfo(np.int64).max], [3]), shape)


def _add_layer_norm(add: Add, channels: int, x: str) -> str:
    channels_last = add("Transpose", x, perm=[0, 2, 3, 1])
    normed = add("LayerNormalization", channels_last, np.ones(channels, np.float32), epsilon=tokens.EPSILON)
    return add("Transpose", normed, perm=[0, 3, 1, 2])


def _add_attention(add: Add, channels: int, qkv: str) -> str:
    heads = add("Reshape", qkv, [0, 3, channels // tokens.HEAD_CHANNELS, tokens.HEAD_CHANNELS, -1])
    q, k, v = (add("Gather", heads, i, axis=1) for i in range(3))
    scores = add("MatMul", add("Transpose", add("Div", q, np.float32(tokens.HEAD_CHANNELS**0.5)), perm=[0, 1, 3, 2]), k)
    attended = add("MatMul", add("Softmax", scores), add("Transpose", v, perm=[0, 1, 3, 2]))
    return add("Reshape", add("Transpose", attended, perm=[0, 1, 3, 2]), [0, channels, 1, -1])


OPERATIONS: dict[str, Add] = {
    "to_windows": _to_windows,
    "from_windows": _from_windows,
    "resize_positions_pytorch": functools.partial(_resize_positions, cubic_coeff_a=-0.75),
    "resize_positions_keys": functools.partial(_resize_positions, cubic_coeff_a=-0.5, exclude_outside=1),
    "to_sequence": _to_sequence,
    "to_grid": _to_grid,
    "layer_norm": _add_layer_norm,
    "attention": _add_attention,
}
"""By name. Each takes an `Add` and its output's channels, then the function's arguments."""
