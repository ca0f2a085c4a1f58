"""KITTI's object labels: one text file per image, with the zero-based corners in columns five to eight."""

import functools
from pathlib import Path

from daod.data import folders
from daod.data.dataset import EVERY_CLASS, Kind
from daod.data.label_files import numbers, read_lines
from daod.data.reading import Part, Reading


def part(pictures: Path, labels: Path | None) -> Part:
    return Part("kitti", None, pictures, functools.partial(_read, pictures, labels))


def find(path: Path) -> list[Part]:
    # The publisher's `testing` folder has no labels, so `training` stands for the whole download.
    for root in filter(None, (path, folders.subfolder(path, "training"))):
        if pictures := folders.subfolder(root, "image_2"):
            return [part(pictures, folders.subfolder(root, "label_2"))]
    return []


def _read(pictures: Path, labels: Path | None, reading: Reading) -> None:
    for entry, file in reading.paired(pictures, folders.by_name(labels, ".txt")):
        with reading.noting(file):
            for number, line in read_lines(file):
                with reading.noting(f"{file}: line {number}"):
                    name, *fields = line.split()
                    if len(values := numbers(fields)) < 7:
                        raise ValueError(f"has {len(values) + 1} columns, and a KITTI row has 15")
                    region = name.lower() == "dontcare"
                    kind = (EVERY_CLASS, Kind.CROWD) if region else (reading.label(name), Kind.OBJECT)
                    entry.rows.append((*values[3:7], *kind))
