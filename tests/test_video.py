"""Video files: timing, rotation, colours and damage, and the outputs of `predict`."""

import csv
import json
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import jboxseg
from jboxseg.errors import UserError
from jboxseg.io.video import VideoReader, open_video_writer
from tests.tiny import run_cli


def write_video(path, frames, milliseconds=None, codec="libx264rgb", pix_fmt="rgb24", configure=None, **options):
    """The default codec is lossless."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "0"} if codec == "libx264rgb" else {})
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = pix_fmt
        context.time_base = Fraction(1, 1000 if milliseconds else 25)
        if configure:
            configure(stream)
        for pixels, timestamp in zip(frames, milliseconds or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray16le")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_noise_frames(count, size=(32, 48)):
    return np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)


def copy_video(source, target):
    with open_video_writer(target) as writer:
        for frame in VideoReader(source).iterate_frames():
            writer.write_frame(frame)
    return av.open(target)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, is_mirrored):
    frames = make_noise_frames(1)
    write_video(tmp_path / "a.mp4", frames, configure=lambda stream: stream.set_display_rotation(degrees, is_mirrored))
    (frame,) = VideoReader(tmp_path / "a.mp4").iterate_frames()
    expected = np.rot90(frames[0], degrees // 90)
    np.testing.assert_array_equal(frame.pixels, expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.ts", "libx264"), ("a.avi", "libx264"), ("a.mpg", "mpeg2video"), ("a.webm", "libvpx")],
)
def test_each_container_keeps_its_frame_times(tmp_path, name, codec):
    texture = make_noise_frames(1, (128, 158))[0]
    frames = [texture[:, index : index + 128].copy() for index in range(30)]  # Steady motion gives B-frames.
    reader = VideoReader(write_video(tmp_path / name, frames, codec=codec, pix_fmt="yuv420p"))
    assert [frame.time for frame in reader.iterate_frames()] == [Fraction(index, 25) for index in range(30)]
    assert not reader.problems
    with copy_video(tmp_path / name, tmp_path / "copy.mp4") as copy:
        assert (copy.duration, copy.streams.video[0].average_rate) == (1_200_000, 25)


def test_a_copy_keeps_colours_and_the_aspect_ratio(tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    write_video(tmp_path / "a.mp4", [np.full((32, 48, 3), (220, 30, 90), np.uint8)], configure=configure)
    with copy_video(tmp_path / "a.mp4", tmp_path / "copy.mp4") as copy:
        assert copy.streams.video[0].sample_aspect_ratio == Fraction(3, 4)
        frame = next(copy.decode())
        assert (frame.width, frame.rotation, frame.colorspace) == (32, 0, 1)
        assert frame.to_ndarray()[0, 0] == pytest.approx(
            16 + 219 / 255 * (0.2126 * 220 + 0.7152 * 30 + 0.0722 * 90), abs=2
        )
    (frame,) = VideoReader(tmp_path / "copy.mp4").iterate_frames()
    np.testing.assert_allclose(frame.pixels[0, 0], (220, 30, 90), atol=4)


def test_16_bit_frames_have_the_intensity_scale_of_the_model(tmp_path):
    write_video(tmp_path / "a.mkv", [np.full((32, 48), 2048, np.uint16)], codec="ffv1", pix_fmt="gray16le")
    (frame,) = VideoReader(tmp_path / "a.mkv", 4095).iterate_frames()
    assert frame.pixels[0, 0].tolist() == [128] * 3


@pytest.mark.parametrize(
    ("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {"codec": "mjpeg"})]
)
def test_a_truncated_video_gives_its_first_frames_and_a_problem(tmp_path, name, options):
    path = write_video(tmp_path / name, make_noise_frames(50), pix_fmt="yuvj420p", **{"codec": "libx264"} | options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    reader = VideoReader(path)
    assert 10 < len(list(reader.iterate_frames())) < 30
    assert reader.problems


def test_a_file_that_is_not_a_video_is_refused(tmp_path, monkeypatch):
    complete = write_video(tmp_path / "complete.mp4", make_noise_frames(5)).read_bytes()
    for content in (b"", b"text", complete[: len(complete) // 2], b"ffconcat version 1.0\nfile complete.mp4\n"):
        (tmp_path / "a.mp4").write_bytes(content)
        with pytest.raises(UserError, match="cannot be read as a video"):
            VideoReader(tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="needs PyAV"):
        VideoReader(tmp_path / "complete.mp4")


def test_predict_gives_each_frame_the_objects_of_that_image(run, scene_directory, tmp_path, capsys):
    paths = sorted(scene_directory.glob("images/train/*"))[:4]
    frames, times = [np.asarray(Image.open(path))[:39, :55] for path in paths], [0, 0.04, 0.3, 0.333]
    stored = [np.ascontiguousarray(np.rot90(pixels, -1)) for pixels in frames]
    milliseconds = [round(1000 * time) for time in times]
    write_video(tmp_path / "a b.MOV", stored, milliseconds, configure=lambda stream: stream.set_display_rotation(90))
    flags = "predict", "--workdir", run, "--input", tmp_path / "a b.MOV", "--output", tmp_path
    assert run_cli(*flags) == 0

    expected = list(map(jboxseg.load(run).predict_objects, frames))
    rows = list(map(json.loads, (tmp_path / "a b/frames.jsonl").read_text().splitlines()))
    assert [(row["frame"], row["time"]) for row in rows] == list(enumerate(times))
    for row, objects in zip(rows, expected, strict=True):
        masks = [coco_mask.decode(item["segmentation"]) for item in row["objects"]]
        np.testing.assert_array_equal(np.reshape(masks, (-1, 39, 55)), objects.decode_masks())
        assert [item["class"] for item in row["objects"]] == objects.class_names.tolist()
    measures, counts = (
        list(csv.DictReader((tmp_path / "a b" / name).read_text().splitlines()))
        for name in ("objects.csv", "counts.csv")
    )
    areas = [(index, mask.sum()) for index, objects in enumerate(expected) for mask in objects.decode_masks()]
    assert [(int(row["frame"]), int(row["area"])) for row in measures] == areas != []
    assert [sum(map(int, list(row.values())[2:])) for row in counts] == list(map(len, expected))
    with av.open(tmp_path / "a b/overlay.mp4") as overlay:
        decoded = list(overlay.decode())
    assert [frame.time for frame in decoded] == pytest.approx(times)
    difference = np.abs(decoded[0].to_ndarray(format="rgb24")[:39, :55] - frames[0].astype(int)).mean(-1)
    assert difference[expected[0].class_mask > 0].mean() > 2 * difference[expected[0].class_mask == 0].mean()

    write_video(tmp_path / "a b.MOV", stored[:1])
    assert run_cli(*flags) == 1
    assert "computed from another input" in capsys.readouterr().err
