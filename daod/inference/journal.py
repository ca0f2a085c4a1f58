"""The record of the images that `daod predict` has finished, by which the same command goes on where it stopped.

It is a file of JSON lines. The first holds the format's version and the command's settings. Each other holds an
image's detections, or those of a video's frame, or says that a video is finished.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from daod.errors import DaodError
from daod.inference.found import Found
from daod.runtime.files import check_version, write_text

FORMAT = 2


class JournalFrame(NamedTuple):
    """The detections in one frame of a video."""

    number: int
    time: float
    found: Found


def _found(entry: Mapping[str, Any]) -> Found:
    boxes = np.array(entry["boxes"], float).reshape(-1, 4)
    return Found(boxes, np.array(entry["labels"], np.int64), np.array(entry["scores"], float))


def _columns(found: Found) -> dict[str, list[Any]]:
    return {name: column.tolist() for name, column in found._asdict().items()}


class Journal:
    """Detections by a key for each image or video. Only their places in the file are held in memory."""

    def __init__(self, file: BinaryIO) -> None:
        """`file` stands after its first line. Whatever follows the last whole line was cut short, and is dropped."""
        self._file = file
        self._end = file.tell()
        self._offsets: dict[str, int] = {}  # of each finished image's or video's line
        self._frame_spans: dict[str, list[range]] = {}  # the bytes of a video's frames, in one span for each sitting
        self.frame_counts: Counter[str] = Counter()
        for line in iter(file.readline, b""):
            try:
                entry = json.loads(line)
                key = entry["image"]
            except (ValueError, KeyError, TypeError):
                break
            if not line.endswith(b"\n"):
                break
            self._note(key, len(line), is_frame="frame" in entry)
        file.truncate(self._end)

    def _note(self, key: str, length: int, *, is_frame: bool) -> None:
        """Take in the line that begins at the end of those known."""
        start = self._end
        self._end += length
        if not is_frame:
            self._offsets[key] = start
            return
        spans = self._frame_spans.setdefault(key, [])
        if spans and spans[-1].stop == start:
            start = spans.pop().start
        spans.append(range(start, self._end))
        self.frame_counts[key] += 1

    def _append(self, key: str, entry: Mapping[str, Any]) -> None:
        line = json.dumps({"image": key, **entry}).encode() + b"\n"
        self._file.seek(self._end)
        self._file.write(line)
        self._file.flush()
        self._note(key, len(line), is_frame="frame" in entry)

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def __contains__(self, key: str) -> bool:
        """Whether the image or video is finished."""
        return key in self._offsets

    def __getitem__(self, key: str) -> Found:
        return _found(json.loads(self._line_at(self._offsets[key])))

    def frames(self, key: str) -> Iterator[JournalFrame]:
        """Those that are done, from the video's first on."""
        for span in self._frame_spans.get(key, ()):
            offset = span.start
            while offset < span.stop:
                line = self._line_at(offset)
                offset += len(line)
                entry = json.loads(line)
                yield JournalFrame(entry["frame"], entry["time"], _found(entry))

    def add(self, key: str, found: Found) -> None:
        self._append(key, _columns(found))

    def add_frame(self, key: str, frame: JournalFrame) -> None:
        self._append(key, {"frame": frame.number, "time": frame.time, **_columns(frame.found)})

    def finish_video(self, key: str) -> None:
        self._append(key, {})


def _check_header(path: Path, line: bytes, settings: Mapping[str, Any]) -> None:
    try:
        header = dict(json.loads(line))
    except (ValueError, TypeError):
        header = {}
    check_version(path, "prediction journal", header.get("format"), FORMAT)
    if changed := [name for name, value in settings.items() if header.get(name) != value]:
        raise DaodError(
            f"{path.parent}: holds an unfinished prediction that differs in {', '.join(changed)}; "
            "run that command again, choose another --out, or delete the folder"
        )


@contextmanager
def open_journal(path: Path, settings: Mapping[str, Any]) -> Iterator[Journal]:
    """Begin a journal, or go on with the one at `path` if it has the same `settings`."""
    if not path.exists():
        write_text(path, json.dumps({"format": FORMAT, **settings}) + "\n")
    try:
        with path.open("rb+") as file:
            _check_header(path, file.readline(), settings)
            yield Journal(file)
    except OSError as error:
        raise DaodError(f"{path}: cannot be written: {error.strerror}") from error
