"""`predict` for a video: writes an overlay video and the objects of each frame, with memory for only a few frames."""

import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from jboxseg.commands import outputs
from jboxseg.commands.predict import load_predictor
from jboxseg.errors import FileError
from jboxseg.inference.predictor import Predictor, render_edge_maps
from jboxseg.io import images
from jboxseg.io.files import replace_atomically
from jboxseg.io.guard import guard_outputs
from jboxseg.io.manifest import compute_file_digest
from jboxseg.io.progress import track_progress
from jboxseg.io.threads import map_with_prefetch
from jboxseg.io.video import Frame, VideoReader, open_video_writer
from jboxseg.reports import object_tables, pictures
from jboxseg.reports.tables import format_csv
from jboxseg.structures.image_size import Size
from jboxseg.structures.instances import Instance

log = logging.getLogger(__name__)
_OVERLAY_NAME = "overlay.mp4"
_OBJECT_FILE_NAMES = ("objects.csv", "counts.csv", "frames.jsonl")


def predict_video(
    workdir: Path,
    input_path: Path,
    output_directory: Path,
    max_side: int | None = None,
    nms: bool = False,
    overwrite: bool = False,
    min_score: float | None = None,
) -> None:
    """Writes to a subdirectory that is named after the video. An edge model gives only the overlay.

    For a damaged video, it writes the frames that can be decoded, and then raises a `UserError`.
    """
    outputs.check_output_outside_run_data(workdir, output_directory)
    predictor = load_predictor(workdir, nms)
    metadata = predictor.model_metadata
    reader, class_names = VideoReader(input_path, metadata.intensity_max), metadata.classes.names
    working_side = metadata.max_side if max_side is None else max_side
    directory, file_names = output_directory / input_path.stem, () if metadata.has_edges else _OBJECT_FILE_NAMES
    names = [f"{directory.name}/{name}" for name in (_OVERLAY_NAME, *file_names)]
    sources = dict.fromkeys(names, compute_file_digest(input_path))

    with guard_outputs(output_directory, "predict", sources, overwrite, [input_path]), contextlib.ExitStack() as stack:
        temporary_paths = [stack.enter_context(replace_atomically(directory / name)) for name in file_names]
        files = [stack.enter_context(path.open("w", encoding="utf-8", newline="")) for path in temporary_paths]
        for file, columns in zip(files, (object_tables.OBJECT_COLUMNS, class_names), strict=False):
            file.write(format_csv([["frame", "time", *columns]]))
        writer = stack.enter_context(open_video_writer(directory / _OVERLAY_NAME))
        results = map_with_prefetch(
            lambda frame: _predict_frame(frame, predictor, working_side, nms, min_score), reader.iterate_frames()
        )
        progress = track_progress(results, "Predicting", "frame", reader.packet_count)
        for index, (overlay, instances) in enumerate(progress):
            writer.write_frame(overlay)
            for file, text in zip(files, _format_frame(index, overlay, instances, class_names), strict=False):
                file.write(text)
    log.info("Wrote %s for %d frames to %s.", ", ".join((_OVERLAY_NAME, *file_names)), index + 1, directory)
    if reader.problems:
        raise FileError(input_path, f"{', and '.join(reader.problems)}. The output has what could be decoded.")


def _predict_frame(
    frame: Frame, predictor: Predictor, max_side: int, nms: bool, min_score: float | None
) -> tuple[Frame, list[Instance]]:
    """Returns the overlay, and the objects."""
    size = frame.pixels.shape[0], frame.pixels.shape[1]
    pixels = images.resize_image(frame.pixels, images.compute_working_size(size, max_side))
    if predictor.model_metadata.has_edges:
        edge_maps = render_edge_maps(predictor.predict_maps(pixels).edges, size, nms)
        return frame._replace(pixels=pictures.draw_edges(frame.pixels, edge_maps)), []
    instances = predictor.find_objects(pixels, size, min_score).instances
    return frame._replace(pixels=pictures.draw_objects(frame.pixels, instances, size, max_side=0)), instances


def _format_frame(
    index: int, frame: Frame, instances: Sequence[Instance], class_names: Sequence[str]
) -> tuple[str, str, str]:
    """Returns the frame's lines in each of `_OBJECT_FILE_NAMES`."""
    size, time = (frame.pixels.shape[0], frame.pixels.shape[1]), round(float(frame.time), 6)
    key = str(index), f"{time:.6f}"
    objects = [_convert_to_coco(instance, size, class_names) for instance in instances]
    return (
        format_csv([[*key, *row] for row in object_tables.format_object_rows(instances, size, class_names)]),
        format_csv([[*key, *object_tables.format_counts(instances, len(class_names))]]),
        json.dumps({"frame": index, "time": time, "objects": objects}, separators=(",", ":")) + "\n",
    )


def _convert_to_coco(instance: Instance, size: Size, class_names: Sequence[str]) -> dict[str, object]:
    assert instance.bitmap is not None and instance.score is not None
    x0, y0, x1, y1 = instance.box
    return {
        "category_id": instance.label,
        "class": class_names[instance.label - 1],
        "score": round(instance.score, 4),
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "segmentation": {"size": size, "counts": instance.bitmap.rasterize(size).encode_image_rle(size).decode()},
    }
