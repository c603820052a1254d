"""Grids of methods on street images: `python -m benchmarks.quality DATA WORKDIR NAME...`.

DATA holds `kitti-cityscapes` and `camvid`. Grids on the same images share their finished runs.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from jboxseg import config
from jboxseg.commands.compare import compare_runs
from jboxseg.reports import tables

STREET = {"data.root": "kitti-cityscapes"}
CAMVID = {"data.root": "camvid", "data.classes": "car,pedestrian"}
CANDIDATE_METHODS = "close_up,filled_boxes,masks_only"
FROM_SCRATCH = {"model.name": "erfnet", "train.steps": 800, "train.learning_rate": 2e-3, "train.head_rate": 5}


def make_grid(methods: str, num_masks: str, seeds: str = "0") -> dict[str, Any]:
    return {"compare.methods": methods, "compare.num_masks": num_masks, "compare.seeds": seeds}


# Each grid's directory, and its changes to the `street` preset.
GRIDS: dict[str, tuple[str, dict[str, Any]]] = {
    "street": ("street", STREET | make_grid("close_up", "8,0,29", "0,1,2")),
    "baselines": ("street", STREET | make_grid("label_uncertainty,filled_boxes,masks_only", "8,29")),
    "sloppy": ("sloppy", STREET | make_grid("close_up", "8") | {"data.box_jitter": 0.1, "data.box_dropout": 0.1}),
    "camvid": ("camvid", CAMVID | make_grid(CANDIDATE_METHODS, "18", "0,1")),
    "erfnet": ("erfnet", STREET | make_grid(CANDIDATE_METHODS, "8") | FROM_SCRATCH),
    "19-classes": (
        "19-classes",
        STREET | make_grid("close_up,masks_only", "29") | {"data.classes": "", "train.steps": 240},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("names", nargs="+", choices=GRIDS)
    parser.add_argument("--cell", type=int, help="train only this run, so that several processes can share a grid")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jboxseg").setLevel(logging.INFO)
    for name in arguments.names:
        directory, changes = GRIDS[name]
        grid_config = config.freeze_config(
            config.load("street"), changes | {"data.root": arguments.data / changes["data.root"]}
        )
        print(
            name,
            tables.format_markdown(compare_runs(grid_config, arguments.workdir / directory, arguments.cell)),
            sep="\n",
        )


if __name__ == "__main__":
    main()
