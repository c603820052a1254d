"""A network's jaxpr as ONNX nodes, so that no model is written a second time for export.

The jaxpr is traced at one size and the nodes must serve all, so only operations that do not mention the
size are translated: jitted layers, identified by name, and elementwise arithmetic. Values that do not
depend on the image are computed here and stored as constants.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from jax.extend import core

from jboxseg.export import onnx_tokens

type Value = str | np.ndarray
"""The name of an NCHW tensor in the graph, or a constant in JAX's own layout."""

_ELEMENTWISE = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "max": "Max", "erf": "Erf"}


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Appends a node and returns its output's name. An input that is not a name is stored as a constant."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
                value = self.constants[-1].name
            names.append(value)
        output = output or f"{op}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, names, [output], **attributes))
        return output

    def add_jaxpr(self, closed: core.ClosedJaxpr, *arguments: Value) -> list[Value]:
        jaxpr = closed.jaxpr
        values: dict[Any, Value] = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read_atom(atom: Any) -> Value:
            return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            values |= zip(
                equation.outvars,
                self._add_equation(equation, [read_atom(atom) for atom in equation.invars]),
                strict=True,
            )
        return [read_atom(atom) for atom in jaxpr.outvars]

    def _add_equation(self, equation: core.JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        inner = params.get("jaxpr") or params.get("call_jaxpr")
        if params.get("name") == "conv_transpose":
            kernel = np.asarray(inputs[1]).transpose(3, 2, 0, 1)
            pad = (kernel.shape[-1] - 1) // 2
            return [
                self.add("ConvTranspose", inputs[0], kernel, strides=[2, 2], pads=[pad] * 4, output_padding=[pad] * 2)
            ]
        if params.get("name") == "upsample":
            factor = shape[1] // equation.invars[0].aval.shape[1]  # type: ignore[attr-defined]
            return [self.add("Resize", inputs[0], "", np.array([1, 1, factor, factor], np.float32), mode="linear")]
        if params.get("name") == "relu":
            return [self.add("Relu", inputs[0])]
        if params.get("name") in onnx_tokens.OPERATIONS:
            return [onnx_tokens.OPERATIONS[params["name"]](self.add, shape[-1], *inputs)]
        if inner is not None:
            return self.add_jaxpr(inner, *inputs)
        if not any(isinstance(value, str) for value in inputs):
            return [np.asarray(equation.primitive.bind(*inputs, **params))]
        if name in _ELEMENTWISE:
            operands = (v if isinstance(v, str) or not np.ndim(v) else onnx_tokens.transpose_to_nchw(v) for v in inputs)
            return [self.add(_ELEMENTWISE[name], *operands)]
        if name == "dot_general" and params["dimension_numbers"] == (((3,), (0,)), ((), ())):
            return [self.add("Conv", inputs[0], np.transpose(inputs[1])[..., None, None])]
        if name == "conv_general_dilated":
            kernel, pads = np.asarray(inputs[1]).transpose(3, 2, 0, 1), np.transpose(params["padding"]).ravel().tolist()
            return [
                self.add(
                    "Conv",
                    inputs[0],
                    kernel,
                    strides=params["window_strides"],
                    dilations=params["rhs_dilation"],
                    pads=pads,
                )
            ]
        if name == "reduce_window_max":
            size, pads = params["window_dimensions"][1:3], np.transpose(params["padding"][1:3]).ravel().tolist()
            return [self.add("MaxPool", inputs[0], kernel_shape=size, strides=params["window_strides"][1:3], pads=pads)]
        if name == "concatenate" and params["dimension"] == 3:
            return [self.add("Concat", *inputs, axis=1)]
        if name == "slice":
            return [self.add("Slice", inputs[0], params["start_indices"][3:], params["limit_indices"][3:], [1])]
        raise NotImplementedError(f"{name} has no ONNX translation")
