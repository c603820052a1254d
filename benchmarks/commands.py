"""Times the commands and the Python API on small and large inputs: `python -m benchmarks.commands PART...`."""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from jboxseg.data import scenes
from jboxseg.io import images
from jboxseg.io.files import write_text

_API_SCRIPT = """
import sys, time, numpy, jboxseg
from pathlib import Path
from PIL import Image
arrays = [numpy.asarray(Image.open(path)) for path in sorted(Path(sys.argv[2]).rglob("*.png"))]
model = jboxseg.load(sys.argv[1])
[model.predict(image) for image in arrays]
"""


def time_command(title: str, *arguments: object, is_cli: bool = True) -> None:
    """Runs a command in a new process, and prints its wall time and peak memory."""
    command = [sys.executable, *(["-m", "jboxseg.main"] if is_cli else []), *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"Failed: {' '.join(command)}")
    print(f"{title:58} {time.perf_counter() - start_time:7.2f} s {usage.ru_maxrss / 2**20:6.2f} GB", flush=True)


def time_start_up(*_: Path) -> None:
    """Times two networks to their first step, twice. The second start has warm caches. Nothing is downloaded."""
    from benchmarks import timing  # Every other part leaves JAX to its subprocess.

    time_command("--help", "--help")
    with tempfile.TemporaryDirectory() as scratch:
        data = f"--config.data.root={timing.generate_dataset((256, 256))}"
        weights = f"--config.model.weights={timing.write_random_model(Path(scratch, 'model'))}"
        default_flags = [data, weights, "--config.method.name=masks_only", "--config.method.box_weight=1"]
        for name, flags in (("default", default_flags), ("demo", ["--config=demo"])):
            for attempt in ("first", "second"):
                seconds = _time_first_step(Path(scratch, name, attempt), flags)
                print(f"{f'{name}, to its first logged step, {attempt} time':58} {seconds:7.2f} s", flush=True)
        images.write_image(
            image := Path(scratch, "image.png"), scenes.generate_scene(np.random.default_rng(0), (256, 256))[0]
        )
        for attempt in ("first", "second"):
            flags = ["--workdir", Path(scratch, "model"), "--input", image, "--output", Path(scratch, attempt)]
            time_command(f"default, predict one image, {attempt} time", "predict", *flags)


def _time_first_step(workdir: Path, flags: list[str]) -> float:
    command = [sys.executable, "-m", "jboxseg.main", *flags, "--config.train.log_every=1", f"--workdir={workdir}"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not any(file.stat().st_size for file in workdir.glob("metrics.jsonl")):
            if process.poll() is not None:
                raise SystemExit(f"Failed: {' '.join(command)}")
            time.sleep(0.02)
        process.kill()
        return time.perf_counter() - start_time


def time_small_images(directory: Path, run: Path) -> None:
    """`run` must have been trained on the generated scenes, as the demo is."""
    rng = np.random.default_rng(0)
    for count in (1, 1000):
        root = directory / str(count)
        for i in range(count):
            image, mask = scenes.generate_scene(rng, tuple(rng.integers(100, 257, 2).tolist()))
            images.write_image(root / f"images/val/{i}.png", image)
            images.write_mask(root / f"masks/val/{i}.png", mask, is_model_labelled=False)
        write_text(root / "classes.txt", "background\nstar\nring")
        description = f"{count} images of 100 to 256 pixels a side"
        predict = "predict", "--workdir", run, "--input", root / "images", "--output", directory / f"output-{count}"
        time_command(f"predict, {description}, first time", *predict)
        time_command(f"predict, {description}", *predict)
        time_command(f"Python API, {description}", "-c", _API_SCRIPT, run, root / "images", is_cli=False)
        time_command(f"eval, {description}", "eval", "--workdir", run, f"--config.data.root={root}")


def time_large_image(directory: Path, run: Path) -> None:
    image = np.tile(scenes.generate_scene(np.random.default_rng(0), (250, 400))[0], (25, 20, 1))
    images.write_image(directory / "large.jpg", image)
    predict = "predict", "--workdir", run, "--input", directory / "large.jpg", "--output", directory / "out"
    time_command("predict, 50 megapixels, at the training scale", *predict)
    time_command("predict, 50 megapixels, tiled at full size", *predict, "--max-side=0")


def time_check(directory: Path, run: Path) -> None:
    """Multiplies the image count and the box count by ten. The first read of each directory decodes it."""
    rng = np.random.default_rng(0)
    Image.new("RGB", (64, 64)).save(directory / "image.png")
    for count, boxes_per_image in ((2_000, 50), (20_000, 5), (20_000, 50)):
        root = directory / str(count)
        if is_uncached := not root.exists():
            root.mkdir()
            for i in range(count):
                shutil.copyfile(directory / "image.png", root / f"{i}.png")
        boxes = rng.uniform(1, 30, (count * boxes_per_image, 4)).round(2).tolist()
        content = {
            "images": [{"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in range(count)],
            "annotations": [
                {"id": i, "image_id": i % count, "category_id": 1, "bbox": b, "iscrowd": 0} for i, b in enumerate(boxes)
            ],
            "categories": [{"id": 1, "name": "car"}],
        }
        write_text(root / "coco.json", json.dumps(content))
        del boxes, content
        arguments = "check", f"--config.data.root={root}", "--output", directory / "check"
        if is_uncached:
            time_command(f"check, {count} images x {boxes_per_image} boxes, with decoding", *arguments)
        time_command(f"check, {count} images x {boxes_per_image} boxes", *arguments)


def _write_tiled_scenes(root: Path, count: int, size: tuple[int, int]) -> None:
    """Writes tiled scenes as `images/val` and `masks/val` and as the two archives of Cityscapes."""
    rng = np.random.default_rng(0)
    for i in range(count):
        tiles = [[scenes.generate_scene(rng, (128, 128)) for _ in range(size[1] // 128)] for _ in range(size[0] // 128)]
        image, mask = (np.vstack([np.hstack([tile[k] for tile in row]) for row in tiles]) for k in (0, 1))
        images.write_image(root / f"images/val/{i}.png", image)
        images.write_mask(root / f"masks/val/{i}.png", mask, is_model_labelled=False)
        ids = np.array([7, 26, 24], np.uint8)[mask]
        planes = {"leftImg8bit": image, "gtFine_labelIds": ids, "gtFine_instanceIds": ids.astype(np.uint16)}
        for kind, pixels in planes.items():
            Image.fromarray(pixels).save(content := io.BytesIO(), "png", compress_level=1)
            archive_name = kind.partition("_")[0]
            with zipfile.ZipFile(root.parent / f"{archive_name}_trainvaltest.zip", "a") as archive:
                for split in ("train", "val"):
                    archive.writestr(f"{archive_name}/{split}/city/{i}_{kind}.png", content.getvalue())
    write_text(root / "classes.txt", "background\nstar\nring")


def time_edge_commands(directory: Path, run: Path) -> None:
    """`run` must be one of `edges_demo`."""
    for count, size in ((1, (128, 128)), (12, (1024, 2048))):
        case_directory, description = directory / str(count), f"{count} images of {size[1]} x {size[0]}"
        _write_tiled_scenes(root := case_directory / "data", count, size)
        data, workdir_flag = f"--config.data.root={root}", f"--workdir={run}"
        time_command(
            f"prepare, 2 x {description}", "prepare", "--input", case_directory, "--output", case_directory / "tfds"
        )
        time_command(
            f"roughen, {description}",
            "roughen",
            data,
            "--split=val",
            "--erode=0.3",
            "--noise=2",
            "--output",
            case_directory / "coarse",
        )
        masks = (
            "--input",
            root / "images/val",
            "--masks",
            case_directory / "coarse",
            "--output",
            case_directory / "refined",
        )
        time_command(f"refine, {description}", "refine", workdir_flag, *masks)
        time_command(f"eval of edges, {description}", "eval", workdir_flag, data)


def main() -> None:
    parts = {
        "start-up": time_start_up,
        "images": time_small_images,
        "large": time_large_image,
        "check": time_check,
        "edges": time_edge_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--workdir", type=Path, default=Path("runs/demo"), help="a finished run of demo, or edges_demo")
    flags = parser.parse_args()
    for name in flags.parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory), flags.workdir)


if __name__ == "__main__":
    main()
