"""Listing folders without the files that macOS, Windows and editors leave in them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from daod.data.dataset import name_key
from daod.errors import DaodError

LITTER = ("__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir")
SPLIT_WORDS = {"train": "train", "training": "train", "trainval": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation"), "val")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in LITTER]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise DaodError(f"{folder}: cannot be listed: {error.strerror}") from error
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that is a folder in `folder`, in any letter case."""
    found = {path.name.lower(): path for path in subfolders(folder)}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def files(folder: Path, *suffixes: str) -> list[Path]:
    return [folder / e.name for e in _entries(folder) if e.name.lower().endswith(suffixes) and not e.is_dir()]


def walk(folder: Path, *suffixes: str, above: frozenset[Path] = frozenset()) -> Iterator[tuple[str, Path]]:
    """Each file with one of `suffixes` at any depth, and its relative name without the suffix. Links are followed."""
    if (real := folder.resolve()) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            inside = walk(folder / entry.name, *suffixes, above=above | {real})
            yield from ((f"{entry.name}/{name}", path) for name, path in inside)
        elif entry.name.lower().endswith(suffixes):
            yield entry.name.rpartition(".")[0], folder / entry.name


def by_name(folder: Path | None, *suffixes: str) -> dict[str, Path]:
    """What `walk` finds, for looking up by `name_key`."""
    return {name_key(name): path for name, path in walk(folder, *suffixes)} if folder else {}


def split_of(name: str) -> str | None:
    """`train`, `val` or `test`, if a name such as `instances_val2017` or `valid` says so."""
    return next((SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower())[::-1] if word in SPLIT_WORDS), None)


def split_folders(folder: Path) -> dict[Path, str]:
    """The subfolders that are named for a split and nothing else, a year aside."""
    names = {path: path.name.lower().rstrip("0123456789_-") for path in subfolders(folder)}
    return {path: SPLIT_WORDS[name] for path, name in names.items() if name in SPLIT_WORDS}
