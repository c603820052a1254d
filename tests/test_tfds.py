import importlib.util
import io
import json
import struct
import zipfile

import chex
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from jboxseg.data import dataset, scenes
from jboxseg.errors import UserError
from jboxseg.stages import resolve_config
from tests.datasets import load_test_dataset, write_text_file
from tests.tiny import make_tiny_config, run_cli


def assert_same_batches(first, second):
    for step in (0, 59):
        chex.assert_trees_all_equal(
            *(resolve_config.build_experiment(config).sampler.build_batch(step) for config in (first, second))
        )


def test_cityscapes_builder_keeps_instances_and_gives_the_same_batches(tmp_path):
    for i in range(8):
        image, mask = scenes.generate_scene(np.random.default_rng(i), (40, 56))
        ids = np.array([7, 26, 24], np.uint8)[mask]
        instances = np.where(mask, ids * np.uint16(1000) + (np.arange(56) > 27), ids).astype(np.uint16)
        stem = f"{'train' if i < 6 else 'val'}/city/city_{i}"
        files = {f"leftImg8bit/{stem}_leftImg8bit.png": image, f"gtFine/{stem}_gtFine_labelIds.png": ids}
        for name, pixels in (files | {f"gtFine/{stem}_gtFine_instanceIds.png": instances}).items():
            (tmp_path / "directory" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "directory" / name)
            with zipfile.ZipFile(tmp_path / f"{name.partition('/')[0]}_trainvaltest.zip", "a") as archive:
                archive.write(tmp_path / "directory" / name, name)
    assert run_cli("prepare", "--input", tmp_path / "directory", "--output", tmp_path / "tfds") == 1
    assert run_cli("prepare", "--input", tmp_path, "--output", tmp_path / "tfds") == 0
    assert importlib.util.find_spec("tensorflow") is None
    directory, prepared = (
        make_tiny_config(tmp_path / name, data__classes="car,person") for name in ("directory", "tfds")
    )
    assert_same_batches(directory, prepared)

    builder = tfds.builder_from_directory(tmp_path / "tfds/jboxseg_cityscapes/1.0.0")
    source = builder.as_data_source("validation", decoders={"instance_ids": tfds.decode.SkipDecoding()})
    stored = {row["image_id"].decode(): row["objects"] for row in source}
    for example in dataset.load_dataset(directory.data, 0).val:
        boxes = np.array(stored[example.name.removesuffix("_leftImg8bit")]["bbox"])[:, [1, 0, 3, 2]] * [56, 40, 56, 40]
        assert sorted(boxes.round(3).tolist()) == sorted(example.boxes.corners.tolist())


def write_tfrecords(directory, data):
    """A set in TFDS's default format, with features of unusual names."""
    objects = {"where": tfds.features.BBoxFeature(), "what": tfds.features.ClassLabel(names=scenes.CLASSES)}
    features = {
        "picture": tfds.features.Image(),
        "file_name": tfds.features.Text(),
        "objects": tfds.features.Sequence(objects),
    }
    features = tfds.features.FeaturesDict(features | {"mask": tfds.features.Image(shape=(None, None, 1))})
    directory.mkdir()
    splits = []
    for split, examples in (("train", data.train), ("validation", data.val)):
        with (directory / f"scenes-{split}.tfrecord-00000-of-00001").open("wb") as file:
            for example in examples:
                corners = example.boxes.corners[:, [1, 0, 3, 2]] / np.tile(example.size, 2)
                objects = [
                    {"where": tfds.features.BBox(*box), "what": int(k) - 1}
                    for box, k in zip(corners.tolist(), example.boxes.labels, strict=True)
                ]
                images = {"picture": example.record.image, "mask": example.record.mask.path}
                row = {key: io.BytesIO(path.read_bytes()) for key, path in images.items()}
                record = features.serialize_example(row | {"file_name": example.record.image.name, "objects": objects})
                file.write(struct.pack("<Q4x", len(record)) + record + bytes(4))
        splits.append(tfds.core.SplitInfo(split, [len(examples)], 0))
    tfds.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=splits, version="1.0.0", check_data=False
    )


def test_any_prepared_set_is_read_given_its_features(scene_directory, tmp_path):
    data = dataset.load_dataset(make_tiny_config(scene_directory, data__num_masks=-1).data, 0)
    write_tfrecords(tmp_path / "set", data)
    with pytest.raises(UserError, match=r"Set data\.features.*objects/where"):
        dataset.load_dataset(make_tiny_config(tmp_path / "set").data, 0)
    config = make_tiny_config(tmp_path / "set", data__features="image=picture", data__classes="star,ring")
    assert_same_batches(make_tiny_config(scene_directory), config)

    roles = "image=picture,boxes=objects/where,labels=objects/what,mask="
    boxed = dataset.load_dataset(make_tiny_config(tmp_path / "set", data__features=roles, data__num_masks=-1).data, 0)
    assert (boxed.classes.names, boxed.num_masks) == (scenes.CLASSES, 0)
    for actual, expected in zip(boxed.train, data.train, strict=True):
        assert sorted(np.column_stack(actual.boxes[:2]).tolist()) == sorted(
            np.column_stack(expected.boxes[:2]).tolist()
        )

    shard = next((tmp_path / "set").glob("*train*"))
    shard.write_bytes(shard.read_bytes()[:-500])
    with pytest.raises(UserError, match="cannot be read as a TFDS set"):
        dataset.load_dataset(config.data, 0)


@pytest.mark.parametrize("is_nested", [False, True])
def test_feature_class_outside_tfds_is_not_imported(tmp_path, is_nested):
    feature = (
        {"jsonFeature": {"json": json.dumps({"type": "custom.Feature"})}}
        if is_nested
        else {"pythonClassName": "custom.Feature"}
    )
    write_text_file(tmp_path / "features.json", feature)
    with pytest.raises(UserError, match=r"'custom\.Feature' is not part of TFDS"):
        load_test_dataset(tmp_path)
