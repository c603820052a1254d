"""A decoder on the stored features of a frozen ImageNet ResNet-18: a network that converges on a CPU in seconds.

It uses the project's image order, tasks, losses, optimizer, step, alignment and scores. Since features are computed
once for each image, there is no augmentation, and crops start at multiples of 32 pixels.
"""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from jax import Array
from scipy import special

from jboxseg.config import Config
from jboxseg.data import examples
from jboxseg.data.batches import Sampler
from jboxseg.data.examples import Example
from jboxseg.inference.predictor import ProbabilityMaps
from jboxseg.io import cache, images
from jboxseg.io.files import get_cache_directory, write_bytes
from jboxseg.metrics.segmentation import compute_scores
from jboxseg.models import pretrained, resnet
from jboxseg.models.layers import BatchNorm, Conv
from jboxseg.models.network import Network
from jboxseg.ops import augment, platform
from jboxseg.ops.convolution import upsample
from jboxseg.stages import align_labels, edge_scores, evaluate_model, plan_grid, resolve_config
from jboxseg.stages.experiment import Experiment
from jboxseg.structures.batch import MEAN_COLOR, Batch
from jboxseg.structures.classes import IGNORE
from jboxseg.tasks.outputs import Outputs
from jboxseg.tasks.task import AugmentedBatch

Features = dict[int, Any]
"""float16 arrays with channels last, by stride."""
_STRIDES = (2, 4, 8, 16, 32)
_BOX_CAPACITY = 32
_jit = functools.partial(jax.jit, compiler_options=platform.compiler_options())


class _Encoder(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        return resnet.ResNet(18, functools.partial(BatchNorm, False), name="encoder")(x)


class Decoder(Network):
    """The decoder of `resnet18`, with fewer channels. It ends at the smallest stride of `features`."""

    @nn.compact
    def __call__(self, image: Array, features: Features, *, train: bool = False) -> Array:
        norm = functools.partial(BatchNorm, train)
        *skips, x = (platform.materialize(features[stride].astype(np.float32)) for stride in sorted(features))
        x = resnet.apply_conv_block(norm, "top", x, 32, 1)
        x = resnet.decode_with_skips(norm, x, skips, (32, 16, 8, 8)[: len(skips)])
        outputs = upsample(Conv(self.head_outputs, (1, 1), name="head")(x), min(features))
        return self.append_fused_edges(outputs, resnet.index_by_stride(skips))


@functools.cache
def _build_encoder() -> Any:
    shapes = jax.eval_shape(_Encoder().init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    backbone = pretrained.RESNETS[18]
    variables = jax.device_put(pretrained.load_backbones(shapes, [backbone], [backbone.repository]))
    return functools.partial(_jit(_Encoder().apply), variables)


def _compute_features(pixels: np.ndarray, strides: tuple[int, ...]) -> Features:
    """Returns the features of an image that is padded to multiples of 32, from the cache directory if it has them."""
    path = get_cache_directory() / "probe" / cache.compute_digest(pixels.tobytes())
    if not path.is_file():
        centred = np.pad(pixels - np.float32(MEAN_COLOR), [(0, -side % 32) for side in pixels.shape[:2]] + [(0, 0)])
        maps = _build_encoder()(augment.standardize_colors(centred)[None])
        tensors = {str(stride): np.asarray(x, np.float16)[0] for stride, x in zip(_STRIDES, maps, strict=True)}
        write_bytes(path, safetensors.numpy.save(tensors))
        platform.release_freed_memory()  # The features that stay in memory would otherwise pin each pass's blocks.
    with safetensors.safe_open(path, "numpy") as file:
        return {stride: file.get_tensor(str(stride)) for stride in strides}


class _FeatureBatch(NamedTuple):
    image: Any
    """A placeholder, from which the step reads the batch size."""
    labels: Batch
    features: Features


@dataclasses.dataclass(frozen=True)
class _FeatureTask:
    """`task`, which also passes the batch's features to the network."""

    task: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)

    def prepare_batch(self, batch: _FeatureBatch, keys: Array) -> AugmentedBatch:
        return self.task.prepare_batch(batch.labels, keys)._replace(prompts=(batch.features,))


class ProbeTrainer:
    """Trains and scores runs. It keeps their features and compiled steps for the next runs."""

    def __init__(self) -> None:
        self._features: dict[Any, Features] = {}
        self._functions: dict[Any, Any] = {}

    def train_run(self, config: Config) -> dict[str, Any]:
        """Returns the scores and the protocol, as in `results.json`."""
        experiment = resolve_config.build_experiment(config)
        predictor = self.fit_decoder(experiment)
        metadata = experiment.run_metadata | {"requested_batch_size": config.train.batch_size}
        protocol = evaluate_model.describe_protocol(experiment.config, experiment.data, metadata)
        results = predictor.compute_scores() | {"protocol": protocol | {"model": "probe"}}
        return results | {"box_image_count": plan_grid.count_box_images(experiment.data, results)}

    def fit_decoder(self, experiment: Experiment) -> "_Predictor":
        config, layout = experiment.config, experiment.task.output_layout
        decoder = Decoder(layout.channel_count, edges=layout.class_count * layout.has_edges)
        trainer = dataclasses.replace(experiment.trainer, model=decoder, task=_FeatureTask(experiment.task))
        step_function = self._functions.setdefault((trainer.task, config.train), _jit(trainer.step, donate_argnums=0))
        apply_decoder = self._functions.setdefault(decoder, _jit(decoder.apply))
        initialize = self._functions.setdefault((decoder, "init"), jax.jit(decoder.init))

        sampler = align_labels.add_label_noise(experiment.sampler, config.edges.label_noise, config.seed)
        with platform.plain_forms(True):
            features = self._build_batch(sampler, config, 0).features
            variables = initialize(jax.random.key(config.seed, impl="unsafe_rbg"), None, features)
        state, step = jax.device_get(trainer.create_state(variables, jax.random.PRNGKey(config.seed))), 0

        def create_predictor() -> Any:
            return _Predictor(experiment, functools.partial(apply_decoder, state.variables, None))

        while step < config.train.steps:
            phase_sampler, last_step = sampler, config.train.steps
            if layout.has_edges and config.edges.align_from:
                with tempfile.TemporaryDirectory() as directory:
                    phase_sampler, last_step = align_labels.prepare_alignment_phase(
                        sampler, config.edges, create_predictor, Path(directory), step
                    )
            for index in range(step, step := min(last_step, config.train.steps)):
                state, _ = step_function(state, self._build_batch(phase_sampler, config, index))
        return create_predictor()

    def _get_features(self, example: Example, config: Config) -> Features:
        if (key := (example.image_digest, config.task)) not in self._features:
            self._features[key] = _compute_features(np.asarray(example.image.load()), _list_strides(config))
        return self._features[key]

    def _build_batch(self, sampler: Sampler, config: Config, step: int) -> _FeatureBatch:
        rng = np.random.default_rng([config.seed, 2, step])
        rows = [self._crop_example(example, config, rng) for example in sampler.get_step_examples(step)]
        return jax.tree.map(lambda *values: np.stack(values), *rows)

    def _crop_example(self, example: Example, config: Config, rng: np.random.Generator) -> _FeatureBatch:
        crop, size = np.array(config.data.crop[::-1]), np.array(example.image.shape[1::-1])
        corners, centre = example.scaled_corners, rng.uniform(0, size)
        if len(corners) and rng.random() < config.augment.focus:
            centre = rng.uniform(*corners[rng.integers(len(corners))].reshape(2, 2))
        x, y = start = np.round((centre - crop / 2) / 32).clip(0, np.ceil((size - crop) / 32)).astype(int) * 32
        (width, height), stop = crop, start + crop

        def crop_plane(plane: np.ndarray, fill: int) -> np.ndarray:
            window, padded = plane[y : y + height, x : x + width], np.full((height, width), fill, plane.dtype)
            padded[: window.shape[0], : window.shape[1]] = window
            return padded

        mask = np.asarray(example.mask.load()) if example.mask else np.zeros(size[::-1], np.uint8)
        is_used = ~example.boxes.has_mask & (corners[:, 2:] > start).all(1) & (corners[:, :2] < stop).all(1)
        boxes, classes = np.zeros((_BOX_CAPACITY, 4), np.float32), np.zeros(_BOX_CAPACITY, np.int32)
        boxes[: is_used.sum()] = corners[is_used] - np.tile(start, 2)
        classes[: is_used.sum()] = example.boxes.labels[is_used]
        labels = Batch(
            image=np.zeros((1, 1, 3), np.uint8),
            mask=crop_plane(examples.ignore_unlabelled_pixels(example, mask, not example.is_dense), IGNORE),
            has_mask=example.is_dense,
            boxes=boxes,
            classes=classes,
            loose=np.zeros(_BOX_CAPACITY, bool),
            warp=np.float32([[1, 0], [1, 0]]),
            color=np.zeros((3, 4), np.float32),
            instances=crop_plane(np.asarray(example.instances.load()), 0) if example.instances else None,
        )
        features = {
            stride: plane[y // stride : (y + height) // stride, x // stride : (x + width) // stride]
            for stride, plane in self._get_features(example, config).items()
        }
        return _FeatureBatch(labels.image, labels, features)


def _list_strides(config: Config) -> tuple[int, ...]:
    return _STRIDES if config.task == "edges" else _STRIDES[1:]


class _Predictor(NamedTuple):
    experiment: Experiment
    apply_decoder: Any

    def predict_outputs(self, image: np.ndarray) -> Outputs:
        features = _compute_features(np.asarray(image), _list_strides(self.experiment.config))
        tensor = np.asarray(self.apply_decoder({stride: x[None] for stride, x in features.items()}))
        return self.experiment.task.output_layout.split_tensor(tensor[0, : image.shape[0], : image.shape[1]])

    def predict_maps(self, image: np.ndarray) -> ProbabilityMaps:
        outputs = self.predict_outputs(image)
        regions = special.softmax(np.moveaxis(outputs.class_logits, -1, 0), 0)
        edges = special.expit(np.moveaxis(outputs.fused_edges, -1, 0))
        return ProbabilityMaps(edges, regions if self.experiment.task.has_regions else None)

    def compute_scores(self) -> dict[str, Any]:
        data, config = self.experiment.data, self.experiment.config

        def predict_edges(example: Example) -> np.ndarray:
            return images.quantize_to_uint8(self.predict_maps(example.image.load()).edges)

        def predict_labels(example: Example) -> np.ndarray:
            return self.predict_outputs(example.image.load()).class_logits.argmax(-1).astype(np.uint8)

        if config.task == "edges":
            return edge_scores.score_edges(data.scored_examples, predict_edges, data.classes, config.edges)
        return compute_scores(
            evaluate_model.count_predictions(data, data.scored_examples, predict_labels), data.classes
        )
