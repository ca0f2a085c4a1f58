"""A video with its detections drawn."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from daod.data import Sample
from daod.data.videos import import_av, read_video, video_timing
from daod.errors import DaodError
from daod.inference.found import Found
from daod.reporting.drawing import draw_detections
from daod.runtime.files import replacing

TICK = Fraction(1, 60000)  # of a second; the usual frame rates are whole numbers of these
BT601 = 6  # FFmpeg's number for the colour matrix that it converts RGB with


def write_video(path: Path, video: Sample, classes: Sequence[str], found: Iterable[Found]) -> None:
    """Write an upright MP4 file without sound. It has a frame for each of `found`, at that frame's own time."""
    av = import_av(video.path)
    codec, options = ("libx264", {"preset": "veryfast"}) if "libx264" in av.codecs_available else ("mpeg4", {})
    rate = Fraction(video_timing(video.path).rate).limit_denominator(1001)
    try:
        with replacing(path) as partial, partial.open("wb") as file, av.open(file, "w", "mp4") as container:
            stream = container.add_stream(codec, rate, options, time_base=TICK)
            encoder = stream.codec_context
            # Players want this pixel format, and it wants even sides.
            encoder.pix_fmt = "yuv420p"
            encoder.width = video.width + video.width % 2
            encoder.height = video.height + video.height % 2
            encoder.colorspace = BT601
            ticks = -1
            for detections, frame in zip(found, read_video(video.path), strict=False):
                picture = draw_detections(Image.fromarray(frame.pixels), *detections, classes=classes, min_score=0)
                padding = (0, picture.height % 2), (0, picture.width % 2), (0, 0)
                drawn = av.VideoFrame.from_ndarray(np.pad(np.asarray(picture), padding, "edge"), "rgb24")
                ticks = max(round(frame.time / TICK), ticks + 1)
                drawn.pts = ticks
                drawn.time_base = TICK
                container.mux(stream.encode(drawn))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise DaodError(f"{path}: cannot be written: {error.strerror}") from error
