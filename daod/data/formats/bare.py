"""Images without labels: one file, or a folder at any depth."""

import functools
from pathlib import Path

from daod.data import folders, images
from daod.data.reading import Entry, Part, Reading


def find(path: Path) -> list[Part]:
    splits = folders.split_folders(folders.subfolder(path, "images") or path)
    return [Part("images", splits.get(place), place, functools.partial(_read, place)) for place in splits or [path]]


def _read(path: Path, reading: Reading) -> None:
    single = [(path.stem, path)] if path.is_file() and path.suffix.lower() in images.SUFFIXES else []
    for name, image in single or folders.walk(path, *images.SUFFIXES):
        reading.add(Entry(name, image))
