"""The resizing and padding of `Predictor`, as ONNX nodes on NCHW tensors. A size is an int64 tensor of (H, W)."""

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from jboxseg.export.onnx_tokens import Add
from jboxseg.inference.tiling import PADDED_SIDES
from jboxseg.structures.batch import MEAN_COLOR

_MIN_STRIP_COUNT = 16
"""Images are resized in at least this many strips of rows, which divides the memory of the intermediate tensors."""


def add_working_size(add: Add, size: str, max_side: int) -> str:
    """As `images.compute_working_size`, for a positive `max_side`."""
    sides = add("Cast", size, to=TensorProto.DOUBLE)
    scale = add("Min", add("Div", float(max_side), add("ReduceMax", sides)), 1.0)
    return add("Cast", add("Max", add("Round", add("Mul", sides, scale)), 1.0), to=TensorProto.INT64)


def add_downsampling(add: Add, x: str, size: str) -> str:
    """Pillow's antialiased bilinear resize, in NHWC layout. TensorRT rejects `Resize` with `antialias=1`."""
    # Merging width and channels avoids a transposed copy at the full size.
    merged = add("Unsqueeze", add("Reshape", x, [0, 0, -1]), [1])
    x = add("Reshape", add("Squeeze", _add_row_resize(add, merged, add("Gather", size, 0)), [1]), [0, 0, -1, 3])
    x = _add_row_resize(add, add("Transpose", x, perm=[0, 3, 2, 1]), add("Gather", size, 1))
    return add("Transpose", x, perm=[0, 3, 2, 1])


def _add_row_resize(
    add: Add, x: str, row_count: str, strip_count: int = _MIN_STRIP_COUNT, add_strip_nodes: Callable[[str], str] = str
) -> str:
    """Computes each output row as a weighted sum of the input rows under a triangle filter.

    `add_strip_nodes` transforms each strip of output rows before the next one is computed.
    """
    zero, half, one, two = np.float32([0, 0.5, 1, 2])
    height, output_height = (
        add("Cast", length, to=TensorProto.FLOAT) for length in (add("Gather", add("Shape", x), 2), row_count)
    )
    ratio = add("Div", height, output_height)
    radius = add("Max", ratio, one)
    padded_height = add("Mul", add("Ceil", add("Div", output_height, np.float32(strip_count))), np.float32(strip_count))
    output_rows = add("Min", add("Range", half, padded_height, one), add("Sub", output_height, half))
    # In input rows. `rows` and `weights` are `[strip_count, strip height, taps]`.
    centres = add("Sub", add("Mul", add("Reshape", output_rows, [strip_count, -1, 1]), ratio), half)
    taps = add("Range", one, add("Add", add("Ceil", add("Mul", radius, two)), half), one)
    rows = add("Add", add("Floor", add("Sub", centres, radius)), taps)
    valid_rows = add("Clip", rows, zero, add("Sub", height, one))
    triangle = add("Relu", add("Sub", radius, add("Abs", add("Sub", rows, centres))))
    weights = add("Where", add("Equal", rows, valid_rows), triangle, zero)
    weights = add("Div", weights, add("ReduceSum", weights, [2]))
    indices = add("Cast", valid_rows, to=TensorProto.INT64)

    def add_strip(strip: int) -> str:
        windows = add("Gather", x, add("Gather", indices, strip), axis=2)
        sums = add("MatMul", add("Unsqueeze", add("Gather", weights, strip), [1]), windows)
        return add_strip_nodes(add("Squeeze", sums, [3]))

    # OpenCV would keep each input of a single `Concat` in the large buffer of an intermediate tensor.
    strips = functools.reduce(functools.partial(add, "Concat", axis=2), map(add_strip, range(strip_count)))
    return add("Slice", strips, [0], add("Unsqueeze", row_count, [0]), [2])


def add_padding(add: Add, x: str, size: str, repeats_border: bool) -> str:
    """Pads as `Predictor` does, since the outputs depend on it. Longer sides are padded to multiples of 128."""
    column = add("Unsqueeze", size, [1])
    rounded = add("Max", add("Mul", add("Div", add("Add", column, 127), 128), 128), PADDED_SIDES[-1])
    candidates = add("Where", add("LessOrEqual", column, list(PADDED_SIDES)), list(PADDED_SIDES), rounded)
    padding = add("Concat", [0] * 6, add("Sub", add("ReduceMin", candidates, [1], keepdims=0), size), axis=0)
    mean = np.array(MEAN_COLOR, np.float32).reshape(1, 3, 1, 1)
    return add("Add", add("Pad", add("Sub", x, mean), padding, mode="edge" if repeats_border else "constant"), mean)


def add_label_upsampling(add: Add, logits: str, label_count: int, size: str) -> str:
    """Returns the argmax `[N, 1, *size]` of the bilinearly resized logits, as floats.

    It uses at least `label_count` strips, so that memory does not depend on that count.
    """

    def add_labels(strip: str) -> str:
        shape = add("Concat", add("Shape", strip, end=3), add("Slice", size, [1], [2]), axis=0)
        labels = add("ArgMax", add("Resize", strip, "", "", shape, mode="linear"), axis=1)
        return add("Cast", labels, to=TensorProto.FLOAT)

    return _add_row_resize(add, logits, add("Gather", size, 0), max(label_count, _MIN_STRIP_COUNT), add_labels)
