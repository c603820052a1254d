"""A trained model's predictions, for images of any size."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jboxseg import config
from jboxseg.errors import UserError
from jboxseg.inference import reductions
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.inference.objects import PixelMaps, PredictedObjects, decode_objects
from jboxseg.inference.runner import NetworkRunner, Tile
from jboxseg.inference.uncertainty import Uncertainty, compute_uncertainty
from jboxseg.io import images
from jboxseg.io.image_arguments import ImageArgument, load_pixels, validate_boxes
from jboxseg.io.threads import map_with_prefetch
from jboxseg.ops import boundaries, platform
from jboxseg.structures.image_size import Size
from jboxseg.tasks.outputs import Outputs


class ProbabilityMaps(NamedTuple):
    """A model's predictions for one image, as float32 planes from 0 to 1."""

    edges: np.ndarray
    """`[classes, h, w]`. For a model with no edge output, the boundaries of its labels."""
    regions: np.ndarray | None
    """`[classes + 1, h, w]`: each label's probability, if the model has them."""


class Predictor:
    """A trained model. `jboxseg.load` returns one. It is thread-safe.

    `precision` overrides the run's `train.precision`. `devices` defaults to all local accelerators, or the CPU.
    `method_config` is the run's, which has the rule for flipping labels.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        variables: dict[str, Any],
        precision: str | None = None,
        devices: Sequence[jax.Device] = (),
        method_config: config.Method | None = None,
    ) -> None:
        self.method_config = method_config or config.Method(name="label_uncertainty")
        self.model_metadata = metadata
        self._layout = metadata.output_layout
        self._runner = NetworkRunner(
            metadata, variables, platform.compute_dtype(precision or metadata.precision), devices
        )
        self.variables = self._runner.variables

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each label, background first."""
        return self.model_metadata.classes.names_with_background

    def predict(self, image: np.ndarray) -> np.ndarray:
        """uint8 labels `[H, W]` for a uint8 or uint16 RGB image `[H, W, 3]`, or `[N, H, W]` for a batch."""
        self._check_has_regions()
        return self.predict_labels(*self._resize_to_working_size(image)).reshape(np.shape(image)[:-1])

    def predict_objects(self, image: ImageArgument, min_score: float | None = None) -> PredictedObjects:
        """The separate objects of one image, each with a class, a score, a box and a mask. See `find_objects`."""
        return self.find_objects(*self._load_image(image), min_score)

    def predict_edges(self, image: np.ndarray, nms: bool = False) -> np.ndarray:
        """uint8 edge strengths `[classes, H, W]` for an image, or `[N, classes, H, W]` for a batch."""
        resized, size = self._resize_to_working_size(image)
        maps = np.stack([render_edge_maps(self.predict_maps(pixels).edges, size, nms) for pixels in resized])
        return maps if np.ndim(image) == 4 else maps[0]

    def predict_uncertainty(
        self, image: ImageArgument, boxes: ArrayLike | None = None, labels: ArrayLike = 1
    ) -> Uncertainty:
        """The learned variances of one image, and the labels of its boxes before and after flipping.

        Args:
            image: an array, a Pillow image or a path.
            boxes: `[n, 4]`, as x0, y0, x1, y1 in the image's pixels. By default those of `predict_objects`.
            labels: the label of each box, or of all boxes, from 1.
        """
        self.check_has_variance()
        pixels, size = self._load_image(image)
        if boxes is None:
            objects = self.find_objects(pixels, size)
            return self.compute_uncertainty(pixels, size, objects.boxes, objects.labels)
        corners, box_labels = validate_boxes(boxes, (*size, 3)), np.asarray(labels)
        if box_labels.shape not in ((), (len(corners),)) or not np.isin(box_labels, range(1, len(self.classes))).all():
            raise UserError(
                f"labels must be one integer for each box, from 1 to {len(self.classes) - 1}, got {labels}."
            )
        return self.compute_uncertainty(pixels, size, corners, np.broadcast_to(box_labels, len(corners)))

    def compute_uncertainty(
        self, image: np.ndarray, size: Size, corners: np.ndarray, labels: np.ndarray
    ) -> Uncertainty:
        """`predict_uncertainty` for an image at the working size. `corners` are in the pixels of `size`."""
        is_boxed = np.array(self.model_metadata.classes.boxed)[labels.astype(int)]
        corners = corners[is_boxed] * np.tile(np.divide(image.shape[:2], size)[::-1], 2)
        tensor = self.predict_outputs(image)
        return compute_uncertainty(self.model_metadata, self.method_config, tensor, corners, labels[is_boxed])

    def check_has_variance(self) -> None:
        if not self._layout.has_variance:
            raise UserError("This model has learned no variance. Train with --config.method.name=label_uncertainty.")

    def _check_has_regions(self) -> None:
        if not self.model_metadata.has_regions:
            raise UserError("This model was trained with edges.regions=0, so it has no labels. Use predict_edges.")

    def _load_image(self, image: ImageArgument) -> tuple[np.ndarray, Size]:
        """Returns one image as uint8 RGB at the working size, and its original size."""
        max_side, intensity_max = self.model_metadata.max_side, self.model_metadata.intensity_max
        if isinstance(image, str | Path):
            return images.read_image(Path(image), max_side, intensity_max)
        (pixels,), size = self._resize_to_working_size(load_pixels(image, intensity_max))
        return pixels, size

    def _resize_to_working_size(self, image: np.ndarray) -> tuple[np.ndarray, Size]:
        """Returns an image or a batch as uint8 `[N, h, w, 3]` at the working size, and the original size."""
        image = np.asarray(image)
        is_rgb = image.ndim in (3, 4) and image.shape[-1] == 3 and image.size
        if image.dtype not in (np.uint8, np.uint16) or not is_rgb:
            raise UserError(
                f"predict takes uint16 or uint8 RGB, [H, W, 3] or [N, H, W, 3], not {image.dtype} {image.shape}."
            )
        if image.dtype == np.uint16:
            intensities = np.arange(1 << 16, dtype=np.float32) / np.float32(self.model_metadata.intensity_max)
            image = images.quantize_to_uint8(np.minimum(intensities, 1))[image]
        size = image.shape[-3], image.shape[-2]
        batch, working_size = (
            image.reshape(-1, *size, 3),
            images.compute_working_size(size, self.model_metadata.max_side),
        )
        if working_size == size:
            return batch, size
        resize = functools.partial(images.resize_image, size=working_size)
        return np.stack(list(map_with_prefetch(resize, batch) if len(batch) > 1 else map(resize, batch))), size

    def predict_labels(self, batch: np.ndarray, size: Size) -> np.ndarray:
        """Labels `[N, *size]` for images `[N, h, w, 3]` that are at the working size."""
        masks = np.empty((len(batch), *size), np.uint8)
        self._runner.process_tiles(batch, size, functools.partial(self._write_labels, batch.shape[1:3], masks))
        return masks

    def _write_labels(self, working_size: tuple[int, ...], masks: np.ndarray, tile: Tile) -> None:
        if working_size == masks.shape[1:]:
            tile.copy_core(tile.labels, masks)
            return
        scales = np.divide(working_size, masks.shape[1:])
        positions = map(reductions.compute_sample_positions, (tile.rows, tile.columns), scales)
        labels = np.asarray(reductions.upsample_labels(self._layout, tile.outputs, *positions))
        window = masks[tile.images, tile.rows.output, tile.columns.output]
        window[:] = labels[*map(slice, window.shape)]

    def find_objects(self, image: np.ndarray, size: Size, min_score: float | None = None) -> PredictedObjects:
        """The objects at `size`, for an image that is at the working size.

        Objects that score below `min_score` are dropped. By default, that is `DEFAULT_MIN_SCORE` for objects from
        boxes, and all connected regions are kept.
        """
        return decode_objects(self.predict_pixel_maps(image, size), self.model_metadata.classes, min_score)

    def predict_pixel_maps(self, image: np.ndarray, size: Size) -> PixelMaps:
        """The input of `decode_objects`, for an image at the working size whose original size is `size`."""
        self._check_has_regions()
        shape, is_boxed = (1, *image.shape[:2]), np.array(self.model_metadata.classes.boxed)
        masks, labels, scores = np.empty((1, *size), np.uint8), np.empty(shape, np.uint8), np.empty(shape, np.float32)
        distances = np.empty((*shape, 4 * self._layout.has_boxes), np.float16)

        def write_maps(tile: Tile) -> None:
            maps = reductions.compute_object_maps(self._layout, tile.outputs, tile.labels, is_boxed)
            self._write_labels(shape[1:], masks, tile)
            for source, target in zip((tile.labels, *maps), (labels, scores, distances), strict=True):
                if source is not None:
                    tile.copy_core(source, target)

        self._runner.process_tiles(image[None], size, write_maps)
        return PixelMaps(masks[0], labels[0], scores[0], distances[0] if self._layout.has_boxes else None)

    def predict_outputs(self, image: np.ndarray) -> np.ndarray:
        """The network's output tensor `[h, w, outputs]` for an image at the working size."""
        h, w, _ = image.shape
        outputs = np.empty((1, h, w, self.model_metadata.output_count), np.float32)
        self._runner.process_tiles(image[None], (h, w), lambda tile: tile.copy_core(tile.outputs, outputs))
        return outputs[0]

    def predict_named_outputs(self, image: np.ndarray) -> Outputs:
        """`predict_outputs`, split into its parts."""
        return self._layout.split_tensor(self.predict_outputs(image))

    def predict_maps(self, image: np.ndarray) -> ProbabilityMaps:
        """The edges and regions of an image at the working size."""
        outputs = self.predict_named_outputs(image)
        logits = np.ascontiguousarray(np.moveaxis(outputs.class_logits, -1, 0))
        if self.model_metadata.has_edges:
            edges = special.expit(np.moveaxis(outputs.fused_edges, -1, 0), order="C")
        else:
            offsets = boundaries.list_disk_offsets(1)
            edges = boundaries.find_class_edges(logits.argmax(0), None, len(logits) - 1, offsets).astype(np.float32)
        return ProbabilityMaps(edges, special.softmax(logits, 0) if self.model_metadata.has_regions else None)

    def run_network(self, batch: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """The labels and the output tensor for images `[N, h, w, 3]`, with no resizing, padding or tiling."""
        with self._runner.start_pass(batch) as results:
            return jax.block_until_ready(results)


def render_edge_maps(strengths: np.ndarray, size: Size, nms: bool) -> np.ndarray:
    """`ProbabilityMaps.edges` as uint8 `[classes, *size]`. With `nms`, they are thinned by test NMS."""
    planes = (boundaries.suppress_non_maxima(plane) if nms else plane for plane in strengths)
    return np.stack([images.resize_image(images.quantize_to_uint8(plane), size) for plane in planes])
