"""A trained model as one directory: `model.json` and `model.safetensors`."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from jboxseg import models
from jboxseg.errors import UserError
from jboxseg.io.files import check_keys, read_versioned_json, write_bytes, write_json
from jboxseg.models.hub import read_tensors
from jboxseg.models.network import Network
from jboxseg.ops.platform import plain_forms
from jboxseg.structures.classes import Classes
from jboxseg.tasks.outputs import OutputLayout

FORMAT = 4
_STORED_FIELDS = {
    "architecture": "architecture",
    "outputs": "output_count",
    "max_side": "max_side",
    "edges": "has_edges",
    "regions": "has_regions",
    "box_side": "box_crop_side",
    "precision": "precision",
    "position_resize": "position_resize",
    "intensity_max": "intensity_max",
    "boxes": "has_boxes",
    "log_variance": "is_variance_log",
}
"""The keys of `model.json` other than `format`, `classes` and `unboxed`, with their fields in `ModelMetadata`."""
_ADDED_KEYS: dict[int, dict[str, Any]] = {
    2: {"edges": False, "regions": True},
    3: {"box_side": 96},
    4: {"precision": "auto", "position_resize": "keys", "intensity_max": 65535, "boxes": False, "log_variance": False},
}
"""For each format, the keys that it added, with the values that earlier formats imply."""


class ModelMetadata(NamedTuple):
    """Everything that prediction needs other than the weights."""

    architecture: str
    classes: Classes
    output_count: int
    """The number of output channels. See `output_layout`."""
    max_side: int
    has_edges: bool = False
    has_regions: bool = True
    """The logits were trained. This is false only for some edge models."""
    box_crop_side: int = 96
    """A `close_up` labeller resizes each box crop to a square of this side."""
    precision: str = "auto"
    """The run's `train.precision`."""
    position_resize: str = "pytorch"
    """See `Network`."""
    intensity_max: int = 65535
    """The pixel value of a 16-bit image that maps to 255."""
    has_boxes: bool = False
    """Each pixel predicts its object's box, which separates touching objects."""
    is_variance_log: bool = False
    """The run had `method.variance=exponential`."""

    @property
    def architecture_spec(self) -> models.Architecture:
        return models.architecture(self.architecture)

    @property
    def output_layout(self) -> OutputLayout:
        layout = OutputLayout(len(self.classes.names), has_edges=self.has_edges, has_boxes=self.has_boxes)
        return layout._replace(
            has_variance=self.output_count > layout.channel_count, is_variance_log=self.is_variance_log
        )

    def build_network(self, axis_name: str | None = None, remat: bool = False) -> Network:
        edge_count = len(self.classes.names) * self.has_edges
        return self.architecture_spec.build(
            self.output_count, axis_name, edges=edge_count, remat=remat, position_resize=self.position_resize
        )


def save_model(directory: Path, metadata: ModelMetadata, variables: dict[str, Any]) -> None:
    flat = {name: np.ascontiguousarray(x) for name, x in traverse_util.flatten_dict(variables, sep="/").items()}
    write_bytes(directory / "model.safetensors", safetensors.numpy.save(flat))
    stored = {"format": FORMAT, "classes": metadata.classes.names, "unboxed": metadata.classes.unboxed}
    stored |= {key: getattr(metadata, field) for key, field in _STORED_FIELDS.items()}
    write_json(directory / "model.json", stored)


def load_model(directory: Path) -> tuple[ModelMetadata, dict[str, Any]]:
    """Reads a model directory, or the one inside a run directory."""
    for model_directory in (directory, directory / "model"):
        if (model_directory / "model.json").is_file():
            metadata = _read_metadata(model_directory / "model.json")
            return metadata, _read_weights(model_directory / "model.safetensors", metadata)
    raise UserError(f"{directory} holds no trained model. Give the --workdir of a run that has saved a checkpoint.")


def _read_metadata(path: Path) -> ModelMetadata:
    stored = read_versioned_json(path, FORMAT)
    for version, added in _ADDED_KEYS.items():
        if int(stored["format"]) < version:
            stored = added | stored
    check_keys(path, stored, ["format", "classes", "unboxed", *_STORED_FIELDS])
    classes = Classes(tuple(stored["classes"]), tuple(stored["unboxed"]))
    return ModelMetadata(classes=classes, **{field: stored[key] for key, field in _STORED_FIELDS.items()})


def _read_weights(path: Path, metadata: ModelMetadata) -> dict[str, Any]:
    """Reads the variables, whose keys and shapes must be those of the network that `metadata` describes."""
    weights, expected = read_tensors(path), traverse_util.flatten_dict(compute_variable_shapes(metadata), sep="/")
    check_keys(path, weights, expected)
    for key, leaf in expected.items():
        if weights[key].shape != leaf.shape:
            raise UserError(f"{path}: {key} has shape {weights[key].shape}, but model.json implies {leaf.shape}.")
    return traverse_util.unflatten_dict(weights, sep="/")


@functools.cache
def compute_variable_shapes(metadata: ModelMetadata) -> dict[str, Any]:
    """Returns the network's variables as `jax.ShapeDtypeStruct`."""
    image = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
    with plain_forms(True):
        return jax.eval_shape(lambda x: metadata.build_network().init(jax.random.key(0), x), image)
