"""`compare` prints each run's score in its own row, and averages only runs of one config."""

import csv
import json
import shutil

import fsspec
import numpy as np
import pytest

from jboxseg import config
from jboxseg.commands import compare
from jboxseg.data import dataset
from jboxseg.data.stored_split import write_split
from jboxseg.errors import UserError
from jboxseg.io.files import write_json
from jboxseg.io.manifest import MANIFEST_NAME
from jboxseg.reports import comparison
from jboxseg.runs.directory import write_run_config
from jboxseg.stages.plan_grid import plan_grid
from tests.tiny import make_config_flags, make_tiny_config, run_cli


@pytest.fixture
def trained_names(monkeypatch):
    """Replaces training by a record whose IoU is `steps + 10 * margin + seed` percent, and lists the new runs."""
    names, automatic_steps = [], iter(range(50, 90, 10))

    def record_run(run_config, directory, reuse_results):
        with directory.hold_lock():
            if (directory.path / "results.json").exists():
                return
            steps = run_config.train.steps or next(automatic_steps)
            data = dataset.load_dataset(run_config.data, run_config.seed)
            protocol = {"method": "", "num_masks": 4, "objects": {"masked": 1, "boxed": 1}, "initial_weights": ""}
            metadata = protocol | {
                "data": data.compute_fingerprint(),
                "requested_batch_size": run_config.train.batch_size,
            }
            write_run_config(directory, config.freeze_config(run_config, {"train.steps": steps}), metadata)
            write_split(directory.path, data.describe_split())
            iou = {"star": (steps + 10 * run_config.method.margin + run_config.seed) / 100}
            scores = {"iou": iou, "box_spill": None, "boundary_f": None, "scored_pixels": 1}
            write_json(directory.path / "results.json", scores | {"protocol": protocol | {"steps": steps}})
            directory.upload()
            names.append(directory.path.name)

    monkeypatch.setattr(compare, "train_model", record_run)
    return names


def run_grid(root, workdir, margins, seeds="0", steps=40, cell=None, overwrite=False):
    """Returns the name, the seed count and the IoU of each table row. `margins` are (row name, margin) pairs."""
    rows = [{"name": name, "settings": {"method.margin": margin}} for name, margin in margins]
    grid = make_tiny_config(root, compare__rows=rows, compare__seeds=seeds, train__steps=steps)
    header, *table = compare.compare_runs(grid, workdir, cell, overwrite)
    return [tuple(row[header.index(column)] for column in ("method", "seeds", "IoU")) for row in table]


@pytest.mark.parametrize("names", [("margin=-1", "margin=1"), ("same", "same"), ("Case", "case")])
def test_rows_with_similar_names_have_their_own_runs(scene_directory, tmp_path, trained_names, names):
    margins = list(zip(names, (-1, 1), strict=True))
    expected = [(names[0], "1", "30.0"), (names[1], "1", "50.0")]
    assert run_grid(scene_directory, tmp_path, margins) == expected
    assert run_grid(scene_directory, tmp_path, margins[::-1]) == expected[::-1]
    assert run_grid(scene_directory, tmp_path, margins[1:]) == expected[1:]
    assert len({name.lower() for name in trained_names}) == len(trained_names) == 2


def test_runs_of_different_step_counts_are_not_averaged(scene_directory, tmp_path, trained_names):
    assert run_grid(scene_directory, tmp_path, [("a", 0)], "0,1") == [("a", "2", "40.5 ± 0.7")]
    assert run_grid(scene_directory, tmp_path, [("a", 0)], "0,1", steps=80, cell=1) == [("a", "1", "81.0")]
    assert run_grid(scene_directory, tmp_path, [("a", 0)], "0,1") == [("a", "2", "40.5 ± 0.7")]
    assert len(trained_names) == 3
    expected = [("a (train.steps=50)", "1", "50.0"), ("a (train.steps=60)", "1", "61.0")]
    assert run_grid(scene_directory, tmp_path / "automatic", [("a", 0)], "0,1", steps=0) == expected


def test_a_grid_without_manifests_is_reused_after_its_data_moved(scene_directory, tmp_path, trained_names):
    run_grid(scene_directory, tmp_path / "grid", [("a", 1)])
    for path in list(tmp_path.rglob(MANIFEST_NAME)):
        path.unlink()
    (tmp_path / "grid/table.md").write_text(comparison.LEGACY_NOTE)
    data = shutil.copytree(scene_directory, tmp_path / "data")
    assert run_grid(data, tmp_path / "grid", [("a", 0), ("a", 1)]) == [("a", "1", "40.0"), ("a", "1", "50.0")]
    assert len(trained_names) == 2 and trained_names[0] == "a-masks_4-seed_0"


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_an_edited_table_is_refused_before_training(scene_directory, tmp_path, trained_names, protocol):
    workdir = f"{protocol}{tmp_path}"
    run_grid(scene_directory, workdir, [("a", 1)])
    with fsspec.open(f"{workdir}/table.csv", "w") as file:
        file.write("edited")
    with pytest.raises(UserError, match=r"table\.csv \(changed"):
        run_grid(scene_directory, workdir, [("a", 1)], "0,1")
    assert len(trained_names) == 1
    assert run_grid(scene_directory, workdir, [("a", 1)], "0,1", overwrite=True) == [("a", "2", "50.5 ± 0.7")]
    assert run_grid(scene_directory, workdir, [("a", 1)]) == [("a", "1", "50.0")]


def test_compare_trains_cell_by_cell_and_tabulates_the_results(scene_directory, tmp_path):
    flags = make_config_flags(
        scene_directory, train__steps=10, compare__methods="masks_only", compare__num_masks="0,2", compare__seeds="0,1"
    )
    assert run_cli("compare", *flags, "--workdir", tmp_path, "--cell", 2) == 0
    first_path = tmp_path / "masks_only-masks_2-seed_0/results.json"
    modification_time = first_path.stat().st_mtime_ns
    assert run_cli("compare", *flags, "--workdir", tmp_path) == 0
    assert first_path.stat().st_mtime_ns == modification_time
    all_masks, two_masks = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    ious = [json.loads(path.read_text())["iou"] for path in tmp_path.glob("*masks_2-*/results.json")]
    scores = [100 * np.mean([iou["star"], iou["ring"]]) for iou in ious]
    assert (two_masks["IoU"], two_masks["spread"]) == (f"{np.mean(scores):.1f}", f"{np.std(scores, ddof=1):.1f}")
    assert (all_masks["masks"], all_masks["% of all masks"]) == ("12", "100.0")
    assert (two_masks["masks"], two_masks["seeds"]) == ("2", "2")


def test_a_thesis_table_scales_to_the_data_and_gives_baselines_the_same_sampling(scene_directory):
    overrides = {"data.root": scene_directory, "data.classes": "star"}
    rows = plan_grid(config.freeze_config(config.load("thesis_table_6_1"), overrides))
    assert [next(iter(row.runs.values())).data.num_masks for row in rows] == [-1, 2, 0, 2, *[2, 2, 1, 1, 1] * 2]
    overrides = {"compare.methods": "filled_boxes,box_teacher", "data.max_side": 0}
    rows = plan_grid(config.freeze_config(config.defaults(), overrides))
    assert len({(run.data.mask_share, run.method.masks_first) for row in rows[1:] for run in row.runs.values()}) == 1


def make_edge_results(mf_by_class):
    scores = {"mf": np.mean(list(mf_by_class.values())), "mf_by_class": mf_by_class}
    scores |= {"ap": 0.5, "ap_by_class": dict.fromkeys(mf_by_class, 0.5)}
    return scores | {"with_test_nms": scores | {"mf": 0.9}, "protocol": {"test_nms": False}}


def test_an_edge_table_has_each_published_figure_beside_its_score_and_spread(tmp_path):
    row = config.freeze_config(config.load("steal_table_5")).compare.rows[0]
    results = [make_edge_results({"car": car, "bus": 0.2}) for car in (0.6, 0.8)]
    header, *lines = comparison.write_comparison(
        tmp_path, "edges", "edges", [comparison.TableRow(row.name, results, True, row.published)]
    )
    mean, car, bus = (dict(zip(header, line, strict=True)) for line in lines)
    assert (car["class"], car["MF"], car["MF, published"]) == ("car", "70.0 ± 14.1", "89.31")
    assert (mean["MF, test NMS"], mean["MF, test NMS, published"]) == ("90.0 ± 0.0", "70.31")
    assert header.index("AP, published") == header.index("AP") + 1 and bus["AP, published"] == "62.27"
    _, car, _ = csv.DictReader((tmp_path / "edges.csv").read_text().splitlines())
    assert (car["MF"], car["MF, spread"]) == ("70.0", "14.1")


def test_the_thesis_tables_train_their_common_rows_once(scene_directory, tmp_path, trained_names):
    overrides = {"data.root": scene_directory, "data.classes": "star", "compare.seeds": "0", "train.steps": 40}
    overrides |= {"compare.reference_size": 1000}
    for preset, run_count in (("thesis_table_5_1", 5), ("thesis_table_6_1", 16)):
        header, *lines = compare.compare_runs(config.freeze_config(config.load(preset), overrides), tmp_path)
        assert len(trained_names) == run_count
    last = dict(zip(header, lines[-1], strict=True))
    assert [last[name] for name in ("box images", "box images, published", "IoU, published")] == ["11", "2680", "81"]
    assert (tmp_path / "table-5.1.md").is_file() and (tmp_path / "table-6.1.md").is_file()


def test_an_alignment_after_the_last_step_is_refused():
    with pytest.raises(UserError, match="never be aligned"):
        plan_grid(config.freeze_config(config.load("steal_table_5"), {"train.steps": 800}))
