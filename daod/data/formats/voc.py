"""Pascal VOC: one XML file per image, with one-based, inclusive pixel coordinates."""

import functools
from collections.abc import Sequence
from pathlib import Path

from daod.data import folders, images
from daod.data.dataset import Kind, name_key
from daod.data.label_files import numbers, read_lines, read_xml
from daod.data.reading import Entry, Part, Reading

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _folders(path: Path) -> tuple[Path, Path | None] | None:
    """Where the images are, and the XML files."""
    labels = folders.subfolder(path, "Annotations", "labels", "xmls") or path
    pictures = folders.subfolder(path, "JPEGImages", "images", "PNGImages") or path
    if next(folders.walk(labels, ".xml"), None) if labels != path else folders.files(path, ".xml"):
        return pictures, labels
    return (pictures, None) if pictures.name.lower() == "jpegimages" and pictures != path else None


def _lists(path: Path) -> dict[str, Path]:
    sets = folders.subfolder(path, "ImageSets")
    return (
        {file.stem.lower(): file for file in folders.files(folders.subfolder(sets, "Main") or sets, ".txt")}
        if sets
        else {}
    )


def part(path: Path, split: str | None = None, lists: Sequence[Path] = ()) -> Part:
    """The images of a VOC folder that `lists` name; without lists, all of them."""
    return Part(
        "voc", split, lists[0] if lists else path, functools.partial(_read, *(_folders(path) or (path, None)), lists)
    )


def find(path: Path, *, labelled: bool = True) -> list[Part]:
    if not (found := _folders(path)) or (labelled and not found[1]):
        return []
    lists = _lists(path)
    splits = ("trainval", "test") if {"trainval", "test"} <= lists.keys() else ("train", "val", "test")
    return [part(path, folders.split_of(name), [lists[name]]) for name in splits if name in lists] or [part(path)]


def _read(pictures: Path, labels: Path | None, lists: Sequence[Path], reading: Reading) -> None:
    label_files = folders.by_name(labels, ".xml")
    if not lists:
        for entry, file in reading.paired(pictures, label_files):
            _read_objects(entry, file, reading)
    image_files = folders.by_name(pictures if lists else None, *images.SUFFIXES)
    for listed in lists:
        for number, name in read_lines(listed):
            if (key := name_key(name)) not in image_files:
                reading.problems.append(f"{listed}: line {number}: the image {name} is not in {pictures}")
                continue
            entry = reading.add(Entry(name, image_files[key], label_files.get(key)))
            if reading.labels and entry.label_file:
                _read_objects(entry, entry.label_file, reading)


def _read_objects(entry: Entry, file: Path, reading: Reading) -> None:
    with reading.noting(file):
        root = read_xml(file)
        if root.tag != "annotation":
            raise ValueError(f"is not a VOC annotation: its root is <{root.tag}>")
        width, height = map(
            round, numbers((root.findtext(f"size/{side}") or "").strip() or 0 for side in ("width", "height"))
        )
        entry.size = (width, height) if width and height else None
        for number, found in enumerate(root.iterfind("object"), 1):
            with reading.noting(f"{file}: object {number}"):
                fields = {
                    tag: (found.findtext(tag) or "").strip() for tag in ("name", *(f"bndbox/{c}" for c in CORNERS))
                }
                if missing := [tag for tag, text in fields.items() if not text]:
                    raise KeyError(missing[0])
                name, *corners = fields.values()
                x1, y1, x2, y2 = numbers(corners)
                difficult = (found.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
                entry.rows.append(
                    (x1 - 1, y1 - 1, x2, y2, reading.label(name), Kind.DIFFICULT if difficult else Kind.OBJECT)
                )
