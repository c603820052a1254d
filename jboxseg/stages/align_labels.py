"""STEAL's active alignment during training: at intervals, the network's edges move the training masks."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jboxseg import config
from jboxseg.data import examples, roughness
from jboxseg.data.batches import Sampler
from jboxseg.data.examples import Example
from jboxseg.inference import contours
from jboxseg.inference.predictor import Predictor
from jboxseg.io.cache import encode_png
from jboxseg.io.threads import map_with_prefetch
from jboxseg.stages.stored_labels import LabelFunction, replace_sampler_labels

_LEVEL_SET_KEYS = ("align_steps", "align_prior", "align_smoothing", "align_keeps_area")


def add_label_noise(sampler: Sampler, pixels: float, seed: int) -> Sampler:
    """Warps each training mask and its instance ids by `pixels`, as `roughen --noise` does, at the training scale."""

    def warp_example(index: int) -> Example:
        example = sampler.examples[index]
        assert example.mask is not None

        def warp_plane(plane: np.ndarray) -> bytes:
            return encode_png(roughness.warp_labels(plane, pixels, np.random.default_rng([seed, 3, index])))

        mask = examples.ignore_unlabelled_pixels(example, np.asarray(example.mask.load()))
        instances = warp_plane(np.asarray(example.instances.load())) if example.instances else None
        return examples.replace_labels(example, warp_plane(mask), instances)

    if not pixels:
        return sampler
    return sampler.replace_examples(list(map_with_prefetch(warp_example, range(len(sampler.examples)))))


def prepare_alignment_phase(
    sampler: Sampler, edges_config: config.Edges, create_predictor: Callable[[], Predictor], directory: Path, step: int
) -> tuple[Sampler, int]:
    """Returns the sampler for the steps from `step` on, and the step of the next alignment."""
    if step < edges_config.align_from:
        return sampler, edges_config.align_from

    def create_label_function() -> LabelFunction:
        predictor = create_predictor()
        return lambda example: _align_example(example, predictor, edges_config)

    by_index = dict(enumerate(sampler.examples))
    # If some masks are marked as coarse, the others are taken to be accurate.
    selected = {index: example for index, example in by_index.items() if example.is_coarse} or by_index
    label_step = step - (step - edges_config.align_from) % edges_config.align_every
    aligned = replace_sampler_labels(sampler, selected, create_label_function, directory, label_step, step)
    return aligned, label_step + edges_config.align_every


def _uses_level_set(edges_config: config.Edges) -> bool:
    """`auto` selects the level set only if one of its keys has been changed."""
    is_configured = any(getattr(edges_config, key) != getattr(config.Edges, key) for key in _LEVEL_SET_KEYS)
    return edges_config.align_method == "level_set" or (edges_config.align_method == "auto" and is_configured)


def _align_example(example: Example, predictor: Predictor, edges_config: config.Edges) -> list[np.ndarray]:
    """Every alignment starts from the original labels, so that errors do not accumulate."""
    assert example.mask is not None
    original = np.asarray(example.mask.load())
    maps = predictor.predict_maps(image := example.image.load())
    if _uses_level_set(edges_config):
        aligned = contours.align_labels(original, maps, edges_config)
    else:
        aligned = contours.register_labels(original, maps, image)
    if not example.instances:
        return [aligned]
    return [aligned, contours.reassign_instances(example.instances.load(), original, aligned)]
