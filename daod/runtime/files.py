"""Writes that leave either the old file or the whole new one."""

import functools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from daod.errors import DaodError

MODEL = "model.safetensors"
DETECTIONS = "detections.json"
JOURNAL = "unfinished.jsonl"
PREDICTION_FOLDERS = {"pictures": "pictures", "yolo": "model-labelled-yolo", "voc": "model-labelled-voc"}
ASSESSMENT = "assessment.json"
COMPARISON = "comparison.html"
LABEL_NEXT = "model-labelled-next"
LOCK = ".lock"
SCRATCH_PREFIX = ".daod-"
SCRATCH_SUFFIX = ".partial"


def model_file(path: Path) -> Path:
    """`path`, or the model in the folder of a run."""
    if path.is_dir() and not (path / MODEL).is_file():
        cause = "its training has not ended" if (path / "stages").is_dir() else "it is not the folder of a run"
        raise DaodError(f"{path}: holds no {MODEL}; {cause}")
    if not path.exists():
        raise DaodError(f"{path}: no such model file or folder")
    return path / MODEL if path.is_dir() else path


def _clear_abandoned(folder: Path) -> None:
    """Remove what killed writers left in `folder`. The system frees a writer's lock however its process ends."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*{SCRATCH_SUFFIX}"):
        with suppress(OSError):  # Timeout is one: that writer is still at work
            if any(path.name != LOCK for path in scratch.iterdir()):  # a writer takes its lock before anything else
                lock = FileLock(scratch / LOCK)
                lock.acquire(blocking=False)
                lock.release()
                shutil.rmtree(scratch)


_clear_abandoned_once = functools.cache(_clear_abandoned)  # a folder of labels takes a write for every image


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into an error that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise DaodError(f"{path}: cannot be written: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path`.

    It lies in a hidden folder of its own, which also catches the temporary files of the library that writes it.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned_once(path.parent.absolute())
        with (
            TemporaryDirectory(SCRATCH_SUFFIX, SCRATCH_PREFIX, path.parent, ignore_cleanup_errors=True) as scratch,
            FileLock(Path(scratch, LOCK)),
        ):
            partial = Path(scratch, f"new{path.suffix}")
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)  # safetensors puts a file there that only its owner can read
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make `folder`, keep other runs out of it, and clear what a killed run left half written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise DaodError(f"{folder}: another run is using this folder") from error
    except OSError as error:
        raise DaodError(f"{folder}: cannot be used as the output folder: {error.strerror}") from error
    try:
        for inner in (folder, *folder.glob("stages/**/")):
            _clear_abandoned(inner)
            for loose in inner.glob(f".*.safetensors.*{SCRATCH_SUFFIX}"):  # as a run that 0.2.0 began can hold
                loose.unlink()
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_version(path: Path, kind: str, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise DaodError(f"{path}: is not a daod {kind} file")
    if version > newest:
        raise DaodError(f"{path}: has {kind} format {version}; this release reads up to {newest}, so upgrade")
