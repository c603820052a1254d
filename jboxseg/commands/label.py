"""`label`: a mask and a score for every box."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jboxseg import config, load
from jboxseg.commands import outputs, review
from jboxseg.commands.corrections import Corrections
from jboxseg.commands.label_outputs import LabelWriter
from jboxseg.data import dataset, examples, stored_split
from jboxseg.data.dataset import AnnotationReader, Dataset
from jboxseg.data.examples import Example
from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.files import write_json
from jboxseg.io.guard import guard_outputs
from jboxseg.io.progress import track_progress
from jboxseg.io.threads import map_with_prefetch
from jboxseg.labeller import files as labeller_files
from jboxseg.labeller.files import LabellerMetadata
from jboxseg.metrics.objects import compute_patch_iou, summarize_objects
from jboxseg.ops import runtime
from jboxseg.runs.directory import RunDirectory, read_run_config
from jboxseg.stages import label_dataset
from jboxseg.stages.label_dataset import InstanceLabeller
from jboxseg.stages.train_labeller import train_labeller
from jboxseg.structures.annotations import IGNORED, ImageRecord
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance

log = logging.getLogger(__name__)
_REPORT_FILES = ("review.html", "results.json")


def label_images(
    config_name: str | None,
    overrides: Mapping[str, Any],
    workdir: Path | None,
    output: Path,
    split: str | None,
    overwrite: bool = False,
    flagged: Path | None = None,
    corrections: Sequence[Path] = (),
) -> dict[str, Any]:
    """Labels each box that has no mask or, from their boxes alone, all images of `split`. Returns `results.json`.

    With `flagged`, a list from the review page in `output`, it only writes the correction job of that list.
    `corrections` are corrected copies of the files in `output`.
    """
    is_run = workdir is not None and (workdir / "config.json").is_file()
    if is_run and config_name:
        raise UserError("A run has its own config: give --workdir RUN or --config, not both.")
    if workdir and not (is_run or labeller_files.find_labeller_directory(workdir)):
        raise UserError(
            f"--workdir {workdir} has neither config.json nor labeller.json. Leave it out to fit a labeller."
        )
    if workdir and is_run:
        run_config = _read_run_config(workdir, overrides)
    else:
        run_config = config.freeze_config(config.load(config_name or "default"), overrides)
    outputs.check_output_outside_data(output, run_config.data)
    if not flagged:
        runtime.configure_runtime()
        runtime.check_devices()
    store = Corrections(output, () if flagged else corrections, run_config.data, overwrite)
    data = _load_dataset(run_config, workdir if is_run else None, overrides, store.read_annotations)
    listed = outputs.index_by_output_name(_list_examples(data, split))
    inputs = outputs.list_data_inputs(run_config.data, data)
    root = storage.fetch_path(run_config.data.root).resolve()
    if flagged:
        job = review.load_correction_job(flagged, output, listed, data.classes)
        job_examples = {name: example for name, example in listed.items() if name in job.instances}
        writer = LabelWriter(job.directory, root, job_examples, data.classes)
        with guard_outputs(job.directory, "label", writer.list_dataset_files(), overwrite, inputs):
            writer.write_dataset(job.instances, copy_images=True)
        log.info("Wrote a correction job of %d images to %s.", len(job_examples), job.directory)
        return {}
    selected = {name: e.drop_mask() if split else e for name, e in listed.items() if split or _needs_labels(e)}
    if not selected and (split or not store.revisions):
        raise UserError(f"There are no {split} images." if split else "Every box has a mask already. Try --split val.")

    _warn_of_omitted_classes(selected.values(), data.classes)
    writer = LabelWriter(output, root, listed, data.classes)
    store.save()
    advice = f"To keep your edits, add --corrections {output}."
    with guard_outputs(output, "label", [*writer.list_all_files(), *_REPORT_FILES], overwrite, inputs, advice):
        labeller_directory = RunDirectory(output / "labeller", overwrite, inputs, "label")
        label_instances, metadata = _prepare_labeller(run_config, data, workdir, labeller_directory, split)
        background_model = load(workdir) if workdir and is_run and data.classes.unboxed else None

        def label_image(name: str) -> list[Instance]:
            if name not in selected:
                user_mask = examples.load_full_mask(listed[name], data.classes)
                writer.write_class_mask(name, user_mask, is_model_labelled=False)
                return examples.load_instances(listed[name], data.classes)
            instances = label_instances(selected[name])
            mask = label_dataset.rasterize_instances(selected[name], instances, data.classes)
            if background_model:
                label_dataset.fill_unboxed_classes(mask, selected[name], data.classes, background_model)
            writer.write_class_mask(name, mask, is_model_labelled=True)
            return instances

        progress = track_progress(map_with_prefetch(label_image, listed), "Labelling", "image", len(listed))
        labelled = dict(zip(listed, list(progress), strict=True))
        writer.write_history(labelled, store.history, withholds_masks=bool(split) or run_config.data.num_masks >= 0)
        writer.write_dataset(labelled)
        writer.write_class_list()
        review.write_review(output, listed, labelled, data.classes)
        results: dict[str, Any] = {
            "object_iou": metadata.object_iou,
            "objects": metadata.held_out_object_count,
            "split": "held out of train",
        }
        if split:
            unseen = {name: e for name, e in listed.items() if e.file_digest not in metadata.image_digests}
            results = _score_objects(unseen, labelled, data.classes) | {"split": split}
        write_json(output / "results.json", results)
    if split and results["objects"]:
        log.info("Object IoU on the %d %s masks: %.1f.", results["objects"], split, 100 * results["object_iou"])
    log.info("Wrote %d masks, the data set in five formats, and review.html to %s.", len(selected), output)
    return results


def _read_run_config(workdir: Path, overrides: Mapping[str, Any]) -> config.Config:
    run_config, _ = read_run_config(workdir, overrides)
    if run_config.task == "edges":
        raise UserError(f"{workdir} is an edge run, and `label` needs a segmentation run. To move masks, use `refine`.")
    return run_config


def _load_dataset(
    run_config: config.Config,
    run_directory: Path | None,
    overrides: Mapping[str, Any],
    read_annotations: AnnotationReader,
) -> Dataset:
    """With a run, the data keeps the run's split, and the run's classes keep their labels."""
    if run_directory is None:
        return dataset.load_dataset(run_config.data, run_config.seed, read_annotations=read_annotations)
    split = None if "data.root" in overrides else stored_split.read_split(run_directory)
    return dataset.load_dataset(
        run_config.data,
        run_config.seed,
        stored_split=split,
        allow_absent_classes=True,
        read_annotations=read_annotations,
    )


def _list_examples(data: Dataset, split: str | None) -> list[Example]:
    splits = {"train": data.train_without_coarse, "val": data.val, "test": data.test, "excluded": data.excluded}
    members = splits[split] if split else [example for members in splits.values() for example in members]
    return [example for example in members if example.record.objects is not None or example.record.mask]


def _needs_labels(example: Example) -> bool:
    return not (example.has_mask and example.boxes.has_mask.all())


def _warn_of_omitted_classes(selected: Iterable[Example], classes: Classes) -> None:
    names = {name for example in selected if example.record.objects for name in example.record.objects.names}
    if omitted := names - {*classes.names_with_background, IGNORED}:
        log.warning(
            "These classes are not in data.classes, so their boxes get no masks: %s.", ", ".join(sorted(omitted))
        )


def _prepare_labeller(
    run_config: config.Config, data: Dataset, workdir: Path | None, directory: RunDirectory, split: str | None
) -> tuple[InstanceLabeller, LabellerMetadata]:
    """Returns the labeller of `workdir`, or else one fitted in `directory`, and its metadata."""
    if workdir and (stored := labeller_files.find_labeller_directory(workdir)):
        labeller = labeller_files.load_labeller(stored, run_config.labeller, run_config.train.precision)
    elif workdir and (close_up := label_dataset.load_close_up_labeller(workdir, run_config, data.classes)):
        return close_up, LabellerMetadata("", image_digests=tuple(e.file_digest for e in data.train if e.has_mask))
    else:
        # Masks of the export's own validation and test splits are for scoring, so they are a last resort.
        others = [] if split else [*data.val, *data.test]
        candidates = [*data.train_without_coarse, *(e for e in others if _is_for_training(e.record))]
        if not (split or run_config.data.num_masks == 0 or any(e.boxes.has_mask.any() for e in candidates)):
            candidates = _list_examples(data, None)
        with directory.hold_lock():
            labeller, stored = train_labeller(candidates, data.classes, run_config, directory), directory.path
    return functools.partial(label_dataset.label_example, labeller, data.classes), labeller_files.read_metadata(stored)


def _is_for_training(record: ImageRecord) -> bool:
    return record.split == "train" or record.has_corrections


def _score_objects(
    listed: Mapping[str, Example], labelled: Mapping[str, Sequence[Instance]], classes: Classes
) -> dict[str, Any]:
    """Scores the single objects that have a true mask."""

    def score_image(name: str) -> list[tuple[float, float]]:
        example = listed[name]
        rows = zip(labelled[name], examples.load_instances(example, classes), example.boxes.loose, strict=True)
        return [
            (
                compute_patch_iou(actual.bitmap.rasterize(example.size), expected.bitmap.rasterize(example.size)),
                actual.score or 0,
            )
            for actual, expected, is_group in rows
            if actual.bitmap and expected.bitmap and not is_group
        ]

    ious, scores = np.reshape([pair for pairs in map_with_prefetch(score_image, listed) for pair in pairs], (-1, 2)).T
    return summarize_objects(ious, scores)
