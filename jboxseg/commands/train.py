"""`train`: trains a run, or resumes it."""

from pathlib import Path
from typing import Any

from jboxseg.commands import outputs
from jboxseg.config import Config
from jboxseg.ops import runtime
from jboxseg.runs.directory import RunDirectory, list_model_files
from jboxseg.stages.train_model import train_model
from jboxseg.training import cluster


def run_training(config: Config, workdir: str | Path, overwrite: bool = False) -> dict[str, Any]:
    """Returns the content of `results.json`."""
    runtime.configure_runtime()
    with cluster.join_job():
        return train_model(config, open_run_directory(config, workdir, overwrite))


def open_run_directory(config: Config, workdir: str | Path, overwrite: bool) -> RunDirectory:
    """Returns the directory after checking that training there would replace no input and no foreign file."""
    outputs.check_output_outside_data(workdir, config.data)
    inputs = outputs.list_data_inputs(config.data)
    for source in filter(None, (config.model.weights, config.labeller.weights)):
        inputs += list_model_files(Path(source).expanduser())
    directory = RunDirectory(workdir, overwrite, inputs)
    cluster.run_on_leader(directory.check_local_files)
    return directory
