"""Serializes a model, with its resizing and padding, as ONNX, and verifies it in onnxruntime."""

import json
import logging
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from jboxseg.data import scenes
from jboxseg.errors import UserError
from jboxseg.export import onnx_images
from jboxseg.export.onnx_graph import Graph
from jboxseg.export.signature import get_input_dtype, select_outputs
from jboxseg.inference.predictor import Predictor
from jboxseg.inference.reductions import MAX_LOG_DISTANCE
from jboxseg.inference.runner import apply_network
from jboxseg.io import images
from jboxseg.structures.image_size import Size
from jboxseg.tasks.outputs import BOX_DISTANCE_UNIT

log = logging.getLogger(__name__)
_OPSET = 18
_PROVIDERS = ["CPUExecutionProvider"]


def serialize_onnx(predictor: Predictor, size: Size | None = None) -> bytes:
    """Returns a model for any batch and image size or, with `size`, for one image of that height and width.

    `labels` has the size of the image. The other outputs have the working size, since a runtime computes every
    output, requested or not, and at the image's size they would take most of the memory.
    """
    content = _build_model(predictor, None).SerializeToString()
    _verify_outputs(content, predictor)
    return _fold_constants(_build_model(predictor, size)).SerializeToString() if size else content


def _build_model(predictor: Predictor, fixed_size: Size | None) -> onnx.ModelProto:
    graph, opsets = _build_graph(predictor, fixed_size), [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="jboxseg")
    metadata = predictor.model_metadata
    properties = {"classes": predictor.classes, "max_side": metadata.max_side, "intensity_max": metadata.intensity_max}
    properties["unboxed"] = metadata.classes.unboxed
    helper.set_model_props(model, {key: json.dumps(value) for key, value in properties.items()})
    onnx.checker.check_model(model)
    return model


def _build_graph(predictor: Predictor, fixed_size: Size | None) -> onnx.GraphProto:
    metadata, graph = predictor.model_metadata, Graph()
    add, input_dtype, class_count = graph.add, get_input_dtype(metadata), len(metadata.classes.names)
    image_axes: list[str | int] = ["batch", "height", "width"]
    working_axes: list[str | int] = ["batch", "working_height", "working_width"]
    if fixed_size:
        image_axes, working_axes = [1, *fixed_size], [1, *images.compute_working_size(fixed_size, metadata.max_side)]
    is_resized = metadata.max_side > 0 and image_axes != working_axes

    size = working_size = add("Shape", "image", start=1, end=3)
    x = add("Cast", "image", to=TensorProto.FLOAT)
    if input_dtype == np.uint16:
        x = add("Clip", add("Round", add("Mul", x, np.float32(255 / metadata.intensity_max))), *np.float32([0, 255]))
    if is_resized:
        working_size = onnx_images.add_working_size(add, size, metadata.max_side)
        x = onnx_images.add_downsampling(add, x, working_size)
    x = add("Transpose", x, perm=[0, 3, 1, 2])
    x = onnx_images.add_padding(add, x, working_size, metadata.architecture_spec.repeats_border)

    variables = jax.device_get(predictor.variables)
    trace = jax.make_jaxpr(
        lambda pixels: metadata.output_layout.split_tensor(apply_network(metadata, variables, pixels)),
        return_shape=True,
    )
    jaxpr, shapes = trace(np.zeros((1, 64, 64, 3), np.float32))
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.add_jaxpr(jaxpr, x))
    declared_outputs = []

    def add_output(name: str, planes: str, channel_count: int) -> str:
        planes = add("Slice", planes, [0, 0], working_size, [2, 3])
        add("Transpose", planes, perm=[0, 2, 3, 1], output=name)
        declared_outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [*working_axes, channel_count]))
        return planes

    if metadata.has_regions:
        declared_outputs.append(helper.make_tensor_value_info("labels", TensorProto.UINT8, image_axes))
        logits = add("Pad", outputs.logits, [0, 1, 0, 0, 0, 0, 0, 0]) if class_count == 1 else outputs.logits
        logits = add_output("logits", logits, class_count + 1)
        if is_resized:
            labels = add("Squeeze", onnx_images.add_label_upsampling(add, logits, class_count + 1, size), [1])
        else:
            labels = add("ArgMax", logits, axis=1, keepdims=0)
        add("Cast", labels, to=TensorProto.UINT8, output="labels")
    if metadata.has_edges:
        add_output("edges", add("Sigmoid", outputs.fused_edges), class_count)
    if metadata.has_boxes:
        ratios = add("Exp", add("Min", outputs.log_box_distances, np.float32(MAX_LOG_DISTANCE)))
        add_output("box_distances", add("Mul", ratios, np.float32(BOX_DISTANCE_UNIT)), 4)
        add_output("box_quality", add("Sigmoid", outputs.box_quality), 1)
    image = helper.make_tensor_value_info("image", helper.np_dtype_to_tensor_dtype(input_dtype), [*image_axes, 3])
    return helper.make_graph(graph.nodes, metadata.architecture, [image], declared_outputs, graph.constants)


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces the size computations of a fixed-size model by constants, which OpenCV requires."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(directory, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, _PROVIDERS)
        folded = onnx.load(options.optimized_model_filepath)
    # onnxruntime also lists its own operator sets, which the folded graph does not use.
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    return folded


def _verify_outputs(content: bytes, predictor: Predictor) -> None:
    """Compares onnxruntime with the model, on a batch and a size that it was not traced with."""
    metadata = predictor.model_metadata
    size = images.compute_working_size((90, 300), metadata.max_side)
    batch = np.stack([scenes.generate_scene(np.random.default_rng(seed), size)[0] for seed in (0, 1)])
    reference = Predictor(metadata, predictor.variables, precision="float32")
    outputs = np.stack([reference.predict_outputs(image) for image in batch])
    if get_input_dtype(metadata) == np.uint16:
        batch = np.rint(batch * (metadata.intensity_max / 255)).astype(np.uint16)
    session = onnxruntime.InferenceSession(content, providers=_PROVIDERS)
    expected = select_outputs(metadata, metadata.output_layout.split_tensor(outputs))
    pairs = zip(expected.values(), session.run(list(expected), {"image": batch}), strict=True)
    error = max(float(np.abs(a - b).max() / max(1.0, np.abs(a).max())) for a, b in pairs)
    if not error < 1e-3:
        raise UserError(f"Nothing was written: onnxruntime differs from the model by {error:.1e}. Please report this.")
    log.info("onnxruntime agrees with the model to %.0e of its largest output.", error)
