"""A mask lies where its image does, as GDAL reads them both."""

import os

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from jboxseg.io import images
from jboxseg.io.georeference import build_sidecars
from tests.corrections import SIZE, install_stub_labeller, write_export
from tests.tiny import run_cli

TRANSFORM = rasterio.Affine(0.5, 0.1, 500000, 0.1, -0.5, 4000000)
CUSTOM_CRS = "+proj=aea +lat_0=23 +lon_0=-95.5 +lat_1=29.5 +lat_2=45.5 +datum=NAD83 +units=m"
SCALE_TAGS = {33550: (0.5, 2, 0), 33922: (2, 1, 0, 1000, 4000, 0)}


def write_tagged_tiff(path, tags, pixels=None):
    extratags = [(code, "H" if code in (274, 34735) else "d", len(values), values) for code, values in tags.items()]
    tifffile.imwrite(path, np.zeros((40, 56, 3), np.uint8) if pixels is None else pixels, extratags=extratags)
    return path


def write_raster(path, size=(40, 56), **profile):
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", width=size[1], height=size[0], count=3, dtype="uint8", **profile) as target:
        target.write(np.zeros((3, *size), np.uint8))
    return path


def open_mask(image_path):
    """Opens a mask with the red channel of the upright image, and the image's sidecars."""
    images.write_mask(image_path.with_name("mask.png"), images.read_image(image_path)[0][..., 0])
    for name, content in build_sidecars(image_path, ["mask.png"]).items():
        image_path.with_name(name).write_bytes(content)
    return rasterio.open(image_path.with_name("mask.png"))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (SCALE_TAGS, [0.5, 0, 0, -2, 999.25, 4001]),
        (SCALE_TAGS | {34735: (1, 1, 0, 1, 1025, 0, 1, 2)}, [0.5, 0, 0, -2, 999, 4002]),
        ({34264: (1, 2, 0, 10, 3, -4, 0, 20, *[0] * 7, 1)}, [1, 3, 2, -4, 11.5, 19.5]),
    ],
)
def test_a_world_file_gives_the_centre_of_the_first_pixel(tmp_path, tags, expected):
    sidecars = build_sidecars(write_tagged_tiff(tmp_path / "tile.tif", tags), ["a.png"])
    assert list(map(float, sidecars["a.pgw"].split())) == expected


@pytest.mark.parametrize("name", ["tile.tif", "tile.jpg"])
@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326", CUSTOM_CRS])
def test_a_mask_has_the_transform_and_the_coordinate_system_of_its_image(tmp_path, name, crs):
    with open_mask(write_raster(tmp_path / name, crs=crs, transform=TRANSFORM)) as mask:
        assert (mask.crs, mask.transform) == (rasterio.CRS.from_user_input(crs), TRANSFORM)


def test_control_points_and_polynomial_coefficients_are_kept(tmp_path):
    expected = [(0, 0, 10, 50), (0, 56, 11, 50), (40, 0, 10, 49.5)]
    coefficients = [1.0] + [0.0] * 19
    rpcs = RPC(0, 1, 50, 1, coefficients, coefficients, 20, 20, 10, 1, coefficients, coefficients, 28, 28)
    gcps = [GroundControlPoint(*point) for point in expected]
    with open_mask(write_raster(tmp_path / "tile.tif", crs="EPSG:4326", gcps=gcps, rpcs=rpcs)) as mask:
        assert [(point.row, point.col, point.x, point.y) for point in mask.gcps[0]] == expected
        assert (mask.gcps[1].to_epsg(), mask.rpcs.lat_off, mask.rpcs.samp_off) == (4326, 50, 28)
    assert not (tmp_path / "mask.pgw").exists()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_pixel_keeps_its_map_coordinates_in_the_upright_mask(tmp_path, orientation):
    pixels = np.zeros((40, 56, 3), np.uint8)
    pixels[1, 2] = 1
    with open_mask(write_tagged_tiff(tmp_path / "tile.tif", SCALE_TAGS | {274: (orientation,)}, pixels)) as mask:
        assert mask.xy(*np.argwhere(mask.read(1))[0]) == (1000.25, 3999)


def test_a_file_name_need_not_be_utf8(tmp_path):
    path = write_raster(tmp_path / "tile.tif", crs="EPSG:32633", transform=TRANSFORM)
    with open_mask(path.rename(tmp_path / os.fsdecode(b"caf\xe9.tif"))) as mask:
        assert mask.crs.to_epsg() == 32633


def test_predict_writes_sidecars_for_georeferenced_images_only(run, tmp_path):
    write_raster(tmp_path / "images/tile.tif", crs=CUSTOM_CRS, transform=TRANSFORM)
    write_tagged_tiff(tmp_path / "images/plain.tif", {})
    Image.new("RGB", (56, 40)).save(tmp_path / "images/sidecar.png")
    (tmp_path / "images/sidecar.pgw").write_text("1\n0\n0\n-1\n5\n6\n")
    assert run_cli("predict", "--workdir", run, "--input", tmp_path / "images", "--output", tmp_path / "output") == 0
    origins = {path.stem: float(path.read_text().split()[4]) for path in tmp_path.glob("output/*.pgw")}
    assert origins == {"sidecar": 5, "tile": 500000.3}
    with rasterio.open(tmp_path / "output/tile.png") as mask:
        assert (mask.crs, mask.transform) == (rasterio.CRS.from_user_input(CUSTOM_CRS), TRANSFORM)


def test_label_writes_sidecars(tmp_path, monkeypatch):
    install_stub_labeller(monkeypatch)
    write_export(tmp_path / "export", ("tile.tif",))
    write_raster(tmp_path / "export/tile.tif", SIZE, crs="EPSG:32633", transform=TRANSFORM)
    assert run_cli("label", f"--config.data.root={tmp_path / 'export'}", "--output", tmp_path / "labels") == 0
    with rasterio.open(tmp_path / "labels/tile.png") as mask:
        assert (mask.crs.to_epsg(), mask.transform) == (32633, TRANSFORM)
