"""The edge task through its commands, and coarse masks."""

import json
import shutil

import chex
import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy import ndimage

import jboxseg
from jboxseg import config
from jboxseg.data import dataset, roughness
from jboxseg.inference import contours
from jboxseg.inference.predictor import ProbabilityMaps
from jboxseg.stages import align_labels, edge_scores, resolve_config
from jboxseg.structures.classes import IGNORE
from jboxseg.tasks.task import LossInputs
from tests.tiny import EDGE_OVERRIDES, make_config_flags, make_tiny_config, read_metric, read_weights, run_cli


@pytest.fixture(scope="session")
def edge_run(tmp_path_factory, scene_directory):
    workdir = tmp_path_factory.mktemp("edges")
    jboxseg.train(make_tiny_config(scene_directory, **EDGE_OVERRIDES, train__steps=150), workdir)
    return workdir


def run_eval(tmp_path, *arguments):
    assert run_cli("eval", *arguments, "--output", tmp_path / "scores.json") == 0
    return json.loads((tmp_path / "scores.json").read_text())


def test_edge_run_learns_and_its_written_maps_reproduce_its_scores(edge_run, scene_directory, tmp_path, monkeypatch):
    results = json.loads((edge_run / "results.json").read_text())
    assert results["protocol"]["method"] == "steal"
    assert read_metric(edge_run, "loss/nms")[-1] < 0.85 * read_metric(edge_run, "loss/nms")[0]
    assert (
        run_cli(
            "predict", "--workdir", edge_run, "--input", scene_directory / "images/val", "--output", tmp_path / "maps"
        )
        == 0
    )
    monkeypatch.setattr(edge_scores, "_PIXELS_PER_PROCESS", 1)
    scores = run_eval(tmp_path, "--workdir", edge_run, "--predictions", tmp_path / "maps")
    assert (scores["mf"], scores["ap"]) == (results["mf"], results["ap"])
    assert results["mf"] > 0.3
    image = np.asarray(Image.open(scene_directory / "images/val/scene_0012.png"))
    model = jboxseg.load(edge_run)
    np.testing.assert_array_equal(model.predict_edges(image)[1], Image.open(tmp_path / "maps/class_002/scene_0012.png"))
    assert (model.predict_edges(image, nms=True) > 128).sum() < 0.7 * (model.predict_edges(image) > 128).sum()


def test_a_segmentation_run_is_scored_by_its_boundaries(run, tmp_path):
    assert 0.1 < run_eval(tmp_path, "--workdir", run, "--config.task=edges")["mf"] < 1


def test_an_exported_model_has_the_edges(edge_run, scene_directory, tmp_path):
    assert run_cli("export", "--workdir", edge_run, "--output", tmp_path / "model.onnx") == 0
    image = np.asarray(Image.open(scene_directory / "images/val/scene_0012.png"))
    (edges,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["edges"], {"image": image[None]})
    np.testing.assert_allclose(
        255 * edges[0].transpose(2, 0, 1), jboxseg.load(edge_run).predict_edges(image), atol=0.51
    )


def test_refine_restores_eroded_masks(edge_run, scene_directory, tmp_path):
    flags = make_config_flags(scene_directory)
    assert run_cli("roughen", *flags, "--split", "val", "--erode", 0.45, "--output", tmp_path / "coarse") == 0
    paths = ["--workdir", edge_run, "--input", scene_directory / "images", "--masks", tmp_path / "coarse"]
    assert run_cli("refine", *paths, "--output", tmp_path / "fine") == 0
    before, after = (
        run_eval(tmp_path, *flags, "--predictions", tmp_path / name)["miou"] for name in ("coarse", "fine")
    )
    assert after > before + 0.03
    assert "before" in (tmp_path / "fine/gallery.html").read_text()
    assert run_cli("refine", *paths, "--output", tmp_path / "coarse") == 1


def make_disk_maps():
    distance = np.hypot(*(np.indices((60, 70)) - 29.5))
    inside = (distance < 18).astype(np.float32)
    edges = np.exp(-0.5 * ((distance - 18) / 2.5) ** 2, dtype=np.float32)
    return distance, ProbabilityMaps(edges[None], np.stack([1 - inside, inside]))


@pytest.mark.parametrize("with_regions", [True, False])
def test_coarse_mask_grows_to_the_edge_and_accurate_mask_is_unchanged(with_regions):
    distance, maps = make_disk_maps()
    maps = maps if with_regions else maps._replace(regions=None)
    grown = contours.grow_labels((distance < 7).astype(np.uint8), maps, 60)
    assert abs(distance[grown != (distance < 18)] - 18).max(initial=0) < 1.5
    accurate = (distance < 17.3).astype(np.uint8)
    np.testing.assert_array_equal(contours.grow_labels(accurate, maps, 60), accurate)


def test_alignment_moves_a_noisy_mask_onto_the_edge():
    distance, maps = make_disk_maps()
    true = (distance < 18).astype(np.uint8)
    noisy = np.roll(true, (2, -2), (0, 1))
    assert (contours.align_labels(noisy, maps, config.Edges()) != true).sum() < 0.3 * (noisy != true).sum()


@pytest.mark.parametrize("has_regions", [True, False])
def test_registration_finds_the_image_edge_under_a_blurred_prediction_and_ignores_a_stronger_one(has_regions):
    distance = np.hypot(*(np.indices((64, 64)) - 31.5))
    true = (distance < 18).astype(np.uint8)
    image = np.repeat(np.select([distance < 11, distance < 18], [255, 60], 120)[..., None], 3, -1).astype(np.uint8)
    # The network's boundary is 1.5 pixels too far out.
    probability = 1 / (1 + np.exp((distance - 19.5) / 3))
    regions = np.stack([1 - probability, probability]) if has_regions else None
    maps = ProbabilityMaps(np.exp(-(((distance - 19.5) / 6) ** 2))[None], regions)
    noisy = np.roll(true, (3, -2), (0, 1))
    assert (contours.register_labels(noisy, maps, image) != true).sum() < 0.3 * (noisy != true).sum()


def test_label_noise_moves_masks_and_instances_together(scene_directory):
    run_config = make_tiny_config(scene_directory, **EDGE_OVERRIDES, edges__instances=True)
    sampler = resolve_config.build_experiment(run_config).sampler
    for clean, noisy in zip(sampler.examples, align_labels.add_label_noise(sampler, 3, 0).examples, strict=True):
        assert not np.array_equal(clean.mask.load(), noisy.mask.load())
        clean_pairs, noisy_pairs = (
            set(zip(e.mask.load().flat, e.instances.load().flat, strict=True)) for e in (clean, noisy)
        )
        assert noisy_pairs <= clean_pairs


def test_moved_pixels_join_the_nearest_instance():
    original, moved = np.array([[0, 0, 1, 1, 0, 0]]), np.array([[0, 1, 1, 1, 1, 1]])
    assert contours.reassign_instances(np.array([[0, 0, 5, 6, 0, 0]]), original, moved).tolist() == [[0, 5, 5, 6, 6, 6]]


def test_the_simulator_erodes_each_object_by_its_own_amount_and_warps_by_the_given_pixels():
    labels = np.kron(np.ones((6, 6), np.uint8), np.pad(np.ones((30, 30), np.uint8), 5))
    eroded = roughness.erode_labels(labels, np.zeros_like(labels), 0.3, np.random.default_rng(0))
    sides = np.sqrt(np.bincount(ndimage.label(eroded)[0].ravel())[1:])
    assert len(sides) == 36 and len(set(sides)) > 5 and (eroded <= labels).all()
    assert np.mean(1 - sides / 30) == pytest.approx(0.27, abs=0.07)
    columns = np.tile(np.arange(240, dtype=np.uint8), (240, 1))
    shifts = roughness.warp_labels(columns, 4, np.random.default_rng(0)).astype(int) - columns
    assert np.sqrt(np.mean(shifts**2)) == pytest.approx(4, abs=0.3)


def test_a_run_with_alignment_resumes_exactly(scene_directory, tmp_path):
    changes = {"edges__align_from": 100, "edges__align_every": 30, "train__steps": 150}
    run_config = make_tiny_config(scene_directory, **EDGE_OVERRIDES, **changes)
    jboxseg.train(run_config, tmp_path / "uninterrupted")
    assert sorted(path.name for path in (tmp_path / "uninterrupted/labels").iterdir()) == ["100.zip", "130.zip"]
    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "interrupted")
    shutil.rmtree(tmp_path / "interrupted/checkpoints/150")
    jboxseg.train(run_config, tmp_path / "interrupted")
    chex.assert_trees_all_equal(read_weights(tmp_path / "uninterrupted"), read_weights(tmp_path / "interrupted"))
    shutil.rmtree(tmp_path / "interrupted/checkpoints/150")
    (tmp_path / "interrupted/labels/130.zip").unlink()
    with pytest.raises(jboxseg.errors.UserError, match=r"130\.zip.* missing"):
        jboxseg.train(run_config, tmp_path / "interrupted")


def test_alignment_changes_the_loss_from_its_first_step(edge_run, scene_directory, tmp_path):
    jboxseg.train(
        make_tiny_config(scene_directory, **EDGE_OVERRIDES, edges__align_from=100, train__steps=150), tmp_path
    )
    is_equal = read_metric(tmp_path, "loss") == read_metric(edge_run, "loss")
    assert is_equal.tolist() == [True] * 10 + [False] * 5


@pytest.mark.parametrize("value", [0, IGNORE])
def test_a_batch_without_edges_has_a_finite_loss_and_gradient(scene_directory, value):
    run = resolve_config.build_experiment(make_tiny_config(scene_directory, **EDGE_OVERRIDES))
    task, batch = run.trainer.task, run.sampler.build_batch(0)
    batch.mask[:] = value

    def compute_loss(outputs):
        terms = task.compute_loss(
            LossInputs(task.name_outputs(outputs), None, task.prepare_batch(batch, None).targets, None, 0, None)
        )
        return sum(term.total for term in terms.values())

    total, gradient = jax.jit(jax.value_and_grad(compute_loss))(
        np.zeros((4, 32, 32, task.output_layout.channel_count), np.float32)
    )
    assert float(total) == pytest.approx(
        0 if value else 5 * np.log(3) * int((task.prepare_batch(batch, None).targets.labels == 0).sum()), 1e-3
    )
    assert np.isfinite(gradient).all()


def test_coarse_masks_replace_missing_ones_and_are_never_scored(scene_directory, tmp_path):
    assert run_cli("roughen", *make_config_flags(scene_directory), "--noise", 3, "--output", tmp_path) == 0
    shutil.copy(scene_directory / "masks/train/scene_0000.png", tmp_path / "scene_0012.png")
    baseline = resolve_config.build_experiment(make_tiny_config(scene_directory))
    run = resolve_config.build_experiment(make_tiny_config(scene_directory, data__rough=tmp_path))
    assert (run.data.num_masks, sum(example.is_coarse for example in run.data.train)) == (4, 8)
    assert [e.mask_digest for e in run.data.val] == [e.mask_digest for e in baseline.data.val]
    assert run.data.compute_fingerprint() != baseline.data.compute_fingerprint()
    for example in (example for example in run.data.train if example.is_coarse):
        np.testing.assert_array_equal(example.mask.load(), Image.open(tmp_path / f"{example.name}.png"))
    batch = run.sampler.build_batch(59)
    assert batch.has_mask.all() and not batch.classes.any()


def test_gtcoarse_adds_train_extra(tmp_path):
    ids = np.full((8, 12), 7, np.uint8)
    ids[2:5, 3:9], ids[0] = 26, 0
    for i, (split, kinds) in enumerate(
        {"train": ["Fine", "Coarse"], "val": ["Fine", "Coarse"], "train_extra": ["Coarse"]}.items()
    ):
        image = np.random.default_rng(i).integers(0, 256, ids.shape, np.uint8)
        files = {f"leftImg8bit/{split}/a/a_{i}_leftImg8bit.png": image}
        files |= {
            f"gt{kind}/{split}/a/a_{i}_gt{kind}_{name}.png": ids for kind in kinds for name in ("labelIds", "color")
        }
        for name, pixels in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name)
    data = dataset.load_dataset(config.Data(root=str(tmp_path), rough=str(tmp_path / "gtCoarse"), classes=("car",)), 0)
    assert sorted((e.record.image.stem, e.has_mask, e.is_coarse) for e in data.train + data.val) == [
        ("a_0_leftImg8bit", True, False),
        ("a_1_leftImg8bit", True, False),
        ("a_2_leftImg8bit", False, True),
    ]
    extra = next(example for example in data.train if example.is_coarse)
    np.testing.assert_array_equal(extra.mask.load(), np.select([ids == 26, ids == 0], [1, IGNORE]))


def test_instance_edges_separate_touching_objects(tmp_path):
    values = np.zeros((32, 32), np.uint16)
    values[8:24, 4:16], values[8:24, 16:28] = 1000, 1001
    for directory, pixels in (("images", np.zeros((32, 32, 3), np.uint8)), ("masks", values)):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "a.png")
    for instances in (False, True):
        overrides = {"augment__zoom": 1, "augment__shift": 0, "data__classes": "car", "edges__instances": instances}
        run = resolve_config.build_experiment(make_tiny_config(tmp_path, **EDGE_OVERRIDES, **overrides))
        edges = run.trainer.task.prepare_batch(run.sampler.build_batch(0), None).targets.edges
        assert np.flatnonzero(edges[0, 0, 16]).tolist() == [2, 3, 4, 5, *[14, 15, 16, 17] * instances, 26, 27, 28, 29]
