"""Videos as part of a data set: whole for `predict`, and as their kept frames for training.

Training draws images at random, which a video is slow to give. So the kept frames are written once, as JPEG files in
the cache, under the digest of the video. Whatever is missing there is written again, with the same pixels.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from PIL import Image

from daod.data.dataset import Dataset, Sample
from daod.data.file_cache import cache_folder, cached_map
from daod.data.thinning import thinned
from daod.data.videos import Frame, VideoError, VideoFacts, examine_video, import_av, read_video, video_timing
from daod.errors import DaodError
from daod.runtime.files import LOCK, write_json
from daod.runtime.progress import track

FORMAT = 1  # of a folder of frames, and of the thinning that chose them
INDEX = "frames.json"
JPEG_QUALITY = 95
NAME_LENGTH = 40


class KeptFrames(NamedTuple):
    """The index of a folder of cached frames, as its `frames.json` stores it."""

    total: int  # the video's frames
    files: list[tuple[str, int, int]]  # each kept frame's name, width and height


def _read_index(folder: Path) -> KeptFrames | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        kept = KeptFrames(**json.loads((folder / INDEX).read_bytes()))
        if all((folder / name).stat().st_size for name, _, _ in kept.files):
            return kept
    return None


def _write_frames(video: Path, folder: Path) -> KeptFrames:
    """Write a video's kept frames into `folder`. The index is written last, so a folder that has one is complete."""
    (folder / INDEX).unlink(missing_ok=True)
    total = 0
    files = []

    def counting() -> Iterator[Frame]:
        nonlocal total
        for frame in track(read_video(video), f"Reading {video.name}", total=video_timing(video).frames):
            total += 1
            yield frame

    for frame in thinned(counting()):
        image = Image.fromarray(frame.pixels)
        name = f"{video.stem[:NAME_LENGTH]}-{frame.number:08d}.jpg"
        image.save(folder / name, quality=JPEG_QUALITY)
        files.append((name, *image.size))
    kept = KeptFrames(total, files)
    write_json(folder / INDEX, kept._asdict())
    return kept


def _frames_as_samples(video: Path, digest: str) -> tuple[list[Sample], int]:
    """The kept frames, and the number of all frames."""
    folder = cache_folder().absolute() / f"frames-{FORMAT}" / digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK):  # the processes of one run all come here at once
            kept = _read_index(folder) or _write_frames(video, folder)
    except OSError as error:
        raise DaodError(
            f"{video}: its frames cannot be kept in {folder}: {error.strerror}; set DAOD_CACHE to another folder"
        ) from error
    samples = [
        Sample(0, folder / name, width, height, digest=f"{digest}-{name.rpartition('-')[2]}", video=video)
        for name, width, height in kept.files
    ]
    return samples, kept.total


def with_videos(dataset: Dataset, videos: Sequence[str], *, as_frames: bool) -> Dataset:
    """The data set with a sample for each video, or for each of its kept frames. A damaged video is a problem."""
    if not videos:
        return dataset
    import_av(videos[0])
    samples = list(dataset.samples)
    problems = list(dataset.problems)
    video_frames = 0
    for video, found in zip(map(Path, videos), cached_map(examine_video, videos, "Checking videos"), strict=True):
        if isinstance(found, DaodError):
            problems.append(str(found))
            continue
        facts = VideoFacts(*found)
        if not as_frames:
            samples.append(Sample(video.name, video, facts.width, facts.height, digest=facts.digest, video=video))
            continue
        try:
            frames, total = _frames_as_samples(video, facts.digest)
        except VideoError as error:
            problems.append(str(error))
        else:
            samples += frames
            video_frames += total
    return dataclasses.replace(dataset, samples=samples, problems=problems, video_frames=video_frames)
