"""`predict`: writes a mask and its objects, or edge maps, and an overlay, for every image."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jboxseg import formats, load
from jboxseg.commands import outputs
from jboxseg.data import predictions
from jboxseg.errors import UserError
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.inference.predictor import Predictor, render_edge_maps
from jboxseg.io import images
from jboxseg.io.files import write_bytes
from jboxseg.io.georeference import build_sidecars
from jboxseg.io.guard import guard_outputs
from jboxseg.io.manifest import Manifest, compute_file_digest
from jboxseg.io.progress import track_progress
from jboxseg.io.threads import map_with_prefetch
from jboxseg.reports import object_tables, pictures
from jboxseg.structures.instances import ImageInstances

if TYPE_CHECKING:
    from jboxseg.commands.predict_uncertainty import UncertaintyWriter

log = logging.getLogger(__name__)


class _ImageJob(NamedTuple):
    """One input image, and the names of its files in the output directory."""

    name: str
    path: Path
    file_name: str
    """The image's name in the annotation files."""
    map_names: list[str]
    """The mask, or the edge map of each class."""
    overlay_name: str
    digest: str
    sidecars: dict[str, bytes]
    """For a georeferenced image, the files that locate each of `map_names`."""
    error: UserError | None = None
    """The reason to skip the image."""


def predict_images(
    workdir: Path,
    input_path: Path,
    output_directory: Path,
    max_side: int | None = None,
    nms: bool = False,
    overwrite: bool = False,
    min_score: float | None = None,
    uncertainty: bool = False,
) -> None:
    """Skips images that cannot be read, and raises a `UserError` that lists them at the end."""
    outputs.check_output_outside_run_data(workdir, output_directory)
    image_paths = _find_images(input_path, output_directory)
    predictor = load_predictor(workdir, nms)
    metadata, uncertainty_writer = predictor.model_metadata, None
    if uncertainty:
        from jboxseg.commands.predict_uncertainty import UncertaintyWriter  # Matplotlib is slow to import.

        uncertainty_writer = UncertaintyWriter(predictor, workdir, output_directory)
    jobs = list(map_with_prefetch(lambda name: _plan_job(name, image_paths[name], metadata), image_paths))
    sources = {name: job.digest for job in jobs for name in (*job.map_names, job.overlay_name, *job.sidecars)}
    if uncertainty_writer:
        sources |= {name: job.digest for job in jobs for name in uncertainty_writer.list_file_names(job.name)}
    if not metadata.has_edges:
        sources |= dict.fromkeys((*formats.ANNOTATION_FILE_NAMES, *object_tables.FILE_NAMES), "")

    working_side = metadata.max_side if max_side is None else max_side

    def run_job(job: _ImageJob) -> ImageInstances | UserError | None:
        try:
            return job.error or _predict_image(
                job, predictor, output_directory, working_side, nms, min_score, uncertainty_writer
            )
        except UserError as error:
            return error

    with guard_outputs(output_directory, "predict", sources, overwrite, image_paths.values()):
        if not (metadata.has_edges or overwrite):
            _check_listed_images(output_directory / "coco.json", {job.file_name for job in jobs})
        results = list(track_progress(map_with_prefetch(run_job, jobs), "Predicting", "image", len(jobs)))
        if not metadata.has_edges:
            annotated_images = [result for result in results if isinstance(result, ImageInstances)]
            formats.write_annotations(output_directory, annotated_images, metadata.classes.names)
            for name, content in object_tables.encode_object_tables(annotated_images, metadata.classes.names).items():
                write_bytes(output_directory / name, content)
    failures = [str(result) for result in results if isinstance(result, UserError)]
    if metadata.has_edges:
        legend = ", ".join(f"{directory} ({name})" for directory, name in _name_class_directories(metadata).items())
        log.info("Wrote the edges of %d images to %s: %s.", len(jobs) - len(failures), output_directory, legend)
    else:
        object_count = sum(len(image.instances) for image in annotated_images)
        message = "Found %d objects in %d images. Wrote masks, coco.json, cvat.xml, objects.csv and counts.csv to %s."
        log.info(message, object_count, len(annotated_images), output_directory)
    if failures:
        raise UserError("\n  ".join([f"{len(failures)} of {len(jobs)} images were skipped:", *failures]))


def load_predictor(workdir: Path, nms: bool) -> Predictor:
    predictor = load(workdir)
    if nms and not predictor.model_metadata.has_edges:
        raise UserError(f"--nms thins edges, but {workdir} predicts none. Train a run with --config.task=edges.")
    return predictor


def _predict_image(
    job: _ImageJob,
    predictor: Predictor,
    output_directory: Path,
    max_side: int,
    nms: bool,
    min_score: float | None,
    uncertainty_writer: "UncertaintyWriter | None",
) -> ImageInstances | None:
    pixels, size = images.read_image(job.path, max_side, predictor.model_metadata.intensity_max)
    for name, content in job.sidecars.items():
        write_bytes(output_directory / name, content)
    if predictor.model_metadata.has_edges:
        edge_maps = render_edge_maps(predictor.predict_maps(pixels).edges, size, nms)
        for name, edge_map in zip(job.map_names, edge_maps, strict=True):
            images.write_image(output_directory / name, edge_map)
        images.write_image(output_directory / job.overlay_name, pictures.draw_edges(pixels, edge_maps))
        return None
    objects = predictor.find_objects(pixels, size, min_score)
    images.write_mask(output_directory / job.map_names[0], objects.class_mask)
    images.write_image(output_directory / job.overlay_name, pictures.draw_objects(pixels, objects.instances, size))
    if uncertainty_writer:
        uncertainty_writer.write_image(job.name, job.path, pixels, objects)
    return ImageInstances(job.file_name, size, objects.instances)


def _find_images(input_path: Path, output_directory: Path) -> Mapping[str, Path]:
    """Returns the input images by output name, without the earlier outputs of an `output_directory` among them."""
    if not input_path.exists():
        raise UserError(f"--input: there is no file or directory {input_path}.")
    root, paths = input_path.parent, [input_path]
    if input_path.is_dir():
        root, paths = input_path, images.find_files(input_path)
        if (resolved_output := output_directory.resolve()) == root.resolve():
            raise UserError(f"--output {output_directory} is the --input directory. Choose another --output.")
        manifest, resolved_root = Manifest(output_directory), root.resolve()

        def is_earlier_output(path: Path) -> bool:
            path = resolved_root / path.relative_to(root)
            return path.is_relative_to(resolved_output) and bool(
                manifest.get_versions(path.relative_to(resolved_output).as_posix())
            )

        if resolved_output.is_relative_to(resolved_root):
            paths = [path for path in paths if not is_earlier_output(path)]
    if not paths:
        suffixes = ", ".join(sorted(images.SUFFIXES))
        raise UserError(f"{input_path} holds no images ({suffixes}). For a video, pass its file as --input.")
    image_paths: dict[str, Path] = {}
    for path in paths:
        name = images.get_relative_name(path, root)
        if image_paths.setdefault(name, path) != path:
            raise UserError(f"{image_paths[name]} and {path} have the same output name {name}.png. Rename one.")
    return image_paths


def _name_class_directories(metadata: ModelMetadata) -> dict[str, str]:
    return {predictions.get_class_directory_name(label): name for label, name in enumerate(metadata.classes.names, 1)}


def _plan_job(name: str, path: Path, metadata: ModelMetadata) -> _ImageJob:
    prefixes = [f"{directory}/" for directory in _name_class_directories(metadata)] if metadata.has_edges else [""]
    map_names = [f"{prefix}{name}.png" for prefix in prefixes]
    job = _ImageJob(name, path, f"{name}{path.suffix}", map_names, f"overlays/{name}.jpg", "", {})
    try:
        return job._replace(digest=compute_file_digest(path), sidecars=build_sidecars(path, map_names))
    except OSError:  # Decoding reports an unreadable image.
        return job
    except UserError as error:
        return job._replace(error=error)


def _check_listed_images(coco_path: Path, file_names: set[str]) -> None:
    """Rejects an earlier `coco.json` of `predict` that lists other images, whose annotations would be lost."""
    if not coco_path.exists():
        return
    other_names = sorted({image["file_name"] for image in json.loads(coco_path.read_bytes())["images"]} - file_names)
    if other_names:
        raise UserError(
            f"{coco_path} and cvat.xml hold predictions for {len(other_names)} images that are not in --input, such as "
            f"{other_names[0]}. Choose another --output, or pass --overwrite to replace them."
        )
