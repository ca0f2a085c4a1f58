"""YOLO: one text file per image, whose rows are a class number and a box or a polygon in fractions of the image."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from daod.data import folders, images
from daod.data.dataset import Kind
from daod.data.label_files import numbers, read_lines, read_yaml
from daod.data.reading import Entry, Part, Reading
from daod.errors import DaodError

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
NOT_LABELS = (*NAME_FILES, "readme", "license", "notes", "train.txt", "val.txt", "valid.txt", "test.txt")


def _settings(folder: Path) -> Path | None:
    found = sorted(
        folders.files(folder, ".yaml", ".yml"), key=lambda file: file.stem.lower() not in ("data", "dataset")
    )
    return next((file for file in found if file.stem.lower() in ("data", "dataset") or "names" in _content(file)), None)


def _content(file: Path) -> dict[str, Any]:
    return content if isinstance(content := read_yaml(file), dict) else {}


def _label_folder(pictures: Path) -> Path:
    """The same path with its last `images` changed to `labels`, if that exists."""
    parts = pictures.parts if "images" in map(str.lower, pictures.parts) else pictures.absolute().parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() == "images" and (labels := folders.subfolder(Path(*parts[:index]), "labels")):
            return labels.joinpath(*parts[index + 1 :])
    return pictures


def _label_files(pictures: Path) -> dict[str, Path]:
    found = folders.by_name(_label_folder(pictures), ".txt")
    return {name: path for name, path in found.items() if not path.name.lower().startswith(NOT_LABELS)}


def _has_labels(pictures: Path, *, at_top: bool) -> bool:
    """Beside the images, a text file counts only if it is named for one."""
    if at_top and not folders.files(pictures, *images.SUFFIXES):
        return False
    names = _label_files(pictures).keys()
    return bool(
        names if _label_folder(pictures) != pictures else names & folders.by_name(pictures, *images.SUFFIXES).keys()
    )


def _listed(file: Path) -> Iterator[tuple[str, list[Path]]]:
    """The splits of a data.yaml that exist. Its paths are often those of the machine that wrote it."""
    content = _content(file)
    for key, split in folders.SPLIT_WORDS.items():
        places = []
        for value in content[key] if isinstance(content.get(key), list) else [content.get(key)]:
            if value and isinstance(value, str):
                root, name = content.get("path"), value.replace("\\", "/")
                parts = Path(name).parts
                tries = [file.parent.joinpath(*parts[start:]) for start in range(len(parts)) if parts[start] != ".."][
                    :1
                ]
                tries += [file.parent / name, file.parent / (root if isinstance(root, str) else "") / name]
                tries += [file.parent.joinpath(*parts[-2:])]
                places += [place for place in tries if place.exists()][:1]
        if places:
            yield split, places


def find(path: Path) -> list[Part]:
    file = _settings(path) if path.is_dir() else path if path.suffix.lower() in (".yaml", ".yml") else None
    splits: list[tuple[str | None, list[Path]]] = list(_listed(file)) if file else []
    if not splits and path.is_dir():
        pictures = folders.subfolder(path, "images", "obj_train_data") or path
        if _has_labels(pictures, at_top=pictures == path):
            splits = [(split, [place]) for place, split in folders.split_folders(pictures).items()] or [
                (None, [pictures])
            ]
    return [Part("yolo", split, places[0], functools.partial(_read, file, places)) for split, places in splits]


def _names(file: Path | None, pictures: Path) -> tuple[Mapping[int, str], bool]:
    """The class names from the nearest file that has them, and whether rows end in key points."""
    for folder in (_label_folder(pictures), pictures, *_label_folder(pictures).absolute().parents[:2]):
        if (settings := file or _settings(folder)) and (names := (content := _content(settings)).get("names")):
            pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
            if isinstance(names, str) or not all(str(key).isdigit() and isinstance(name, str) for key, name in pairs):
                raise DaodError(f"{settings}: names must be a list of class names, or map numbers to them")
            return {int(key): name for key, name in pairs}, "kpt_shape" in content
        if found := [folder / name for name in NAME_FILES if (folder / name).is_file()]:
            return dict(enumerate(name for _, name in read_lines(found[0]))), False
    return {}, False


def _entries(place: Path, reading: Reading) -> Iterator[tuple[Entry, Path]]:
    if place.is_dir():
        yield from reading.paired(place, _label_files(place))
        return
    label_folder = functools.cache(_label_folder)
    for _, name in read_lines(place):
        image = place.parent / name.replace("\\", "/")
        entry = reading.add(Entry(image.stem, image, file := label_folder(image.parent) / f"{image.stem}.txt"))
        if reading.labels and file.is_file():
            yield entry, file


def _corners(values: list[float], key_points: bool) -> tuple[float, ...]:
    if len(values) in (4, 5) or (key_points and len(values) > 4):  # a fifth value is a confidence
        x, y, width, height = values[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"has {len(values)} numbers after its class, which is neither a box nor a polygon")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def _read(settings: Path | None, places: list[Path], reading: Reading) -> None:
    names, key_points = _names(settings, places[0]) if reading.labels else ({}, False)
    reading.category_ids |= {number: reading.label(name) for number, name in names.items()}
    for entry, file in (pair for place in places for pair in _entries(place, reading)):
        entry.relative = True
        with reading.noting(file):
            for number, line in read_lines(file):
                with reading.noting(f"{file}: line {number}"):
                    first, *values = numbers(line.split())
                    if not first.is_integer() or first < 0 or (names and first not in names):
                        raise ValueError(f"{first:g} is not the number of a class")
                    if max(corners := _corners(values, key_points)) > 2:
                        raise ValueError("has coordinates in pixels, and YOLO's are fractions of the image")
                    if not names:
                        reading.category_ids[int(first)] = reading.label(str(int(first)))
                    entry.rows.append((*corners, reading.category_ids[int(first)], Kind.OBJECT))
