"""A labeller's directory: `labeller.json` and, if it was adapted, `labeller.safetensors`."""

import functools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from jboxseg import config
from jboxseg.errors import UserError
from jboxseg.io import cache, storage
from jboxseg.io.files import check_keys, read_versioned_json, write_bytes, write_json
from jboxseg.labeller.labeller import Labeller
from jboxseg.labeller.networks import ContextNetwork, CropNetwork
from jboxseg.labeller.published import PublishedWeights
from jboxseg.models import hub
from jboxseg.ops import platform, runtime

FORMAT = 1
METADATA_FILE, WEIGHTS_FILE = "labeller.json", "labeller.safetensors"
_KEYS = (
    "format",
    "size",
    "crop_side",
    "whole_image_weight",
    "fingerprint",
    "object_iou",
    "held_out_objects",
    "images",
    "checksum",
)


class LabellerMetadata(NamedTuple):
    size: str
    crop_side: int = 0
    whole_image_weight: float = 1.0
    """The weight of SAM's published network. The adapted network has the rest, and is stored only if that is not 0."""
    fingerprint: str = ""
    """Identifies the masks and the config that it was fitted with."""
    object_iou: float | None = None
    """On the held-out objects, if there were enough masks to hold any out."""
    held_out_object_count: int = 0
    image_digests: tuple[str, ...] = ()
    """The file digests of the images whose masks it has seen."""
    checksum: int = 0
    """From `compute_checksum`, if there is a crop network."""


def describe_labeller(metadata: LabellerMetadata) -> str:
    weight = metadata.whole_image_weight
    crop_network = "adapted" if metadata.image_digests else "as published, on crops"
    networks = {0.0: crop_network, 1.0: "as published"}.get(weight, f"{crop_network}, averaged with a whole-image pass")
    if metadata.object_iou is None:
        return f"The labeller is SAM 2.1 {networks}. Estimating its object IoU needs 4 masked images."
    estimate = f"{100 * metadata.object_iou:.1f}, from {metadata.held_out_object_count} held-out masks"
    return f"The labeller is SAM 2.1 {networks}. Its expected object IoU is {estimate}."


def find_labeller_directory(path: Path) -> Path | None:
    """Returns `path` or its subdirectory `labeller`, whichever holds a labeller."""
    return next((candidate for candidate in (path, path / "labeller") if (candidate / METADATA_FILE).is_file()), None)


def save_labeller(directory: Path, metadata: LabellerMetadata, params: Any) -> None:
    """Writes the metadata last, since it marks the labeller as complete."""
    if metadata.whole_image_weight < 1:
        write_bytes(directory / WEIGHTS_FILE, safetensors.numpy.save(traverse_util.flatten_dict(params, sep="/")))
    stored = {
        "format": FORMAT,
        "size": metadata.size,
        "crop_side": metadata.crop_side,
        "whole_image_weight": metadata.whole_image_weight,
        "fingerprint": metadata.fingerprint,
        "object_iou": metadata.object_iou,
        "held_out_objects": metadata.held_out_object_count,
        "images": metadata.image_digests,
        "checksum": metadata.checksum,
    }
    write_json(directory / METADATA_FILE, stored)


def read_metadata(directory: Path) -> LabellerMetadata:
    stored = read_versioned_json(directory / METADATA_FILE, FORMAT)
    check_keys(directory / METADATA_FILE, stored, _KEYS)
    return LabellerMetadata(
        size=stored["size"],
        crop_side=stored["crop_side"],
        whole_image_weight=stored["whole_image_weight"],
        fingerprint=stored["fingerprint"],
        object_iou=stored["object_iou"],
        held_out_object_count=stored["held_out_objects"],
        image_digests=tuple(stored["images"]),
        checksum=stored["checksum"],
    )


def read_adapted_params(directory: Path, metadata: LabellerMetadata) -> dict[str, Any] | None:
    if metadata.whole_image_weight == 1:
        return None
    params = traverse_util.unflatten_dict(hub.read_tensors(directory / WEIGHTS_FILE), sep="/")
    if compute_checksum(metadata.size, params) != metadata.checksum:
        raise UserError(
            f"{directory / WEIGHTS_FILE} does not match the size and checksum in {METADATA_FILE}. "
            "Copy both files again, or remove them to fit a new labeller."
        )
    return params


def compute_checksum(size: str, params: Any) -> int:
    """The CRC-32 of the SAM variant's name and of the crop network's parameters."""
    leaves = map(np.ascontiguousarray, jax.tree.leaves(params))
    return functools.reduce(lambda checksum, leaf: zlib.crc32(leaf.data, checksum), leaves, zlib.crc32(size.encode()))


def build_labeller(
    metadata: LabellerMetadata, adapted_params: Any, published: PublishedWeights, precision: str
) -> Labeller:
    """`precision` is the value of `train.precision`. `published` is read only if `metadata` gives it a weight."""
    dtype, networks = platform.compute_dtype(precision), dict[CropNetwork | ContextNetwork, float]()
    identity, weight = [repr((metadata, dtype)).encode()], metadata.whole_image_weight
    if weight < 1:
        networks[CropNetwork(metadata.size, adapted_params, metadata.crop_side, dtype)] = 1 - weight
    if weight > 0:
        networks[ContextNetwork(metadata.size, published.params, dtype)] = weight
        identity.append(repr(cache.get_file_signature(published.path)).encode())
    return Labeller(networks, cache.compute_digest(*identity))


def load_labeller(
    source: str | Path | None = None, labeller_config: config.Labeller | None = None, precision: str = "auto"
) -> Labeller:
    """Loads the labeller of a labeller's directory, an output directory of `label` or a run.

    With `source=None` it is SAM 2.1 as published, in the size that `labeller_config` gives.
    """
    runtime.configure_runtime()
    labeller_config = labeller_config or config.Labeller()
    if source is None:
        metadata, params = LabellerMetadata(labeller_config.size), None
    elif directory := find_labeller_directory(storage.fetch_run(source)):
        metadata = read_metadata(directory)
        params = read_adapted_params(directory, metadata)
    else:
        raise UserError(f"{source} has no {METADATA_FILE}. Give the --output of `label`, or a run of method close_up.")
    return build_labeller(metadata, params, PublishedWeights(metadata.size, labeller_config.weights), precision)
