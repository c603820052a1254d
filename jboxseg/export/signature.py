"""The input and the outputs that the ONNX and StableHLO exports share."""

from typing import Any

import jax
import numpy as np

from jboxseg.inference.model_files import ModelMetadata
from jboxseg.inference.reductions import compute_box_distances
from jboxseg.tasks.outputs import Outputs


def get_input_dtype(metadata: ModelMetadata) -> np.dtype:
    """uint16 for a model with its own intensity scale, which the export then applies. Otherwise uint8."""
    return np.dtype(np.uint8 if metadata.intensity_max == np.iinfo(np.uint16).max else np.uint16)


def select_outputs(metadata: ModelMetadata, outputs: Outputs) -> dict[str, Any]:
    """The floating-point outputs of an export, by name."""
    selected = {"logits": outputs.class_logits} if metadata.has_regions else {}
    if metadata.has_edges:
        selected["edges"] = jax.nn.sigmoid(outputs.fused_edges)
    if metadata.has_boxes:
        selected["box_distances"] = compute_box_distances(outputs)
        selected["box_quality"] = jax.nn.sigmoid(outputs.box_quality)
    return selected
