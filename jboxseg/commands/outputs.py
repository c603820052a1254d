"""Checks and names of output files that several commands share."""

import collections
from collections.abc import Sequence
from pathlib import Path

from jboxseg import config
from jboxseg.data.dataset import Dataset
from jboxseg.data.examples import Example
from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.files import write_text
from jboxseg.runs.directory import read_run_config
from jboxseg.structures.classes import Classes


def check_output_outside_data(output: str | Path, data_config: config.Data) -> None:
    """Rejects an output path inside an input path, where it could replace input files or be read as data later."""

    def resolve_path(path: str | Path) -> Path:
        return Path(path) if storage.is_url(path) else Path(path).expanduser().resolve()

    for key in config.DATA_PATHS:
        if (input_path := getattr(data_config, key)) and resolve_path(output).is_relative_to(resolve_path(input_path)):
            raise UserError(
                f"Output path {output} is inside the input path data.{key}={input_path}. Choose a path outside it."
            )


def check_output_outside_run_data(workdir: Path, output: Path) -> None:
    """Applies `check_output_outside_data` to the data config of a run. A bare model directory has none."""
    if (workdir / "config.json").is_file():
        check_output_outside_data(output, read_run_config(workdir)[0].data)


def list_data_inputs(data_config: config.Data, dataset: Dataset | None = None) -> list[Path]:
    """Returns the `inputs` for `guard_outputs`: the config's paths, and the images, which can be outside them."""
    paths = [Path(path).expanduser() for key in config.DATA_PATHS if (path := getattr(data_config, key))]
    examples = (*dataset.train, *dataset.val, *dataset.test, *dataset.excluded) if dataset else ()
    return [*paths, *(example.record.image for example in examples)]


def index_by_output_name(examples: Sequence[Example]) -> dict[str, Example]:
    """Maps output names to examples. A name that occurs in several splits is prefixed with the split."""
    name_counts = collections.Counter(example.name for example in examples)
    return {
        example.name if name_counts[example.name] == 1 else f"{example.record.split}/{example.name}": example
        for example in examples
    }


def write_class_list(output_directory: Path, classes: Classes) -> None:
    """Writes `classes.txt`, whose line `i` is the class name of mask value `i`."""
    write_text(output_directory / "classes.txt", "\n".join(classes.names_with_background) + "\n")
