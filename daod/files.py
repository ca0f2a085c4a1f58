"""Writes that leave either the old file or the whole new one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from daod.errors import DaodError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise DaodError(f"{path}: cannot be written: {error}") from error


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make `folder`, keep other runs out of it, and clear what a killed run left half written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (lock := FileLock(folder / ".lock")).acquire(blocking=False)
    except Timeout as error:
        raise DaodError(f"{folder}: another run is using this folder") from error
    except OSError as error:
        raise DaodError(f"{folder}: cannot be used as the output folder: {error.strerror}") from error
    try:
        for partial in [*folder.glob(".*.safetensors.*.partial"), *folder.glob("stages/**/.*.partial")]:
            partial.unlink()
        yield
    finally:
        lock.release()


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")
