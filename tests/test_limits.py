"""Tests each documented input limit under memory and CPU time limits, and the errors for device limits."""

import os
import resource
import struct
import subprocess
import zlib

import numpy as np
import pytest
import scipy.io

from jboxseg.errors import FileError
from jboxseg.formats import mask_files
from tests.datasets import write_coco_export, write_noise_image, write_text_file
from tests.tiny import make_config_flags, make_process_arguments


def write_too_many_pixels(root):
    write_coco_export(root, {"bbox": [4, 2, 6, 5]})
    (file,) = root.rglob("*.png")
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", 16_000, 16_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    return "250 megapixels"


def write_too_many_classes(root):
    boxes = ({"bbox": [4, 2, 6, 5], "category_id": i} for i in range(300))
    write_coco_export(root, *boxes, categories=[{"id": i, "name": f"class {i}"} for i in range(300)])
    return "limit of 254"


def write_too_many_bytes(root):
    write_noise_image(root / "a.png")
    os.truncate(write_text_file(root / "coco.json", "{}"), 2**30 + 1)
    return "1 GiB"


def write_deep_nesting(root):
    write_noise_image(root / "a.png")
    write_text_file(root / "coco.json", '{"categories": ' + "[" * 1_000_000)
    return "nested too deeply"


def write_xml_entities(root):
    write_noise_image(root / "a.png")
    definitions = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))
    write_text_file(
        root / "a.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "ha">{definitions}]><annotation><filename>&e10;</filename></annotation>',
    )
    return "a.xml"


def write_yaml_aliases(root):
    write_noise_image(root / "images/a.png")
    write_text_file(root / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    definitions = "".join(f"e{i + 1}: &e{i + 1} [{', '.join([f'*e{i}'] * 10)}]\n" for i in range(10))
    write_text_file(root / "data.yaml", f"e0: &e0 ha\n{definitions}names: *e10\n")
    return "data.yaml"


@pytest.mark.parametrize(
    "write",
    [
        write_too_many_pixels,
        write_too_many_classes,
        write_too_many_bytes,
        write_deep_nesting,
        write_xml_entities,
        write_yaml_aliases,
    ],
)
def test_input_over_a_limit_is_refused_within_resource_limits(write, tmp_path):
    expected = write(tmp_path / "data")
    arguments = make_process_arguments("eval", f"--config.data.root={tmp_path / 'data'}", "--predictions", tmp_path)
    arguments["env"]["OPENBLAS_NUM_THREADS"] = "1"
    with subprocess.Popen(**arguments, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**29, 2**29))
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (30, 30))
        stderr = process.stderr.read()
    assert process.returncode == 1 and expected in stderr and "Traceback" not in stderr


def test_corrupt_sbd_file_is_read_or_reported(tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "a.mat"
    scipy.io.savemat(file, {"GTcls": {"Segmentation": rng.integers(0, 3, (6, 7), np.uint8)}}, do_compression=True)
    original, refused_count = np.frombuffer(file.read_bytes(), np.uint8), 0
    for _ in range(300):
        damaged = original[: rng.choice([len(original), rng.integers(1, len(original))])].copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.integers(256, size=2)
        file.write_bytes(damaged.tobytes())
        try:
            assert mask_files.read_mask_values(file).shape == (6, 7)
        except FileError:
            refused_count += 1
    assert 100 < refused_count < 300


def test_unused_gpu_and_out_of_memory_errors_name_a_remedy(scene_directory, tmp_path):
    write_text_file(tmp_path / "bin/nvidia-smi", "").chmod(0o755)
    flags = make_config_flags(scene_directory, data__crop="16384x16384", method__name="filled_boxes")
    arguments = make_process_arguments(*flags, "--workdir", tmp_path / "run", devices=1)
    arguments["env"]["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    with subprocess.Popen(**arguments, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**33, 2**33))
        stderr = process.stderr.read()
    assert "pip install -U 'jax[cuda13]'" in stderr
    assert process.returncode == 1 and "out of memory. Set model.remat=true" in stderr
