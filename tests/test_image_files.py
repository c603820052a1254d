"""TIFF, HEIF, AVIF, 16-bit and damaged files, as images and as masks."""

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from jboxseg.errors import FileError
from jboxseg.formats import mask_files
from jboxseg.io import images
from tests.datasets import (
    get_box_corners,
    list_fatal_messages,
    load_single_example,
    make_square_mask,
    read_annotation_set,
    save_image,
    write_noise_image,
    write_text_file,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"planarconfig": "separate"}, {"bigtiff": True}])
def test_tiff_drops_a_fourth_band_that_is_not_alpha(tmp_path, options):
    bands = np.dstack([PIXELS, PIXELS[..., 0] // 2 + 40])
    bands = np.moveaxis(bands, -1, 0) if "planarconfig" in options else bands
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", **options)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif")[0], PIXELS)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_equals_exif_orientation(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, extratags=[(274, "H", 1, orientation)])
    expected = Image.fromarray(PIXELS)
    expected.getexif()[274] = orientation
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif")[0], ImageOps.exif_transpose(expected))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((20, 30, 8), {"planarconfig": "contig"}, "8 bands"), ((3, 20, 30), {}, "3 pages")],
)
def test_tiff_with_more_bands_or_pages_is_refused(tmp_path, shape, options, message):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), photometric="minisblack", **options)
    with pytest.raises(FileError, match=message):
        images.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_grey", [False, True])
def test_twelve_bit_images_use_the_full_range(tmp_path, suffix, is_grey):
    expected = PIXELS[..., :1] if is_grey else PIXELS
    values, path = np.rint(expected.squeeze() * (4095 / 255)).astype(np.uint16), tmp_path / f"a{suffix}"
    imagecodecs.imwrite(path, values)
    peaks = images.read_intensity_peak(path), images.read_intensity_peak(write_noise_image(tmp_path / "b.png"))
    assert images.compute_intensity_max(peaks) == 4095
    np.testing.assert_array_equal(images.read_image(path, 0, 4095)[0], np.broadcast_to(expected, PIXELS.shape))


def test_heif_and_avif_are_read(tmp_path):
    image = Image.new("RGB", (64, 48), (200, 100, 50))
    pillow_heif.from_pillow(image).save(tmp_path / "a.heic")
    save_image(tmp_path / "b.avif", image)
    files = images.find_files(tmp_path)
    assert len(files) == 2
    for file in files:
        np.testing.assert_allclose(images.read_image(file)[0], np.asarray(image), atol=4)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, progressive):
    path = save_image(tmp_path / "a.jpg", PIXELS, progressive=progressive)
    content, (expected, _) = path.read_bytes(), images.read_image(path)
    path.write_bytes(content[:-2])
    np.testing.assert_array_equal(images.read_image(path)[0], expected)
    path.write_bytes(content[:-20])
    with pytest.raises(FileError, match="cannot be read"):
        images.read_image(path)


def test_exif_rotation_without_a_declared_size_is_reported(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write_noise_image(tmp_path / "a.jpg", exif=exif)
    write_text_file(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.5")
    write_text_file(tmp_path / "classes.txt", "car")
    (problem,) = read_annotation_set(tmp_path).problems
    assert "EXIF" in problem.message and not problem.fatal


def test_binary_masks_are_read_from_inverted_alpha_and_16_bit_files(tmp_path):
    mask = make_square_mask(255)
    tifffile.imwrite(tmp_path / "inverted.tif", mask, photometric="miniswhite")
    save_image(tmp_path / "alpha.png", np.dstack([0 * mask] * 3 + [mask]))
    save_image(tmp_path / "wide.png", mask * np.uint16(257))
    for name in ("inverted.tif", "alpha.png", "wide.png"):
        np.testing.assert_array_equal(mask_files.read_mask_values(tmp_path / name), mask)


def test_soft_edges_are_named_as_the_cause(tmp_path):
    mask = make_square_mask(255)
    mask[7, 4:10] = 120
    write_noise_image(tmp_path / "images/a.png")
    save_image(tmp_path / "masks/a.png", mask)
    assert "soft edges, with in-between values such as 120. Threshold" in list_fatal_messages(tmp_path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_numbered_instances_give_separate_boxes(tmp_path, dtype):
    mask = make_square_mask(1, dtype)
    mask[2:7, 10:12] = 2
    write_noise_image(tmp_path / "images/a.png")
    save_image(tmp_path / "masks/a.png", mask)
    if dtype == np.uint8:
        assert "data.mask_values=instances" in list_fatal_messages(tmp_path, classes="cell")
    example = load_single_example(tmp_path, classes="cell", mask_values="instances" if dtype == np.uint8 else "auto")
    assert get_box_corners(example) == [[4, 2, 10, 7], [10, 2, 12, 7]]
    np.testing.assert_array_equal(example.mask.load(), mask > 0)
