"""Video files, decoded frame by frame as upright 8-bit RGB. PyAV does the decoding, and is an optional extra."""

import hashlib
import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from daod.data.images import stretched
from daod.errors import DaodError
from daod.runtime import extras

DEMUXERS = {
    "mov": (".mp4", ".m4v", ".mov", ".3gp"),
    "matroska": (".mkv", ".webm"),
    "avi": (".avi",),
    "mpegts": (".ts", ".mts", ".m2ts"),
    "mpeg": (".mpg", ".mpeg"),
    "asf": (".wmv",),
    "flv": (".flv",),
    "ogg": (".ogv",),
    "mxf": (".mxf",),
}
"""The containers that FFmpeg may find in a file, whatever its suffix. None of them is a playlist."""
VIDEO_SUFFIXES = tuple(itertools.chain(*DEMUXERS.values()))
THIS_FILE_ALONE = {"format_whitelist": ",".join(DEMUXERS), "protocol_whitelist": "none"}
NO_GENPTS = {"fflags": "-genpts"}  # the timestamps that FFmpeg generates for an AVI file can be out of order
DEFAULT_FPS = 25  # frames a second, for a file that does not say
# An intact file may be shorter than its header states by the longer of these two.
SLACK_FRAMES = 2
SLACK_SECONDS = 0.25


class VideoError(DaodError):
    """A video file cannot be read, or not to its end."""


@dataclass(frozen=True)
class Frame:
    """One picture of a video."""

    number: int  # from 0
    time: float  # in seconds from the first frame
    pixels: np.ndarray  # [H, W, 3] bytes


class VideoFacts(NamedTuple):
    """What a video's header and first frame showed. The size is that of the upright frame."""

    width: int
    height: int
    digest: str


class Timing(NamedTuple):
    """The frame rate and the number of frames that a video's header states."""

    rate: float  # frames a second, on average
    frames: int  # an estimate, and 0 if there is none


def is_video(path: str | PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


def import_av(path: str | PathLike[str]) -> ModuleType:
    extras.require("video", f"{path}: is a video, which")
    import av

    return av


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[Any]:
    """The file's video stream. FFmpeg gets an open file and no name, and may open nothing itself."""
    av = import_av(path)
    try:
        if not Path(path).stat().st_size:  # also a pipe or a device, which would never end
            raise VideoError(f"{path}: is not a readable video: it is empty")
        with (
            Path(path).open("rb") as file,
            av.open(file, container_options=THIS_FILE_ALONE | NO_GENPTS) as container,
        ):
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise VideoError(f"{path}: is not a readable video: it has no picture that can be decoded")
            yield stream
    except av.FFmpegError as error:
        raise VideoError(f"{path}: is not a readable video: it is damaged, cut short or of another kind") from error
    except OSError as error:
        raise VideoError(f"{path}: is not a readable video: {error.strerror}") from error


def _fps(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)


def _duration(stream: Any) -> float:
    return (stream.container.duration or 0) / 1e6


def _stated_seconds(stream: Any) -> float:
    """The duration that the header states. It is 0 for containers whose duration FFmpeg only estimates."""
    demuxer = stream.container.format.name.partition(",")[0]
    if demuxer == "avi":
        return float(stream.frames * stream.time_base)
    return _duration(stream) if demuxer in ("mov", "matroska") else 0


def _decoded(path: str | PathLike[str], stream: Any) -> Iterator[Any]:
    """Yield PyAV's frames, and raise if the file is damaged or truncated, both of which FFmpeg would conceal."""
    av = import_av(path)
    count = 0
    reached = 0.0
    try:
        for packet in stream.container.demux():  # sound too, since the stated length covers it
            if (begins := packet.dts if packet.pts is None else packet.pts) is not None:
                reached = max(reached, float((begins + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index == stream.index:
                for frame in packet.decode():
                    if frame.is_corrupt:
                        raise VideoError(f"{path}: is damaged at frame {count:,}")
                    yield frame
                    count += 1
    except av.FFmpegError as error:
        raise VideoError(f"{path}: is damaged at frame {count:,}: {error.strerror}") from error
    promised = _stated_seconds(stream)
    if promised - reached > max(SLACK_FRAMES / _fps(stream), SLACK_SECONDS):
        raise VideoError(f"{path}: is cut short at frame {count:,}, after {reached:.1f} of its {promised:.1f} seconds")
    if not count:
        raise VideoError(f"{path}: is not a readable video: it has no frames")


def _display_matrix(frame: Any) -> np.ndarray:
    """`[2, 2]`: a stored pixel at (x, y) is shown at (x, y) times this. Phones film upright in this way."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if matrix is None else np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    across, down = (-1 if entry < 0 else 1 for entry in matrix.diagonal())
    return np.ascontiguousarray(pixels[::down, ::across])


def _as_rgb(frame: Any, converter: Any) -> np.ndarray:
    """A frame as 8-bit RGB. Grey of more than 8 bits, as from a thermal camera, is stretched like a still image."""
    if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
        return np.dstack([stretched(converter.reformat(frame, format="gray16le").to_ndarray())] * 3)
    return converter.reformat(frame, format="rgb24", src_color_range=frame.color_range).to_ndarray()


def _timed(stream: Any, frames: Iterable[Any]) -> Iterator[tuple[float, Any]]:
    """Each frame with its time from the first. Where a stamp is missing or runs backwards, the frame rate gives it."""
    first_timestamp = None
    time = -1 / _fps(stream)
    for frame in frames:
        stamp = frame.best_effort_timestamp
        first_timestamp = stamp if first_timestamp is None else first_timestamp
        stated = -math.inf if stamp is None else float((stamp - first_timestamp) * stream.time_base)
        time = stated if stated > time else time + 1 / _fps(stream)
        yield round(time, 6), frame


def read_video(path: str | PathLike[str], start: int = 0) -> Generator[Frame, None, None]:
    """The frames from number `start` on, one at a time. Raises DaodError where the file is damaged."""
    with _opened(path) as stream:
        converter = import_av(path).video.reformatter.VideoReformatter()
        for number, (time, frame) in enumerate(_timed(stream, _decoded(path, stream))):
            if number == 0:
                matrix = _display_matrix(frame)
            if number >= start:
                yield Frame(number, time, _upright(_as_rgb(frame, converter), matrix))


def video_timing(path: str | PathLike[str]) -> Timing:
    with _opened(path) as stream:
        return Timing(_fps(stream), stream.frames or round(_duration(stream) * _fps(stream)))


def examine_video(path: str) -> VideoFacts:
    """Decode the first frame. Later damage shows when the video is read."""
    with closing(read_video(path)) as frames:
        height, width, _ = next(frames).pixels.shape
    with Path(path).open("rb") as file:
        return VideoFacts(width, height, hashlib.file_digest(file, "sha256").hexdigest()[:16])
