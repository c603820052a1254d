"""The review page in Chromium, opened from disk, and the correction job of its flagged list."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from pycocotools.coco import COCO
from scipy import ndimage

from jboxseg import config
from jboxseg.commands import outputs, review
from jboxseg.data import dataset, examples
from jboxseg.errors import UserError
from jboxseg.reports.review import ReviewImage, write_review_page
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap, Patch
from tests.tiny import run_cli

CLASS_NAMES = ("<b>x</b>", "</script><script>alert(1)</script>")
FILE_NAMES = ("<img src=x onerror=alert(1)>.png", "<!--<script> {{ 1 }} '&amp;.tif", "rotated é.jpg")
BOXES = ((6, 4, 20, 20), (50, 22, 20, 20))
SCORES = ((0.9, 0.2), (0.4, 0.7), (0.6, 0.8))
BOX_COLORS = ((200, 40, 40), (40, 40, 200))


def write_project(root):
    """An 8-bit PNG, a 16-bit TIFF and an EXIF-rotated JPEG, each with one coloured box of each class."""
    root.mkdir()
    pixels = [np.full((48, 80, 3), 60 * index, np.uint8) for index in range(3)]
    for image in pixels:
        for (x, y, width, height), color in zip(BOXES, BOX_COLORS, strict=True):
            image[y : y + height, x : x + width] = color
    Image.fromarray(pixels[0]).save(root / FILE_NAMES[0])
    tifffile.imwrite(root / FILE_NAMES[1], pixels[1].astype(np.uint16) * 16)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels[2])).save(root / FILE_NAMES[2], exif=exif)
    document = {
        "images": [
            {"id": index, "file_name": name, "width": 80, "height": 48} for index, name in enumerate(FILE_NAMES)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES, 1)],
        "annotations": [
            {"id": index, "image_id": index // 2, "category_id": index % 2 + 1, "bbox": BOXES[index % 2]}
            for index in range(6)
        ],
    }
    (root / "boxes.json").write_text(json.dumps(document))
    return root


def load_examples(root):
    data = dataset.load_dataset(config.freeze_config(config.defaults(), {"data.root": root}).data, 0)
    return outputs.index_by_output_name([*data.train, *data.val]), data.classes


def write_review(root, output, scores=SCORES):
    listed, classes = load_examples(root)
    labelled = {
        name: [
            item._replace(bitmap=Bitmap.from_patch(Patch(*box[:2], np.ones(box[2:], bool))), score=score)
            for item, box, score in zip(
                examples.load_instances(example, classes),
                BOXES,
                scores[FILE_NAMES.index(example.record.image.name)],
                strict=True,
            )
        ]
        for name, example in listed.items()
    }
    review.write_review(output, listed, labelled, classes)
    return labelled


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "project")


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=flags) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Fails the test on a script error, an alert, or a request for anything but a local file."""
    problems = []
    with browser.new_context(viewport={"width": 1200, "height": 700}, offline=True) as context:

        def open_page(directory):
            page = context.new_page()
            page.on("pageerror", lambda error: problems.append(error))
            page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
            page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))
            page.goto((directory / "review.html").as_uri())
            return page

        yield open_page
    assert not problems


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def read_canvases(page, container="#grid"):
    page.wait_for_function("!document.querySelector('figure:not(.drawn)')")
    urls = page.locator(f"{container} canvas").evaluate_all("canvases => canvases.map(canvas => canvas.toDataURL())")
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))[..., :3] for url in urls]


def test_objects_are_sorted_and_filtered_and_names_stay_text(open_page, project, tmp_path):
    write_review(project, tmp_path)
    page = open_page(tmp_path)
    scores = page.locator("#grid .score")
    expect(scores).to_have_text(["0.20", "0.40", "0.60", "0.70", "0.80", "0.90"])
    class_indices = (1, 0, 0, 1, 1, 0)
    expect(page.locator(".class-name")).to_have_text([CLASS_NAMES[index] for index in class_indices])
    expect(page.locator(".image-name")).to_have_text([FILE_NAMES[index][:-4] for index in (0, 1, 2, 1, 2, 0)])
    for canvas, index in zip(read_canvases(page), class_indices, strict=True):
        np.testing.assert_allclose(canvas[len(canvas) // 2, len(canvas) // 2], BOX_COLORS[index], atol=10)
    page.select_option("#class-filter", label=f"{CLASS_NAMES[0]} (3)")
    expect(scores).to_have_text(["0.40", "0.60", "0.90"])
    page.fill("#max-score", "0.6")
    expect(scores).to_have_text(["0.40", "0.60"])
    page.fill("#min-score", "0.5")
    expect(scores).to_have_text(["0.60"])
    page.locator("#name-filter").press_sequentially("of")  # These letters are also shortcuts.
    expect(page.locator("#empty")).to_be_visible()


def test_flags_survive_a_reload_and_give_a_correction_job(open_page, project, tmp_path):
    labelled = write_review(project, tmp_path / "labels")
    page = open_page(tmp_path / "labels")
    press_keys(page, "f", "ArrowRight", "f", "f", "ArrowRight", "Enter", "f", "Escape")
    page.reload()
    expect(page.locator(".flagged .score")).to_have_text(["0.20", "0.60"])
    page.check("#flagged-filter")
    expect(page.locator("#grid .score")).to_have_text(["0.20", "0.60"])
    with page.expect_download() as download:
        page.click("#download")
    job = review.load_correction_job(download.value.path(), tmp_path / "labels", *load_examples(project))
    assert job.instances == {
        name: [item._replace(is_flagged=item.score in (0.2, 0.6)) for item in labelled[name]]
        for name in (FILE_NAMES[0][:-4], FILE_NAMES[2][:-4])
    }
    flags = f"--config.data.root={project}", "--output", tmp_path / "labels", "--flagged", download.value.path()
    assert run_cli("label", *flags) == 0
    document = COCO(job.directory / "coco.json")
    assert [image["file_name"] for image in document.imgs.values()] == [FILE_NAMES[0], FILE_NAMES[2]]
    assert {key: item["score"] for key, item in document.anns.items()} == {0: 0.9, 1: 0.2, 4: 0.6, 5: 0.8}
    assert [key for key, item in document.anns.items() if item.get("attributes", {}).get("flagged")] == [1, 4]
    assert not (tmp_path / "labels/labeller").exists()

    write_review(project, tmp_path / "labels", SCORES[::-1])
    page.reload()
    expect(page.locator("#flag-count")).to_have_text("0")


def test_the_outline_is_the_boundary_of_the_mask(open_page, tmp_path):
    mask = np.random.default_rng(0).random((8, 8)).repeat(5, 0).repeat(5, 1) < 0.6
    mask[:, 10:20], mask[:, 25:30] = True, False  # One run covers several columns, and some columns have none.
    instance = Instance(1, (0, 0, 40, 40), Bitmap.from_patch(Patch(0, 0, mask)), 0.5)
    image = ReviewImage("a", [instance], lambda: np.zeros((40, 40, 3), np.uint8))
    write_review_page(tmp_path, [image], Classes(("a",)), "digest")
    page = open_page(tmp_path)
    press_keys(page, "Enter")
    canvas = read_canvases(page, "dialog")[0].astype(int)
    actual = canvas[..., 0] - canvas[..., 2] > 50
    enlarged = np.asarray(Image.fromarray(mask).resize(actual.shape, Image.Resampling.NEAREST))
    expected = enlarged & ~ndimage.binary_erosion(enlarged)
    assert ndimage.distance_transform_edt(~expected)[actual].max() <= 3
    assert ndimage.distance_transform_edt(~actual)[expected].max() <= 3
    press_keys(page, "o")
    assert not read_canvases(page, "dialog")[0].any()


def test_only_visible_objects_are_loaded_and_stale_shards_are_removed(open_page, tmp_path):
    def make_image(index):
        instances = [Instance(1, (0, 0, 8, 8), None, 1 - index / 250)] * 10
        return ReviewImage(str(index), instances, lambda: np.full((8, 8, 3), index, np.uint8))

    write_review_page(tmp_path, list(map(make_image, range(250))), Classes(("a",)), "first")
    page = open_page(tmp_path)
    assert read_canvases(page)[0][90, 90, 0] == pytest.approx(249, abs=1)
    press_keys(page, "End", "f")
    expect(page.locator(".selected.flagged .image-name")).to_have_text("0")
    assert read_canvases(page)[-1][90, 90, 0] == 0
    assert page.locator("figure").count() < 50
    assert page.evaluate("shards.size") == 2 < len(list(tmp_path.glob("review/*"))) < 25

    write_review_page(tmp_path, [make_image(0)], Classes(("a",)), "second")
    assert len(list(tmp_path.glob("review/*"))) == 1
    page.fill("#name-filter", "100")
    expect(page.locator("#message")).to_contain_text("Reload this page")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"digest": "0" * 32}, "is for other masks"),
        ({"flagged": []}, "lists no objects"),
        ({"flagged": [1]}, "is not a flagged list"),
        ({"flagged": [{"image": "other", "index": 0}]}, "'other' is not in"),
        ({"flagged": [{"image": FILE_NAMES[0][:-4], "index": -1}]}, "no object with the index -1"),
        ({"format": 2}, "Upgrade jboxseg"),
        ({}, "annotations are not those that were labelled"),
    ],
)
def test_a_stale_or_foreign_list_is_refused(project, tmp_path, changes, message):
    write_review(project, tmp_path)
    digest = json.loads((tmp_path / "review/masks.json").read_text())["digest"]
    document = {"format": 1, "digest": digest, "flagged": [{"image": FILE_NAMES[0][:-4], "index": 0}]}
    (tmp_path / "flagged.json").write_text(json.dumps(document | changes))
    if not changes:
        (project / "boxes.json").write_text((project / "boxes.json").read_text().replace("[6, 4,", "[7, 4,"))
    with pytest.raises(UserError, match=message):
        review.load_correction_job(tmp_path / "flagged.json", tmp_path, *load_examples(project))
