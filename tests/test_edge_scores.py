import json

import numpy as np
import pytest
import scipy.io
import skimage.morphology
from scipy import ndimage, optimize, spatial

from jboxseg import config
from jboxseg.data import dataset
from jboxseg.metrics import edges, thinning
from tests.tiny import run_cli


def generate_strengths(seed, shape=(30, 37)):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), 1 + seed % 3)
    return (field - field.min()) / np.ptp(field)


@pytest.mark.parametrize("seed", range(4))
def test_thinning_all_thresholds_at_once_equals_scikit_image(seed):
    levels = (generate_strengths(seed) * 99).astype(int)
    points, kept = thinning.thin_levels(levels, 99)
    for level, row in enumerate(kept):
        np.testing.assert_array_equal(points[row], np.argwhere(skimage.morphology.thin(levels > level)))


@pytest.mark.parametrize("seed", range(3))
def test_match_count_equals_that_of_an_optimal_assignment(seed):
    strength, truth = generate_strengths(seed), thinning.thin_mask(generate_strengths(seed + 5) > 0.5)
    matched, predicted, true = edges.match_edges(strength, truth, 2.3)
    for i in range(0, 99, 7):
        points = np.argwhere(skimage.morphology.thin(strength >= edges.THRESHOLDS[i]))
        close = spatial.distance.cdist(points, np.argwhere(truth)) <= 2.3
        best = close[optimize.linear_sum_assignment(close, maximize=True)].sum()
        assert (matched[i], predicted[i], true[i]) == (best, len(points), truth.sum())


def test_true_edges_score_one_and_an_absent_class_is_in_no_mean():
    labels = np.zeros((40, 40), np.uint8)
    labels[10:30, 12:28] = 1
    protocol = edges.PROTOCOLS["sbd"]
    maps = np.stack([edges.find_true_edges(labels, None, 1, protocol), np.eye(40)]).astype(np.uint8) * 255
    counts = edges.count_image_matches(maps, labels, None, protocol, test_nms=False)
    scores = edges.compute_scores(counts, ("here", "absent"), protocol)
    assert (scores["mf"], scores["mf_by_class"]) == (1, {"here": 1, "absent": None})
    assert counts[1, 1, 0] == 30  # False positives count, but not those in the margin.
    assert not edges.count_image_matches(maps, labels, None, edges.PROTOCOLS["sbd_original"], test_nms=False)[1].any()


def test_eval_gives_the_matlab_benchmarks_results(public_data, tmp_path):
    benchmark_directory = public_data / "edge-benchmarks/sbd"
    flags = [
        "--config.task=edges",
        "--config.edges.protocol=sbd_original",
        f"--config.data.root={benchmark_directory / 'datadir'}",
    ]
    assert (
        run_cli("eval", *flags, "--predictions", benchmark_directory / "indir", "--output", tmp_path / "scores.json")
        == 0
    )
    scores = json.loads((tmp_path / "scores.json").read_text())
    summary, curve = (
        np.loadtxt(benchmark_directory / "outdir" / name) for name in ("eval_bdry.txt", "eval_bdry_thr.txt")
    )
    np.testing.assert_allclose([scores["mf"], scores["ap"]], summary[[3, 8]], atol=0.002)
    np.testing.assert_allclose(list(scores["curves"]["person"].values()), curve[:, 1:3].T, atol=0.002)
    assert "no maps of boat, bottle, chair" in scores["warnings"][0]
    assert (tmp_path / "scores-curves.png").is_file()


def test_sbd_gives_a_box_for_each_instance(public_data):
    root = public_data / "edge-benchmarks/sbd/datadir"
    data = dataset.load_dataset(config.Data(root=str(root)), 0, instances=True)
    for example in data.val:
        stored = scipy.io.loadmat(root / "inst" / f"{example.name}.mat", simplify_cells=True)["GTinst"]
        assert sorted(example.boxes.labels) == sorted(stored["Categories"])
        assert len(np.unique(example.instances.load())) == len(stored["Categories"]) + 1
    assert len(data.val) == 2


def test_error_names_a_corrupt_sbd_file(tmp_path, capsys):
    from PIL import Image

    for directory in ("img", "cls"):
        (tmp_path / "sbd" / directory).mkdir(parents=True)
    (tmp_path / "sbd/train.txt").write_text("a\r\nb\r\n")
    (tmp_path / "sbd/val.txt").write_text("")
    for name in "ab":
        Image.new("RGB", (8, 8)).save(tmp_path / f"sbd/img/{name}.jpg")
    scipy.io.savemat(tmp_path / "sbd/cls/a.mat", {"other": 1})
    (tmp_path / "sbd/cls/b.mat").write_bytes(b"MATLAB")
    assert run_cli(f"--config.data.root={tmp_path / 'sbd'}", "--workdir", tmp_path / "run") == 1
    assert capsys.readouterr().err.count("not one of SBD's label files") == 2


def test_matching_in_subgraphs_equals_matching_the_whole_graph(monkeypatch):
    rng = np.random.default_rng(0)
    strength, truth = rng.random((40, 60)) * (rng.random((40, 60)) < 0.2), rng.random((40, 60)) < 0.1
    expected = edges.match_edges(strength, truth, 2.0)
    monkeypatch.setattr(edges, "_MAX_CANDIDATE_PAIRS", 100)
    np.testing.assert_array_equal(edges.match_edges(strength, truth, 2.0), expected)
    assert 0 < expected[0, 0] < truth.sum()
