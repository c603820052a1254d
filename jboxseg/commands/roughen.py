"""`roughen`: makes the ground-truth masks of a split coarse or noisy, as input for `refine` and alignment."""

import dataclasses
import logging
import zlib
from pathlib import Path

import numpy as np

from jboxseg.commands import outputs
from jboxseg.config import Config
from jboxseg.data import dataset, examples, roughness
from jboxseg.data.examples import Example
from jboxseg.errors import UserError
from jboxseg.io import images
from jboxseg.io.guard import guard_outputs
from jboxseg.io.progress import track_progress
from jboxseg.io.threads import map_with_prefetch

log = logging.getLogger(__name__)


def roughen_masks(
    config: Config, output_directory: Path, split: str, erode: float, noise: float, overwrite: bool = False
) -> None:
    """Erodes each mask by `erode`, then warps it by `noise`. The result depends on the seed and the image's name."""
    if not (0 <= erode <= 0.5 and 0 <= noise <= 1000 and erode + noise):
        raise UserError("Pass --erode, from 0 to 0.5 (try 0.3), or --noise, in pixels (try 4), or both.")
    outputs.check_output_outside_data(output_directory, config.data)
    data = dataset.load_dataset(dataclasses.replace(config.data, num_masks=-1), config.seed, instances=True)
    masked_examples = [example for example in getattr(data, split) if example.has_mask]
    if not masked_examples:
        raise UserError(f"No {split} image has a mask.")

    def roughen_example(example: Example) -> None:
        assert example.instances is not None
        rng = np.random.default_rng([config.seed, zlib.crc32(example.name.encode(errors="replace"))])
        labels = examples.load_full_mask(example, data.classes)
        if erode:
            instances = images.resize_mask(example.instances.load(), example.size)
            labels = roughness.erode_labels(labels, instances, erode, rng)
        if noise:
            labels = roughness.warp_labels(labels, noise, rng)
        images.write_mask(output_directory / f"{example.name}.png", labels)

    names = [*(f"{example.name}.png" for example in masked_examples), "classes.txt"]
    with guard_outputs(output_directory, "roughen", names, overwrite, outputs.list_data_inputs(config.data, data)):
        results = map_with_prefetch(roughen_example, masked_examples)
        list(track_progress(results, "Roughening", "image", len(masked_examples)))
        outputs.write_class_list(output_directory, data.classes)
    log.info("Wrote %d simulated masks to %s.", len(masked_examples), output_directory)
