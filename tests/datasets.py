"""Writes small data sets in the formats of annotation tools, and reads them."""

import json

import numpy as np
from PIL import Image

from jboxseg import config, formats
from jboxseg.data import dataset

TRIANGLE = [[2, 2, 12, 2, 2, 12]]


def write_noise_image(path, size=(20, 30), **options):
    """Writes noise seeded by `path`, so that no two images are duplicates."""
    pixels = np.random.default_rng(list(path.as_posix().encode())).integers(0, 256, (*size, 3), np.uint8)
    return save_image(path, pixels, **options)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_text_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def make_square_mask(value=1, dtype=np.uint8):
    """A 20 x 30 mask whose one object has the box 4 2 10 7."""
    mask = np.zeros((20, 30), dtype)
    mask[2:7, 4:10] = value
    return mask


def write_coco_export(root, *annotations, categories=({"id": 1, "name": "car"},), size=(20, 30)):
    write_noise_image(root / "a.png")
    images = [{"id": 1, "file_name": "a.png", "height": size[0], "width": size[1]}]
    annotations = [{"id": i, "image_id": 1, "category_id": 1} | entry for i, entry in enumerate(annotations)]
    return write_text_file(
        root / "export.json", {"images": images, "annotations": annotations, "categories": categories}
    )


def read_annotation_set(root, **data_config):
    return formats.read_annotations(config.freeze_config({"data": {"root": root, **data_config}}).data)


def read_records(root, **data_config):
    annotations = read_annotation_set(root, **data_config)
    assert not [problem for problem in annotations.problems if problem.fatal]
    return annotations.records


def list_fatal_messages(root, **data_config):
    return " ".join(problem.message for problem in read_annotation_set(root, **data_config).problems if problem.fatal)


def load_test_dataset(root, **data_config):
    return dataset.load_dataset(config.freeze_config({"data": {"root": root, **data_config}}).data, 0)


def load_single_example(root, **data_config):
    (example,) = load_test_dataset(root, **data_config).train
    return example


def get_box_corners(example):
    return example.boxes.corners.astype(float).round(2).tolist()


def join_problem_messages(root):
    return " ".join(problem.message for problem in load_test_dataset(root).problems)


def write_yolo_export(root, labels, directory="train"):
    for name, content in labels.items():
        write_noise_image(root / directory / f"images/{name}.jpg")
        if content is not None:
            write_text_file(root / directory / f"labels/{name}.txt", content)
    write_text_file(root / "any name.yml", "train: ../train/images\nval: ../valid/images\nnames: [no, 007]\n")
