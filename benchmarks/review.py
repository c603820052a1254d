"""The review page with 50,000 objects: `python -m benchmarks.review`. It needs `chromium` on PATH.

The images are 1024 x 1024 pixels of smooth noise, each with 100 discs of 16 to 256 pixels in 5 classes.
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from jboxseg.io import images
from jboxseg.reports import tables
from jboxseg.reports.review import PAGE_NAME, ReviewImage, write_review_page
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap, make_ellipse

IMAGE_COUNT, OBJECTS_PER_IMAGE, SIZE = 500, 100, (1024, 1024)
CLASSES = Classes(tuple("abcde"))


def make_images() -> list[ReviewImage]:
    rng = np.random.default_rng(0)
    pixels = images.resize_image(rng.integers(0, 256, (64, 64, 3), np.uint8), SIZE)
    discs = (
        make_ellipse(tuple(rng.uniform(128, 896, 2)), (radius, radius))
        for radius in np.geomspace(8, 128, OBJECTS_PER_IMAGE)
    )
    bitmaps = [Bitmap.from_patch(disc.rasterize(SIZE)) for disc in discs]

    def make_instance(bitmap: Bitmap) -> Instance:
        label = int(rng.integers(len(CLASSES.names))) + 1
        return Instance(label, bitmap.compute_box(), bitmap, round(rng.random(), 4))

    return [ReviewImage(str(index), list(map(make_instance, bitmaps)), lambda: pixels) for index in range(IMAGE_COUNT)]


def measure_page(path: Path) -> list[list[str]]:
    """Returns the time from each action until every card is drawn."""
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        actions: dict[str, Callable[[], object]] = {
            "open": lambda: page.goto(path.as_uri()),
            "next page": lambda: page.keyboard.press("PageDown"),
            "last page": lambda: page.keyboard.press("End"),
            "flag": lambda: page.keyboard.press("f"),
            "filter by class": lambda: page.select_option("#class-filter", index=2),
        }
        rows = []
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            page.wait_for_function("!document.querySelector('figure:not(.drawn)')")
            rows.append([f"{name}, s", f"{time.perf_counter() - start:.2f}"])
        return rows


def main() -> None:
    review_images = make_images()
    with tempfile.TemporaryDirectory() as name:
        directory, start = Path(name), time.process_time()
        write_review_page(directory, review_images, CLASSES, "benchmark")
        rows = [["write, CPU s", f"{time.process_time() - start:.1f}"]]
        sizes = [path.stat().st_size for path in directory.rglob("*.*")]
        rows += [["files", str(len(sizes))], ["size, MB", f"{sum(sizes) / 1e6:.0f}"]]
        rows += measure_page(directory / PAGE_NAME)
    print(tables.format_plain_text([["", f"{IMAGE_COUNT * OBJECTS_PER_IMAGE} objects"], *rows]))


if __name__ == "__main__":
    main()
