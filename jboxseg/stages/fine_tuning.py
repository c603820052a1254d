"""Initializes a network from a trained model, whose classes and outputs may differ. Classes are joined by name."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jboxseg.errors import UserError
from jboxseg.inference.model_files import ModelMetadata, load_model
from jboxseg.models.network import LAST_LAYERS
from jboxseg.ops import platform
from jboxseg.structures.classes import BACKGROUND
from jboxseg.tasks.outputs import Outputs
from jboxseg.training.state import Variables

log = logging.getLogger(__name__)
_NEW_CLASS_LOG_ODDS = -4.0
"""A new class starts with these log odds against background, so the trained model's labels are unchanged."""
_Channel = tuple[str, str | int]
"""A field of `Outputs`, and a class name or an index within the field."""


def load_trained_variables(directory: Path, variables: Variables, metadata: ModelMetadata) -> Variables:
    """Returns `variables`, of the network of `metadata`, with every weight that the model in `directory` provides."""
    stored_metadata, stored_variables = load_model(directory)
    if (architecture := stored_metadata.architecture) != metadata.architecture:
        raise UserError(f"model.weights: {directory} is a {architecture}. Set model.name={architecture}.")
    stored, initial = map(traverse_util.flatten_dict, (stored_variables, variables))
    stored_channels, channels = _list_channels(stored_metadata), _list_channels(metadata)
    if stored_channels != channels:
        shared_names = [name for name in metadata.classes.names if name in stored_metadata.classes.names]
        log.info("%s has other classes or outputs. Kept classes: %s.", directory, ", ".join(shared_names) or "none")
        stored = {key: value for key, value in stored.items() if key in initial or key[1] not in LAST_LAYERS}
        for key, (axis, is_fused) in _find_output_axes(metadata).items():
            source, target = (
                [channel for channel in listed if (channel[0] == "fused_edges") == is_fused]
                for listed in (stored_channels, channels)
            )
            weight = stored.pop(key, None)
            if weight is not None and (weight.shape[axis], initial[key].shape[axis]) == (len(source), len(target)):
                old, new = (np.moveaxis(x, axis, 0) for x in (weight, initial[key]))
                joined = _join_channels(dict(zip(source, old, strict=True)), target, new, is_bias=key[-1] == "bias")
                stored[key] = np.ascontiguousarray(np.moveaxis(joined, 0, axis))
    if unknown_keys := stored.keys() - initial.keys():
        name = "/".join(min(unknown_keys))
        raise UserError(f"model.weights: {directory} has the weight {name}, which the model lacks.")
    return traverse_util.unflatten_dict(initial | stored)


def _list_channels(metadata: ModelMetadata) -> list[_Channel]:
    """Identifies each channel of the output tensor."""
    channels: list[_Channel] = []
    for field, width in zip(Outputs._fields, metadata.output_layout.widths, strict=True):
        # A field that has no channel for background omits the first name.
        names = metadata.classes.names_with_background[::-1][:width][::-1]
        channels += [(field, name) for name in (range(width) if "box" in field else names)]
    return channels


def _find_output_axes(metadata: ModelMetadata) -> dict[tuple[str, ...], tuple[int, bool]]:
    """Returns the weights that grow with the outputs: the axis that grows, and whether it indexes the fused edges."""
    network = metadata.build_network()
    larger = network.clone(outputs=network.outputs + 3, edges=network.edges and network.edges + 1)

    def compute_shapes(module: Any) -> dict[tuple[str, ...], Any]:
        with platform.plain_forms(True):
            variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
        return {key: np.array(leaf.shape) for key, leaf in traverse_util.flatten_dict(variables).items()}

    shapes, larger_shapes = compute_shapes(network), compute_shapes(larger)
    growths = {key: larger_shapes[key] - shape for key, shape in shapes.items()}
    return {key: (int(growth.argmax()), growth.max() == 1) for key, growth in growths.items() if growth.any()}


def _join_channels(
    stored: dict[_Channel, np.ndarray], channels: list[_Channel], initial: np.ndarray, is_bias: bool
) -> np.ndarray:
    """Returns `initial` `[channels, ...]` with the `stored` values. A lone logit is relative to background."""
    joined = np.stack([stored.get(channel, value) for channel, value in zip(channels, initial, strict=True)])
    logit_channels, background_channel = [c for c in channels if c[0] == "logits"], ("logits", BACKGROUND)
    if any(channel in stored for channel in logit_channels if channel != background_channel):
        background = stored.get(background_channel, np.zeros_like(joined[0]))
        for index, channel in enumerate(logit_channels):
            is_new_class = channel not in stored and channel != background_channel
            joined[index] = stored.get(channel, background) + _NEW_CLASS_LOG_ODDS * (is_bias and is_new_class)
        if background_channel not in channels:
            joined[0] -= background
    else:
        joined[: len(logit_channels)] = initial[: len(logit_channels)]
    return joined
