"""Model-labelled mask files are coarse labels, and never ground truth."""

import pytest
from PIL import Image, PngImagePlugin

from jboxseg.io import images
from tests.datasets import (
    load_test_dataset,
    make_square_mask,
    read_records,
    save_image,
    write_noise_image,
    write_text_file,
)


@pytest.fixture
def root(tmp_path):
    for name in "abcd":
        write_noise_image(tmp_path / f"export/images/{name}.png")
        write_text_file(tmp_path / f"export/labels/{name}.txt", "0 0.23 0.22 0.2 0.25")
    return write_text_file(tmp_path / "export/classes.txt", "car").parent


def list_mask_kinds(root, **data_config):
    return [
        "true" if record.mask else "coarse" if record.coarse else "" for record in read_records(root, **data_config)
    ]


def test_only_unedited_masks_are_model_labelled(root, tmp_path):
    for name in "abc":
        images.write_mask(tmp_path / f"out/{name}.png", make_square_mask(), is_model_labelled=name != "a")
    with Image.open(tmp_path / "out/c.png") as image:
        image.putpixel((4, 2), 0)
        text = PngImagePlugin.PngInfo()
        text.add_text(*image.text.popitem())
        image.save(tmp_path / "out/c.png", pnginfo=text)
    assert list_mask_kinds(root, masks=tmp_path / "out") == ["true", "coarse", "true", ""]


def test_unmarked_masks_of_earlier_releases_are_recognized(root, tmp_path):
    image = Image.fromarray(make_square_mask())
    image.putpalette(images.get_palette().tobytes())
    save_image(tmp_path / "out/a.png", image, compress_level=1)
    save_image(tmp_path / "out/b.png", image)
    assert list_mask_kinds(root, masks=tmp_path / "out") == ["coarse", "true", "", ""]


def test_model_labelled_masks_do_not_replace_true_masks_and_are_not_scored(root, tmp_path):
    save_image(root / "masks/a.png", make_square_mask())
    for name in "abcd":
        images.write_mask(tmp_path / f"out/{name}.png", make_square_mask())
    assert list_mask_kinds(root, masks=tmp_path / "out") == ["true", "coarse", "coarse", "coarse"]
    dataset = load_test_dataset(root, masks=tmp_path / "out")
    assert [example.name for example in dataset.train + dataset.val if example.has_mask] == ["a"]
    assert sum(example.is_coarse for example in dataset.train) == 3
