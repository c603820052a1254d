"""`eval`: scores a run, or a directory of predictions, on the validation or test split."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jboxseg.commands import outputs
from jboxseg.config import Config, freeze_config, load
from jboxseg.data import held_out, predictions
from jboxseg.data.dataset import Dataset
from jboxseg.data.stored_split import SPLIT_FILE, read_split
from jboxseg.errors import UserError
from jboxseg.io import images
from jboxseg.io.files import write_json
from jboxseg.io.guard import guard_outputs
from jboxseg.metrics import edges
from jboxseg.metrics.segmentation import compute_scores
from jboxseg.runs.directory import list_model_files, read_run_config
from jboxseg.stages import edge_scores, evaluate_model


def run_evaluation(
    config_name: str | None,
    overrides: Mapping[str, Any],
    workdir: Path | None,
    prediction_directory: Path | None,
    split: str | None = None,
    output: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Scores `prediction_directory` or, without it, the model of `workdir`. Writes the scores to `output`, if given."""
    if workdir and config_name:
        raise UserError("A run has its own config: give --workdir or --config, not both.")
    if not (workdir or prediction_directory):
        raise UserError("eval needs --workdir RUN, or --predictions DIR with the data's config.")
    if workdir:
        config, _ = read_run_config(workdir, overrides)
    else:
        config = freeze_config(load(config_name or "default"), overrides)
    with contextlib.ExitStack() as stack:
        if output:
            outputs.check_output_outside_data(output, config.data)
            names = [output.name] + [_get_curves_path(output).name] * (config.task == "edges")
            inputs = outputs.list_data_inputs(config.data)
            if workdir:
                inputs += [*list_model_files(workdir), workdir / "config.json", workdir / SPLIT_FILE]
            if prediction_directory:
                inputs += images.find_files(prediction_directory)
            stack.enter_context(guard_outputs(output.parent, "eval", names, overwrite, inputs))
        if prediction_directory:
            results = evaluate_predictions(config, prediction_directory, split or "val", workdir)
        else:
            assert workdir is not None
            results = evaluate_run(workdir, overrides, split or "val")
        if output:
            write_results(output, results)
    return results


def evaluate_run(workdir: Path, overrides: Mapping[str, Any], split: str = "val") -> dict[str, Any]:
    """`overrides` can point `data.root` at data that has moved, or at another set with the same classes."""
    # Scoring a directory of predictions does not need JAX.
    from jboxseg.inference import model_files
    from jboxseg.inference.predictor import Predictor
    from jboxseg.ops import runtime

    config, run_metadata = read_run_config(workdir, overrides)
    runtime.configure_runtime()
    runtime.check_devices()
    predictor = Predictor(*model_files.load_model(workdir), precision=config.train.precision)
    data = _load_scored_data(config, split, workdir)
    if data.classes.names != (names := predictor.model_metadata.classes.names):
        raise UserError(f"{workdir} predicts {','.join(names)}; data.classes must be the same.")
    protocol = evaluate_model.describe_protocol(config, data, run_metadata, split)
    return evaluate_model.score_model(predictor, data, config) | {"protocol": protocol}


def evaluate_predictions(
    config: Config, directory: Path, split: str = "val", workdir: Path | None = None
) -> dict[str, Any]:
    """Scores masks or, for the task `edges`, edge maps, on the images that the run in `workdir` held out, if given."""
    if not directory.is_dir():
        raise UserError(f"--predictions: there is no directory {directory}.")
    data = _load_scored_data(config, split, workdir)
    if config.task == "segmentation":
        read_mask = predictions.make_mask_reader(directory, data.scored_examples, data.classes)
        results = compute_scores(evaluate_model.count_predictions(data, data.scored_examples, read_mask), data.classes)
    else:
        read_edges, absent_indices = predictions.make_edge_reader(directory, data.scored_examples, data.classes)
        counts = edge_scores.count_edge_matches(data.scored_examples, read_edges, data.classes, config.edges)
        missing_names = ", ".join(data.classes.names[index] for index in absent_indices if counts[index, 2].any())
        counts[absent_indices] = 0
        results = edges.compute_scores(counts, data.classes.names, edges.PROTOCOLS[config.edges.protocol])
        warning = f"{directory} has no maps of {missing_names}, so the means lack them."
        results["warnings"] = [warning] if missing_names else []
    return results | {"protocol": evaluate_model.describe_split_protocol(config, data, split)}


def write_results(path: Path, results: dict[str, Any]) -> None:
    """Writes the scores and, for edges, their precision-recall plot."""
    write_json(path, results)
    if results.get("curves"):
        from jboxseg.reports import charts

        images.write_image(_get_curves_path(path), charts.plot_precision_recall(results["curves"]))


def _get_curves_path(results_path: Path) -> Path:
    return results_path.with_name(f"{results_path.stem}-curves.png")


def _load_scored_data(config: Config, split: str, workdir: Path | None) -> Dataset:
    run = None
    if workdir:
        run_config, run_metadata = read_run_config(workdir)
        start_time = (workdir / "config.json").stat().st_mtime
        run = held_out.TrainedRun(
            run_config.data, run_config.seed, read_split(workdir), run_metadata["data"], start_time
        )
    return held_out.load_held_out(config.data, split, config.needs_instances, run)
