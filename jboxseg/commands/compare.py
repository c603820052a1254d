"""`compare`: trains a resumable grid of runs, and writes its table."""

import collections
import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from jboxseg.commands import outputs
from jboxseg.commands.train import open_run_directory
from jboxseg.config import Config
from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.guard import adopt_files, guard_outputs
from jboxseg.ops import runtime
from jboxseg.reports import comparison
from jboxseg.stages.plan_grid import GridRow, locate_runs, plan_grid, read_finished_runs
from jboxseg.stages.train_model import train_model
from jboxseg.training import cluster

log = logging.getLogger(__name__)


def compare_runs(
    config: Config, workdir: str | Path, cell: int | None = None, overwrite: bool = False
) -> list[list[str]]:
    """Trains every cell, or only the one at index `cell`, and returns the table of all finished cells."""
    outputs.check_output_outside_data(workdir, config.data)
    runtime.configure_runtime()
    with cluster.join_job():
        planned_rows = plan_grid(config)
        grid_rows = cluster.run_on_leader(lambda: [locate_runs(row, workdir) for row in planned_rows])
        cells = list({name: run for row in grid_rows for name, run in row.runs.items()}.items())
        if cell is not None and not 0 <= cell < len(cells):
            raise UserError(f"--cell must be from 0 to {len(cells) - 1} for this grid, got {cell}.")
        cluster.run_on_leader(lambda: _check_table_files(config, workdir, overwrite))
        directories = {
            index: open_run_directory(run, f"{workdir}/{name}", overwrite)
            for index, (name, run) in enumerate(cells)
            if cell in (None, index)
        }
        for index, directory in directories.items():
            name, run = cells[index]
            log.info("Cell %d of 0 to %d: %s", index, len(cells) - 1, name)
            train_model(run, directory, reuse_results=True)
        return cluster.run_on_leader(lambda: _write_table(config, grid_rows, workdir, overwrite))


def _check_table_files(config: Config, workdir: str | Path, overwrite: bool) -> None:
    with _guard_table_files(config, workdir, overwrite):
        pass


def _write_table(config: Config, grid_rows: Sequence[GridRow], workdir: str | Path, overwrite: bool) -> list[list[str]]:
    table_rows = [table_row for grid_row in grid_rows for table_row in _group_finished_runs(grid_row, workdir)]
    with _guard_table_files(config, workdir, overwrite) as directory:
        return comparison.write_comparison(directory, config.compare.name, config.task, table_rows)


def _group_finished_runs(grid_row: GridRow, workdir: str | Path) -> Iterator[comparison.TableRow]:
    """Yields one table row, or several if the seeds differ in their identity, such as in an automatic value."""
    runs = read_finished_runs(grid_row, workdir)
    first_identity = runs[0].identity if runs else {}
    differing_keys = [key for key, value in first_identity.items() if any(run.identity[key] != value for run in runs)]
    groups = collections.defaultdict(list)
    for run in runs:
        groups[", ".join(f"{key}={run.identity[key]}" for key in differing_keys)].append(run)
    uses_all_masks = next(iter(grid_row.runs.values())).data.num_masks < 0
    for difference, group in groups.items():
        name = f"{grid_row.row.name} ({difference})" if difference else grid_row.row.name
        results = [run.results for run in group]
        yield comparison.TableRow(name, results, uses_all_masks, grid_row.row.published, group[0].box_image_count)


@contextlib.contextmanager
def _guard_table_files(config: Config, workdir: str | Path, overwrite: bool) -> Iterator[Path]:
    file_names = comparison.list_file_names(config.compare.name, config.task)
    with storage.edit_files(workdir, file_names) as directory:
        table_path = directory / f"{config.compare.name}.md"
        if table_path.is_file() and comparison.LEGACY_NOTE.encode() in table_path.read_bytes():
            adopt_files(directory, "compare", file_names)
        inputs = outputs.list_data_inputs(config.data)
        with guard_outputs(directory, "compare", file_names, overwrite, inputs):
            yield directory
