"""One record for each pretrained backbone, and the loaders that convert their tensors to Flax variables."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jboxseg.errors import UserError
from jboxseg.models.dinov2 import PATCH_SIDE
from jboxseg.models.hub import read_tensors, resolve_weights
from jboxseg.models.network import FROZEN
from jboxseg.ops.augment import IMAGENET_NORMALIZATION, ColorNormalization

Variables = dict[str, Any]

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class Backbone(NamedTuple):
    repository: str
    """The Hugging Face repository of the default weights."""
    revision: str
    normalization: ColorNormalization
    """The input normalization that the weights were trained with."""
    load: Callable[[Variables, Path], Variables]
    """Returns a network's variables, with the backbone's replaced by those of a safetensors file."""
    is_frozen: bool = False
    """The backbone never trains, so it cannot start from random weights."""


def load_backbones(variables: Variables, backbones: Sequence[Backbone], sources: Sequence[str]) -> Variables:
    """Loads each backbone from the corresponding item of `model.weights`. The single source `none` loads nothing."""
    if list(sources) == ["none"] and not any(backbone.is_frozen for backbone in backbones):
        return variables
    if len(sources) != len(backbones) or "none" in sources:
        expected = "has no pretrained backbone, so it takes auto, none or a run directory"
        if backbones:
            defaults = ",".join(backbone.repository for backbone in backbones)
            expected = f"takes one file or repository for each backbone, as in {defaults}"
        raise UserError(
            f"model.weights is {','.join(sources)}, but this model.name {expected}. "
            "model.name=resnet18 and model.name=erfnet can train from random weights."
        )
    for backbone, source in zip(backbones, sources, strict=True):
        path = resolve_weights(source, backbone.repository, backbone.revision, config_key="model.weights")
        variables = backbone.load(variables, path)
    return variables


def load_resnet(variables: Variables, path: Path) -> Variables:
    """Replaces the module `encoder` by the tensors of a file with timm's names."""
    tensors, flat = read_tensors(path), traverse_util.flatten_dict(variables)
    for key in [key for key in flat if key[1] == "encoder"]:
        # `FrozenResNet` adds two levels: its variable's name, and a collection.
        modules = key[4:-1] if key[0] == FROZEN else key[2:-1]
        name = ".".join([*(re.sub(r"_(\d+)$", r".\1", part) for part in modules), _TORCH_NAMES[key[-1]]])
        value = tensors.get(name, np.empty(0))
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
        if value.shape != flat[key].shape:
            raise UserError(f"model.weights: {path} does not match model.name: {name} is missing or has another shape.")
        flat[key] = np.ascontiguousarray(value, np.float32)
    return traverse_util.unflatten_dict(flat)


def load_dinov2(variables: Variables, path: Path) -> Variables:
    """Replaces the module `transformer` by the tensors of a file with the names of `transformers.Dinov2Model`."""
    try:
        folded = _fold_dinov2_tensors(read_tensors(path))
        weights = {
            name: np.ascontiguousarray(folded[name].reshape(initial.shape), np.float32)
            for name, initial in variables[FROZEN]["transformer"].items()
        }
    except (KeyError, ValueError) as error:
        raise UserError(f"{path} is not DINOv2-small, which model.weights must name first.") from error
    return variables | {FROZEN: variables[FROZEN] | {"transformer": weights}}


def _fold_dinov2_tensors(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the weights of `dinov2.Transformer` by their stored keys, with all scales folded into linear layers."""

    def read_layers(prefix: str, *names: str) -> list[np.ndarray]:
        return [np.concatenate([tensors[f"{prefix}{name}.{kind}"] for name in names]) for kind in ("weight", "bias")]

    # The kernel includes a resize from 16-pixel patches to DINOv2's 14, so that all strides are powers of 2.
    kernel, bias = read_layers("embeddings.", "patch_embeddings.projection")
    resize = np.asarray(jax.image.resize(np.eye(PATCH_SIDE), (kernel.shape[-1], PATCH_SIDE), "bicubic"))
    position_embedding = tensors["embeddings.position_embeddings"][0]
    folded = {
        "patch": (resize.T @ kernel @ resize).transpose(2, 3, 1, 0),
        "places": position_embedding[1:] + bias,
        "first": tensors["embeddings.cls_token"] + position_embedding[0],
    }
    qkv = [f"attention.attention.{part}" for part in ("query", "key", "value")]
    branches = ("qkv", qkv, "out", "attention.output.dense"), ("fc1", ["mlp.fc1"], "fc2", "mlp.fc2")
    for block in range(sum(name.endswith("norm1.weight") for name in tensors)):
        prefix = f"encoder.layer.{block}."
        for branch, (input_key, input_layers, output_key, output_layer) in enumerate(branches, 1):
            gain, shift = read_layers(prefix, f"norm{branch}")
            kernel, bias = read_layers(prefix, *input_layers)
            folded |= {f"{input_key}{block}": (kernel * gain).T, f"{input_key}{block}_bias": bias + kernel @ shift}
            scale = tensors[f"{prefix}layer_scale{branch}.lambda1"]
            kernel, bias = read_layers(prefix, output_layer)
            folded |= {f"{output_key}{block}": kernel.T * scale, f"{output_key}{block}_bias": bias * scale}
    return folded


DINOV2_SMALL = Backbone(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    IMAGENET_NORMALIZATION,
    load_dinov2,
    is_frozen=True,
)
RESNETS = {
    depth: Backbone(f"timm/resnet{depth}.a1_in1k", revision, IMAGENET_NORMALIZATION, load_resnet)
    for depth, revision in (
        (18, "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        (50, "767268603ca0cb0bfe326fa87277f19c419566ef"),
        (101, "main"),
    )
}
"""By depth."""
