"""Expands `compare.*` into one config for each row and seed, and assigns each config a run directory of its own."""

import dataclasses
import functools
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from jboxseg.config import DATA_PATHS, Compare, Config, Data, Row, flatten_config, freeze_config
from jboxseg.data import dataset
from jboxseg.data.stored_split import SPLIT_FILE, StoredSplit, read_split
from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.cache import compute_digest
from jboxseg.runs.directory import get_immutable_config, make_paths_absolute, read_run_config
from jboxseg.runs.history import RunHistory
from jboxseg.stages import resolve_config
from jboxseg.tasks import methods

log = logging.getLogger(__name__)


class GridRow(NamedTuple):
    row: Row
    runs: dict[str, Config]
    """The config of each seed, by the name of its directory."""
    short_prefix: str
    """The start of the directory names, unless another config has it."""
    distinguishing_keys: frozenset[str]
    """The keys in which this row differs from other rows with the same `short_prefix`."""
    has_automatic_max_side: bool


class FinishedRun(NamedTuple):
    identity: dict[str, Any]
    """The values that must be equal for the scores of two runs to be averaged."""
    results: dict[str, Any]
    box_image_count: int


class _StoredRun(NamedTuple):
    name: str
    config: Config
    metadata: dict[str, Any]
    split: StoredSplit


def plan_grid(config: Config) -> list[GridRow]:
    grid = config.compare
    mask_scale = 1.0
    if grid.reference_size:
        train_count = len(dataset.load_dataset(dataclasses.replace(config.data, num_masks=-1), 0).train)
        mask_scale = train_count / grid.reference_size
    rows, base_config = grid.rows or _list_default_rows(config), dataclasses.replace(config, compare=Compare())
    row_configs = [freeze_config(base_config, dict(row.settings)) for row in rows]
    _check_grid(config, row_configs)
    # `filled_boxes` samples like the first method that it is a baseline for, since sampling alone changes the scores.
    method_names = (run.method.name for run in row_configs if run.method.name not in ("masks_only", "filled_boxes"))
    reference_method, resolve_max_side = next(method_names, "filled_boxes"), functools.cache(_resolve_shared_max_side)
    resolved_configs, prefixes = [], []
    for row, run in zip(rows, row_configs, strict=True):
        changes: dict[str, Any] = {
            "data.max_side": resolve_max_side(run.task, dataclasses.replace(run.data, num_masks=-1))
        }
        if run.method.name == "filled_boxes":
            changes |= resolve_config.resolve_sampling(freeze_config(run, {"method.name": reference_method}))
        if run.data.num_masks > 0:
            changes["data.num_masks"] = max(1, round(run.data.num_masks * mask_scale))
        resolved_configs.append(freeze_config(run, resolve_config.resolve_method_defaults(run) | changes))
        mask_count = "all" if run.data.num_masks < 0 else resolved_configs[-1].data.num_masks
        prefixes.append(f"{re.sub(r'[^A-Za-z0-9]+', '_', row.name).strip('_')}-masks_{mask_count}")

    grid_rows, values = [], [flatten_config(freeze_config(run, {"seed": 0})) for run in resolved_configs]
    for index, (row, run, prefix) in enumerate(zip(rows, resolved_configs, prefixes, strict=True)):
        # Some file systems ignore case.
        colliding = [values[other] for other in range(len(rows)) if prefixes[other].lower() == prefix.lower()]
        keys = frozenset(key for other in colliding for key in other if other[key] != values[index][key])
        unique_prefix = _add_config_digest(prefix, run, row) if keys else prefix
        runs = {f"{unique_prefix}-seed_{seed}": freeze_config(run, {"seed": seed}) for seed in grid.seeds}
        grid_rows.append(GridRow(row, runs, prefix, keys, row_configs[index].data.max_side < 0))
    return grid_rows


def _check_grid(config: Config, row_configs: list[Config]) -> None:
    if not re.fullmatch(r"\w[\w.-]*", config.compare.name):
        raise UserError(f"compare.name must consist of letters, digits, '.' and '-', got {config.compare.name!r}.")
    for run in row_configs:
        if run.task != config.task:
            raise UserError(f"compare.rows sets task={run.task}, but all rows of a table must have task={config.task}.")
        if run.task == "edges" and 0 < run.train.steps <= run.edges.align_from:
            raise UserError(
                f"edges.align_from={run.edges.align_from} is not below train.steps={run.train.steps}, so its row would "
                "never be aligned. Lower edges.align_from."
            )


def locate_runs(grid_row: GridRow, workdir: str | Path) -> GridRow:
    """Returns `grid_row` with the directories in `workdir` that hold its configs, or are free for them."""
    runs = {}
    for planned_name, config in grid_row.runs.items():
        long_prefix = _add_config_digest(grid_row.short_prefix, config, grid_row.row)
        long_name, short_name = (f"{prefix}-seed_{config.seed}" for prefix in (long_prefix, grid_row.short_prefix))
        stored_runs = {name: _fetch_stored_run(workdir, name) for name in (long_name, short_name)}
        matches = (run for run in stored_runs.values() if run and _is_run_of_config(run, config, grid_row))
        if match := next(matches, None):
            runs[match.name] = freeze_config(config, {"data.max_side": match.config.data.max_side})
        elif stored_runs[short_name]:
            log.info("%s holds a run of another config, so this one uses %s.", short_name, long_name)
            runs[long_name] = config
        else:
            runs[planned_name] = config
    return grid_row._replace(runs=runs)


def read_finished_runs(grid_row: GridRow, workdir: str | Path) -> list[FinishedRun]:
    """Returns the finished runs of a row from `locate_runs` that used its config and the current training data."""
    finished_runs = []
    for name, config in grid_row.runs.items():
        path, run = storage.fetch_path(f"{workdir}/{name}/results.json"), _fetch_stored_run(workdir, name)
        if not (run and path.is_file()):
            continue
        data = _load_unchanged_data(run, config) if _is_run_of_config(run, config, grid_row) else None
        if data is None:
            log.warning("The table omits %s, which was trained with another config or other data.", name)
            continue
        results = json.loads(path.read_bytes())
        has_legacy_labeller = run.split.is_legacy and methods.get_method(config.method.name).labels_boxes
        identity = _select_identity(run.config) | {
            "train.steps": results["protocol"]["steps"],
            "extensions": results["protocol"].get("extensions", []),
            "scored_pixels": results.get("scored_pixels", results["protocol"].get("images")),
            "labeller": "close-up" if has_legacy_labeller else "SAM",
        }
        if identity["train.steps"] == run.config.train.steps:
            finished_runs.append(FinishedRun(identity, results, count_box_images(data, results)))
    return finished_runs


def count_box_images(data: dataset.Dataset, results: dict[str, Any]) -> int:
    """The number of training images of which a run with these `results` used only the boxes."""
    return sum(not example.is_dense for example in data.train) if results["protocol"]["objects"]["boxed"] else 0


def _fetch_stored_run(workdir: str | Path, name: str) -> _StoredRun | None:
    config_path, split_path = (storage.fetch_path(f"{workdir}/{name}/{file}") for file in ("config.json", SPLIT_FILE))
    if not config_path.is_file():
        return None
    return _StoredRun(name, *read_run_config(config_path.parent), read_split(split_path.parent))


def _select_identity(config: Config) -> dict[str, Any]:
    """Returns the values that determine a run's scores, other than its seed and its data."""
    values = get_immutable_config(config) | {
        "train.steps": config.train.steps,
        "train.precision": config.train.precision,
    }
    del values["seed"]
    return values


def _add_config_digest(prefix: str, config: Config, row: Row) -> str:
    """The digest omits default values, so that a new config key does not change it."""
    defaults = flatten_config(Config())
    values = {key: value for key, value in _select_identity(config).items() if value != defaults[key]}
    text = json.dumps([values, dict(row.settings)], sort_keys=True, default=str)
    return f"{prefix}-{compute_digest(text.encode())[:8]}"


def _is_run_of_config(run: _StoredRun, config: Config, grid_row: GridRow) -> bool:
    """An automatic value matches any stored value, and data matches by its paths or, if it has moved, its content."""
    expected, actual = flatten_config(make_paths_absolute(config)), flatten_config(run.config)
    actual["train.batch_size"] = run.metadata["requested_batch_size"]
    automatic_keys = set(resolve_config.select_kept_values(config, run.config, 0, RunHistory()))
    if not config.data.classes:
        automatic_keys.add("data.classes")
    if grid_row.has_automatic_max_side:
        automatic_keys.add("data.max_side")
    compared_keys = (_select_identity(config).keys() - automatic_keys) | {"seed"}
    if run.name == f"{grid_row.short_prefix}-seed_{config.seed}":  # It can belong to another row.
        compared_keys |= grid_row.distinguishing_keys
    has_same_paths = all(expected[f"data.{name}"] == actual[f"data.{name}"] for name in DATA_PATHS)
    return all(expected[key] == actual[key] for key in compared_keys) and (
        has_same_paths or _load_unchanged_data(run, config) is not None
    )


def _load_unchanged_data(run: _StoredRun, config: Config) -> dataset.Dataset | None:
    """Returns the data set at the paths of `config`, if it is the one that `run` was trained on."""
    data_config = dataclasses.replace(run.config.data, **{name: getattr(config.data, name) for name in DATA_PATHS})
    data = dataset.inspect_dataset(data_config, config.seed, instances=config.needs_instances, stored_split=run.split)
    return data if data.compute_fingerprint() == run.metadata["data"] else None


def _resolve_shared_max_side(task: Any, data_config: Data) -> int:
    """Resolves `data.max_side` from all masks, since runs with few masks would each resolve another value."""
    if data_config.max_side >= 0:
        return data_config.max_side
    config, _ = resolve_config.resolve_max_side(
        Config(task=task, data=data_config), dataset.load_dataset(data_config, 0)
    )
    return config.data.max_side


def _list_default_rows(config: Config) -> list[Row]:
    grid = config.compare
    if config.task == "edges":
        return [
            Row("cross-entropy", (("edges.nms", 0), ("edges.direction", 0))),
            Row("with NMS loss", (("edges.direction", 0),)),
            Row("with NMS and direction losses", ()),
        ]
    pairs = [("masks_only", -1)] + [(name, count) for name in grid.methods for count in grid.num_masks if count >= 0]
    return [
        Row(name, (("method.name", name), ("data.num_masks", count)))
        for name, count in pairs
        if count or methods.get_method(name).uses_boxes
    ]
