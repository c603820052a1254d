"""The tables of docs/papers.md: `python -m benchmarks.papers DATA WORKDIR TABLE... [--set KEY=VALUE ...]`.

DATA holds `kitti-cityscapes` and `camvid`. The rows are those of the `compare` presets, and the network is that of
`benchmarks.probe`. Each finished run is stored under its config, so the command resumes and tables share their runs.
"""

import argparse
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.probe import ProbeTrainer
from jboxseg import config
from jboxseg.io.cache import compute_digest
from jboxseg.io.files import write_json
from jboxseg.ops import runtime
from jboxseg.reports import comparison, tables
from jboxseg.stages.plan_grid import plan_grid

PROBE = {
    "data.split": "given",
    "data.crop": "96x192",
    "augment.focus": 0.5,
    "model.name": "resnet18",
    "train.steps": 800,
    "train.batch_size": 6,
    "train.learning_rate": 1e-2,
    "train.schedule": "decay",
}
STREET = PROBE | {"data.root": "kitti-cityscapes", "data.classes": "car"}
EDGES = {
    "data.crop": "64x128",
    "augment.focus": 0.8,
    "edges.instances": False,
    "edges.nms": 1.0,
    "edges.direction": 0.1,
    "edges.regions": 5.0,
    "edges.align_from": 100,
    "edges.align_every": 250,
}
"""The losses' weights are those of the preset `street_edges`."""
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    "5.1": ("thesis_table_5_1", STREET),
    "6.1": ("thesis_table_6_1", STREET),
    "7.1": ("thesis_table_7_1", PROBE | {"data.root": "camvid", "data.classes": "car,pedestrian"}),
    "steal": ("steal_table_5", STREET | EDGES),
}
"""Each table's preset, and the changes to it."""
_get_trainer = functools.cache(ProbeTrainer)


def load_table_config(name: str, data: Path, overrides: Mapping[str, Any]) -> config.Config:
    preset, changes = TABLES[name]
    return config.freeze_config(config.load(preset), {**changes, "data.root": data / changes["data.root"], **overrides})


def load_or_train_run(run_config: config.Config, workdir: Path) -> dict[str, Any]:
    defaults = config.flatten_config(config.Config())
    values = {key: value for key, value in config.flatten_config(run_config).items() if value != defaults[key]}
    path = workdir / f"{compute_digest(json.dumps(values, sort_keys=True).encode())}.json"
    if not path.is_file():
        write_json(path, _get_trainer().train_run(run_config) | {"config": values})
    return json.loads(path.read_bytes())


def write_table(table_config: config.Config, workdir: Path) -> list[list[str]]:
    rows = []
    for grid_row in plan_grid(table_config):
        name, published = grid_row.row.name, grid_row.row.published
        results = [load_or_train_run(run, workdir) for run in grid_row.runs.values()]
        figures = [(column.replace("person", "pedestrian"), figure) for column, figure in published]
        uses_all_masks = next(iter(grid_row.runs.values())).data.num_masks < 0
        rows.append(comparison.TableRow(name, results, uses_all_masks, figures, results[0]["box_image_count"]))
    return comparison.write_comparison(workdir, table_config.compare.name, table_config.task, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("names", nargs="+", choices=TABLES)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="override config values")
    arguments = parser.parse_args()
    runtime.configure_runtime()
    for name in arguments.names:
        table_config = load_table_config(name, arguments.data, dict(item.split("=", 1) for item in arguments.set))
        print(name, tables.format_markdown(write_table(table_config, arguments.workdir)), sep="\n")


if __name__ == "__main__":
    main()
