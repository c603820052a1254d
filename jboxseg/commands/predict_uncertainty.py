"""`predict --uncertainty`: each image's variances and flipped labels, as arrays and as a picture for each class."""

import io
import logging
from pathlib import Path

import numpy as np

from jboxseg.data import decoding, predictions
from jboxseg.data.dataset import read_source
from jboxseg.errors import UserError
from jboxseg.inference.objects import PredictedObjects
from jboxseg.inference.predictor import Predictor
from jboxseg.io import images
from jboxseg.io.files import write_bytes
from jboxseg.reports import heat_maps, pictures
from jboxseg.runs.directory import read_run_config
from jboxseg.structures.annotations import ImageRecord

log = logging.getLogger(__name__)


class UncertaintyWriter:
    """An image of the run's data set gets its annotated boxes. Another gets those of its predicted objects."""

    def __init__(self, predictor: Predictor, workdir: Path, output_directory: Path) -> None:
        predictor.check_has_variance()
        self._predictor, self._output_directory = predictor, output_directory
        self._records: dict[Path, ImageRecord] = {}
        try:
            records = read_source(read_run_config(workdir)[0].data)[0].records
            self._records = {record.image.resolve(): record for record in records}
        except UserError as error:
            log.warning("The flipped labels are those of predicted boxes, since there are no annotated ones: %s", error)

    def list_file_names(self, name: str) -> list[str]:
        """Returns the arrays' file, then each class's picture."""
        stems = map(predictions.get_class_directory_name, range(1, len(self._predictor.classes)))
        return [f"uncertainty/{name}.npz", *(f"uncertainty/{name}.{stem}.png" for stem in stems)]

    def write_image(self, name: str, path: Path, pixels: np.ndarray, objects: PredictedObjects) -> None:
        """`pixels` is the image at the working size."""
        metadata = self._predictor.model_metadata
        corners, labels, source = objects.boxes, objects.labels, "predicted"
        if record := self._records.get(path.resolve()):
            boxes = decoding.decode_example(record, metadata.classes, metadata.max_side, metadata.intensity_max)[
                0
            ].boxes
            corners, labels, source = boxes.corners, boxes.labels, "annotated"
        maps = self._predictor.compute_uncertainty(pixels, objects.class_mask.shape, corners, labels)
        flipped, buffer = maps.flipped, io.BytesIO()
        np.savez_compressed(buffer, **maps._asdict(), flipped=flipped, classes=self._predictor.classes, source=source)
        array_name, *picture_names = self.list_file_names(name)
        write_bytes(self._output_directory / array_name, buffer.getvalue())
        for label, picture_name in enumerate(picture_names, 1):
            picture = pictures.highlight_pixels(pixels, flipped[label], maps.box_labels == label)
            title, caption = f"variance of {self._predictor.classes[label]}", f"flipped pixels of the {source} boxes"
            plot = heat_maps.plot_heat_map(maps.variance[label], title, picture, caption)
            images.write_image(self._output_directory / picture_name, plot)
