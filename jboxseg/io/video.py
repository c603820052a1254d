"""Reads and writes video files one frame at a time, with PyAV."""

import contextlib
import importlib.util
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jboxseg.errors import FileError
from jboxseg.io import images
from jboxseg.io.files import replace_atomically

SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"}
)
_DEMUXERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,h264,hevc"
"""FFmpeg selects a demuxer by content. Those of playlists, which open other files and URLs, are left out."""
_DURATION_TOLERANCE_SECONDS = 0.5
_TIME_BASE = Fraction(1, 90_000)
_DEFAULT_FRAME_RATE = 25


class Frame(NamedTuple):
    pixels: np.ndarray
    """uint8 RGB `[h, w, 3]`, upright."""
    time: Fraction
    """Seconds since the first frame."""
    duration: Fraction
    pixel_aspect_ratio: Fraction
    """The displayed width of a pixel, divided by its height."""


class VideoReader:
    """Raises a `FileError` for a file that is not a video. Damage within a video is added to `problems` instead."""

    def __init__(self, path: Path, intensity_max: int = images.FULL_INTENSITY_MAX) -> None:
        if not importlib.util.find_spec("av"):
            remedy = 'Install jboxseg with its `video` extra, or run `pip install "av>=19.2"`.'
            raise FileError(path, f"reading a video needs PyAV. {remedy}")
        self._path, self._intensity_max = path, intensity_max
        self.problems: list[str] = []
        self.packet_count = 0
        """An estimate of the frame count, which many containers do not store."""
        with self._open_stream() as stream:
            container, end_time = stream.container, 0.0
            for packet in container.demux():
                self.packet_count += packet.stream is stream and packet.size > 0
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
            duration = (container.duration or 0) / 1e6
            if container.format.name == "avi":  # FFmpeg scales the duration of a truncated AVI to the file's size.
                duration = float(stream.frames * stream.time_base)
            if duration > end_time + _DURATION_TOLERANCE_SECONDS:
                self.problems.append(f"it is truncated at {end_time:.1f} of {duration:.1f} s")

    def iterate_frames(self) -> Iterator[Frame]:
        """A frame whose timestamp is missing or not increasing follows its predecessor directly."""
        with self._open_stream() as stream:
            time_base, previous = _to_fraction(stream.time_base), None
            default_duration = 1 / (_to_fraction(stream.guessed_rate) or Fraction(_DEFAULT_FRAME_RATE))
            aspect_ratio, offset = _to_fraction(stream.sample_aspect_ratio) or Fraction(1), Fraction(0)
            for decoded in self._decode_packets(stream):
                # AVI stores only decoding times, and the `pts` that FFmpeg guesses for B-frames is out of order.
                timestamp = decoded.dts if stream.container.format.name == "avi" else decoded.pts
                time = previous.time + previous.duration if previous else Fraction(0)
                if timestamp is not None:
                    if previous and timestamp * time_base + offset >= previous.time + _TIME_BASE:
                        time = timestamp * time_base + offset
                    offset = time - timestamp * time_base
                pixels, is_transposed = _rotate_upright(self._convert_to_rgb(decoded), decoded)
                duration = decoded.duration * time_base or default_duration
                previous = Frame(pixels, time, duration, 1 / aspect_ratio if is_transposed else aspect_ratio)
                yield previous
        if previous is None:
            raise FileError(self._path, "has no frame that can be decoded.")

    @contextlib.contextmanager
    def _open_stream(self) -> Iterator[Any]:
        import av

        options = {"format_whitelist": _DEMUXERS}
        try:
            with self._path.open("rb") as file, av.open(file, container_options=options) as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise FileError(self._path, "has no video stream in a known codec.")
                yield stream
        except (av.FFmpegError, OSError) as error:
            message = f"cannot be read as a video ({error.strerror}). Check that it is a complete video file."
            raise FileError(self._path, message) from error

    def _decode_packets(self, stream: Any) -> Iterator[Any]:
        import av

        damaged_count = 0
        for packet in stream.container.demux(stream):
            try:
                decoded_frames = packet.decode()
            except av.FFmpegError:
                damaged_count += 1
                continue
            damaged_count += packet.is_corrupt or any(decoded.is_corrupt for decoded in decoded_frames)
            yield from decoded_frames
        if damaged_count:
            self.problems.append(f"{damaged_count} of its {self.packet_count} frames are damaged")

    def _convert_to_rgb(self, decoded: Any) -> np.ndarray:
        if decoded.format.name.startswith("gray16"):  # As in a 16-bit image, the values need not fill the range.
            image = Image.fromarray(decoded.to_ndarray(format="gray16le"))
            return np.asarray(images.convert_image(image, self._path, self._intensity_max))
        return decoded.to_ndarray(format="rgb24")


def _to_fraction(rational: Any) -> Fraction:
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)


def _rotate_upright(pixels: np.ndarray, decoded: Any) -> tuple[np.ndarray, bool]:
    """Applies the frame's display matrix, to the nearest quarter turn. Also returns whether that swapped the axes."""
    if (side_data := decoded.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, False
    # The stored pixel (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d, *_ = np.frombuffer(bytes(side_data), np.int32).tolist()
    if is_transposed := abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]), is_transposed


class VideoWriter:
    """Encodes H.264 in the 4:2:0 format that all players read, at the size of the first frame."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._durations: dict[int, int] = {}
        """By timestamp, for the frames that are in the encoder."""

    def write_frame(self, frame: Frame) -> None:
        """4:2:0 needs even sides, so the last row or column of an odd side is repeated."""
        import av

        height, width, _ = frame.pixels.shape
        pixels = np.pad(frame.pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._stream is None:
            self._stream = self._add_stream(frame._replace(pixels=pixels))
        context = self._stream.codec_context
        converted = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            context.width, context.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        converted.pts, converted.time_base = round(frame.time / _TIME_BASE), _TIME_BASE
        self._durations[converted.pts] = round(frame.duration / _TIME_BASE)
        self._encode_frame(converted)

    def flush_encoder(self) -> None:
        if self._stream is not None:
            self._encode_frame(None)

    def _add_stream(self, frame: Frame) -> Any:
        # Without B-frames, the MP4 muxer's duration is also exact for a variable frame rate.
        options = {"crf": "20", "preset": "veryfast", "bf": "0", "colorspace": "bt709", "color_range": "tv"}
        stream = self._container.add_stream("libx264", (1 / frame.duration).limit_denominator(1001), options)
        context = stream.codec_context
        context.height, context.width, _ = frame.pixels.shape
        context.time_base = stream.time_base = _TIME_BASE
        context.pix_fmt, context.sample_aspect_ratio = "yuv420p", frame.pixel_aspect_ratio
        return stream

    def _encode_frame(self, converted: Any) -> None:
        for packet in self._stream.encode(converted):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


@contextlib.contextmanager
def open_video_writer(path: Path) -> Iterator[VideoWriter]:
    """Writes an MP4 file, which replaces `path` if the block succeeds."""
    import av

    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", "mp4") as mp4,
    ):
        writer = VideoWriter(mp4)
        yield writer
        writer.flush_encoder()
