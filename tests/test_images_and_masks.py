import os

import numpy as np
import pytest
from PIL import Image

from jboxseg.errors import UserError
from jboxseg.io import images
from tests.datasets import (
    get_box_corners,
    load_single_example,
    load_test_dataset,
    make_square_mask,
    save_image,
    write_coco_export,
    write_noise_image,
    write_text_file,
)


def write_mask_dataset(root, *masks, classes="background\ncar\n", suffix="png"):
    for name, mask in zip("abc", masks, strict=False):
        write_noise_image(root / f"images/{name}.png")
        save_image(root / f"masks/{name}.{suffix}", mask)
    if classes:
        write_text_file(root / "classes.txt", classes)
    return root


def make_palette_image(mask, colors=(9, 9, 9, 200, 0, 0)):
    image = Image.fromarray(mask)
    image.putpalette(colors)
    return image


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    "mask",
    [
        make_square_mask(),
        make_palette_image(make_square_mask()),
        make_square_mask(True, bool),
        make_square_mask(1, np.uint16),
        np.dstack([make_square_mask()] * 3),
    ],
)
def test_stored_values_are_read_as_they_are(tmp_path, mask):
    example = load_single_example(write_mask_dataset(tmp_path, mask))
    np.testing.assert_array_equal(example.mask.load(), make_square_mask())
    assert get_box_corners(example) == [[4, 2, 10, 7]]


def test_cityscapes_has_instances_groups_and_void(tmp_path):
    ids = make_square_mask(26000, np.uint16)
    ids[2:7, 10:12], ids[10:12, 0:3], ids[15], ids[16:] = 26001, 26, 4, 7
    write_noise_image(tmp_path / "leftImg8bit/train/c/a_leftImg8bit.png")
    write_noise_image(tmp_path / "leftImg8bit/test/c/b_leftImg8bit.png")
    save_image(tmp_path / "gtFine/train/c/a_gtFine_instanceIds.png", ids)
    save_image(tmp_path / "gtFine/train/c/a_gtFine_labelIds.png", np.uint8(np.where(ids > 999, ids // 1000, ids)))
    data = load_test_dataset(tmp_path, classes="road,car")
    (example,) = data.train
    assert get_box_corners(example) == [[4, 2, 10, 7], [10, 2, 12, 7], [0, 10, 3, 12]]
    assert example.boxes.loose.tolist() == [False, False, True]
    assert example.mask.load()[[3, 15, 17], 5].tolist() == [2, 255, 1]
    assert (data.classes.unboxed, data.val, data.test) == (("road",), [], [])


@pytest.mark.parametrize("classes", ["background\ncar", "car", None])
def test_255_is_the_object_when_masks_hold_nothing_else(tmp_path, classes):
    for example in load_test_dataset(
        write_mask_dataset(tmp_path, make_square_mask(255), make_square_mask(0), classes=classes)
    ).train:
        np.testing.assert_array_equal(example.mask.load(), make_square_mask(example.name == "a"))


def test_255_is_ignored_with_1_in_one_mask_and_ambiguous_otherwise(tmp_path):
    both = make_square_mask()
    both[0] = 255
    np.testing.assert_array_equal(load_single_example(write_mask_dataset(tmp_path / "both", both)).mask.load(), both)
    separate_root = write_mask_dataset(tmp_path / "separate_root", make_square_mask(1), make_square_mask(255))
    with pytest.raises(UserError, match=r"data\.mask_255"):
        load_test_dataset(separate_root)
    assert [e.mask.load().max() for e in load_test_dataset(separate_root, mask_255="object").train] == [1, 1]


def test_a_class_list_that_counts_from_1_is_refused(tmp_path):
    with pytest.raises(UserError, match="Put background first"):
        load_test_dataset(write_mask_dataset(tmp_path, make_square_mask(1), make_square_mask(2), classes="car\nbus"))


@pytest.mark.parametrize("paletted", [False, True])
def test_colour_masks_follow_their_label_map(tmp_path, paletted):
    mask = make_palette_image(make_square_mask(), (0, 0, 0, 0, 0, 142))
    write_mask_dataset(tmp_path, mask if paletted else mask.convert("RGB"), classes=None)
    labelmap = write_text_file(
        tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbus:1,2,3::\ncar:0,0,142::\n"
    )
    np.testing.assert_array_equal(load_single_example(tmp_path).mask.load(), make_square_mask(2))
    write_text_file(labelmap, "car:0,0,141::\n")
    with pytest.raises(UserError, match=r"a\.png: colour 0,0,142 belongs to no class"):
        load_test_dataset(tmp_path)


def test_the_greys_of_a_jpeg_mask_are_an_error(tmp_path):
    with pytest.raises(UserError, match=r"a\.jpg: JPEG compression"):
        load_test_dataset(write_mask_dataset(tmp_path, make_square_mask(255), suffix="jpg"))


def test_images_are_converted_to_rgb(tmp_path):
    grey, color = np.full((8, 8), 100, np.uint8), Image.new("RGB", (8, 8), (200, 100, 50))
    trailing = save_image(tmp_path / "trailing.JPG", color, quality=100)
    trailing.write_bytes(trailing.read_bytes() + b"extra bytes")
    cases = {
        save_image(tmp_path / "grey.png", grey): 100,
        save_image(tmp_path / "deep.png", grey * np.uint16(257)): 100,
        save_image(tmp_path / "cmyk.jpg", color.convert("CMYK"), quality=100): (200, 100, 50),
        save_image(tmp_path / "opaque.png", color.convert("RGBA")): (200, 100, 50),
        save_image(tmp_path / "clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0))): 255,
        trailing: (200, 100, 50),
    }
    assert set(images.find_files(tmp_path)) == set(cases)
    for path, expected in cases.items():
        np.testing.assert_allclose(images.read_image(path)[0], np.broadcast_to(expected, (8, 8, 3)), atol=2)


def test_labels_align_with_the_upright_image(tmp_path):
    upright = np.dstack([make_square_mask(255)] * 3)
    write_coco_export(tmp_path, {"bbox": [4, 2, 6, 5]})
    save_image(tmp_path / "a.png", np.rot90(upright).copy(), exif=make_orientation_exif(6))
    np.testing.assert_array_equal(load_single_example(tmp_path).image.load(), upright)
    write_coco_export(tmp_path, {"bbox": [4, 2, 6, 5]}, size=(30, 20))
    with pytest.raises(UserError, match="EXIF"):
        load_test_dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_resizing_aligns_image_mask_and_box(tmp_path, suffix):
    mask = np.zeros((64, 128), np.uint8)
    mask[16:48, 84:88] = 1
    save_image(tmp_path / f"images/a.{suffix}", mask * 255)
    save_image(tmp_path / "masks/a.png", mask)
    example = load_single_example(tmp_path, max_side=32)
    assert example.scaled_corners.tolist() == [[21, 4, 22, 12]]
    np.testing.assert_array_equal(example.mask.load(), mask[::4, ::4])
    np.testing.assert_array_equal(example.image.load()[..., 0] > 100, mask[::4, ::4])


def test_all_invalid_files_are_reported_together(tmp_path):
    write_mask_dataset(tmp_path, make_square_mask(), make_square_mask()[:10], make_square_mask())
    (tmp_path / "images/a.png").write_bytes((tmp_path / "images/a.png").read_bytes()[:200])
    (tmp_path / "masks/c.png").write_bytes(b"not an image")
    with pytest.raises(UserError) as error_info:
        load_test_dataset(tmp_path)
    for expected in ("images/a.png: cannot be read", "masks/b.png: the labels are for 30x10", "masks/c.png: cannot be"):
        assert expected in str(error_info.value)


def test_unicode_names_and_hidden_files_work_and_the_directory_is_unchanged(tmp_path):
    write_noise_image(tmp_path / "images/rue de l'e\u0301te\u0301/n° 1.v2.JPG")
    save_image(tmp_path / "masks/rue de l'été/n° 1.v2.png", make_square_mask())
    for metadata_file in (".DS_Store", "images/._a.jpg", "__MACOSX/images/a.jpg"):
        write_text_file(tmp_path / metadata_file, "metadata_file")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert load_single_example(tmp_path).name == "n° 1.v2"
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_two_images_with_one_stem_are_reported(tmp_path):
    write_noise_image(write_mask_dataset(tmp_path, make_square_mask()) / "images/a.jpg")
    with pytest.raises(UserError, match=r"a\.jpg or .*a\.png"):
        load_test_dataset(tmp_path)


def test_cache_detects_an_edit_that_keeps_size_and_modification_time(tmp_path):
    path = write_mask_dataset(tmp_path, make_square_mask(), suffix="bmp") / "masks/a.bmp"
    assert get_box_corners(load_single_example(tmp_path)) == [[4, 2, 10, 7]]
    before = path.stat()
    save_image(path, np.roll(make_square_mask(), 1, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert get_box_corners(load_single_example(tmp_path)) == [[5, 2, 11, 7]]


def test_images_are_decoded_again_only_if_the_cache_entry_is_truncated(tmp_path, monkeypatch):
    first = load_single_example(write_mask_dataset(tmp_path, make_square_mask()))
    pixels = np.array(first.image.load())
    with monkeypatch.context() as patch:
        patch.setattr(images, "read_image", None)
        assert load_single_example(tmp_path).image_digest == first.image_digest
    first.image.path.write_bytes(b"cut")
    np.testing.assert_array_equal(load_single_example(tmp_path).image.load(), pixels)


def test_image_over_the_pixel_limit_is_refused_before_decoding(tmp_path):
    header = bytearray(write_noise_image(tmp_path / "huge.bmp").read_bytes())
    header[18:26] = (30_000).to_bytes(4, "little") * 2
    (tmp_path / "huge.bmp").write_bytes(header)
    with pytest.raises(UserError, match="limit of 250 megapixels"):
        images.read_image(tmp_path / "huge.bmp")
