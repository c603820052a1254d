"""A data set that stays on the devices gives the batches that the host builds."""

import chex
import jax
import pytest

from jboxseg.data import scenes
from jboxseg.stages import resolve_config
from jboxseg.training import feeding, parallel
from tests.tiny import make_tiny_config


@pytest.mark.parametrize("changes", [{}, {"method__box_weight": 1}, {"augment__per_box": True}])
def test_resident_batches_equal_host_batches(tmp_path, monkeypatch, changes):
    scenes.write_scenes(tmp_path, train=8, val=1, size=(90, 70))
    (tmp_path / "classes.txt").unlink()
    scenes.write_scenes(tmp_path, train=3, val=1, size=(30, 100))
    sampler = resolve_config.build_experiment(make_tiny_config(tmp_path, **changes)).sampler
    assert len({example.image.shape for example in sampler.examples}) == 2
    assert sampler.count_plane_bytes() == sum(plane.nbytes for plane in sampler.stack_planes().values())
    expected = [parallel.shard_batch(sampler.build_batch(step)) for step in range(0, 60, 6)]

    monkeypatch.setattr(feeding, "get_memory_budget", sampler.count_plane_bytes)
    load_batch = feeding.build_loader(sampler, range(4), 60)
    monkeypatch.setattr(sampler, "_load_planes", None)
    actual = [load_batch(step) for step in range(0, 60, 6)]
    chex.assert_trees_all_equal(actual, expected, strict=True)
    assert jax.tree.map(lambda x: x.sharding, actual) == jax.tree.map(lambda x: x.sharding, expected)
