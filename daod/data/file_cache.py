"""Remembers what slow work on a file gave, until the file's size or times change."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from daod.errors import DaodError
from daod.runtime.files import replacing
from daod.runtime.progress import track

VERSION = 2  # of what the cached functions return


def cache_folder() -> Path:
    return Path(os.environ.get("DAOD_CACHE") or user_cache_path("daod"))


def _stamp(path: str) -> str | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path would take longer than the call)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def cached_map(work: Callable[[str], Any], paths: Sequence[str], title: str) -> list[Any]:
    """Apply `work` to each file, in threads. A file's result is JSON data, or the DaodError that it raised."""
    if not paths:
        return []
    key = hashlib.sha256(os.fsencode(f"{VERSION} {work.__name__} {Path(paths[0]).parent}")).hexdigest()[:32]
    store = cache_folder() / f"{key}.json"
    known = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(store.read_bytes())

    def attempt(path: str) -> Any:
        try:
            return work(path)
        except DaodError as error:
            return error

    stamps = {path: _stamp(path) for path in paths}
    if fresh := [name for name, stamp in stamps.items() if name not in known or known[name][0] != stamp]:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for name, result in zip(track(fresh, title), pool.map(attempt, fresh), strict=True):
                known[name] = [stamps[name], result]
        finally:
            pool.shutdown(cancel_futures=True)
        with contextlib.suppress(DaodError), replacing(store) as partial:  # a cache that cannot be written is no error
            partial.write_text(json.dumps({k: v for k, v in known.items() if not isinstance(v[1], DaodError)}))
    return [known[path][1] for path in paths]
