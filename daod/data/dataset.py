"""A data set in memory, whatever format it was read from."""

from __future__ import annotations

import dataclasses
import hashlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np

from daod.errors import DaodError

EVERY_CLASS = -1  # the label of a region that is ignored for all classes, such as KITTI's DontCare


class Kind(IntEnum):
    """How a box counts. Only an object is a training target or a miss."""

    OBJECT = 0
    DIFFICULT = 1  # one object; a detection that matches it is not counted
    CROWD = 2  # a region; a detection that lies mostly inside it is not counted


def class_key(name: str) -> str:
    """The form in which class names are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """An image and its boxes, in continuous zero-based corners of the upright image."""

    id: int | str
    path: Path
    width: int
    height: int
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    kinds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    areas: np.ndarray | None = None  # COCO's own, which its size ranges go by

    def relabelled(self, labels: np.ndarray, keep: np.ndarray) -> Sample:
        areas = None if self.areas is None else self.areas[keep]
        return Sample(self.id, self.path, self.width, self.height, self.boxes[keep], labels[keep], self.kinds[keep], areas)


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    format: str
    samples: Sequence[Sample]
    classes: tuple[str, ...] = ()
    category_ids: Mapping[int | str, int] = field(default_factory=dict)
    """The label of each of the file's own class ids."""
    problems: Sequence[str] = ()
    """What could not be read, each with its file."""

    def __len__(self) -> int:
        return len(self.samples)

    def counts(self) -> dict[str, int]:
        """Objects per class."""
        labels = np.concatenate([np.zeros(0, np.int64), *(s.labels[s.kinds == Kind.OBJECT] for s in self.samples)])
        return dict(zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=True))

    def with_classes(self, classes: Sequence[str] | None = None, rename: Mapping[str, str] | None = None) -> Dataset:
        """The same images, with labels that index `classes`. Names match in any case; other boxes are dropped."""
        new_names = {class_key(old): new for old, new in (rename or {}).items()}
        names = [new_names.get(class_key(name), name) for name in self.classes]
        unique = {class_key(name): name for name in reversed(names if classes is None else classes)}
        classes = list(dict.fromkeys(unique[class_key(name)] for name in (names if classes is None else classes)))
        position = {class_key(name): index for index, name in enumerate(classes)}
        dropped = -2
        table = np.array([*(position.get(class_key(name), dropped) for name in names), EVERY_CLASS])
        samples = [sample.relabelled(labels := table[sample.labels], labels != dropped) for sample in self.samples]
        ids = {own: int(table[label]) for own, label in self.category_ids.items()}
        return dataclasses.replace(self, samples=samples, classes=tuple(classes), category_ids=ids)

    def require_objects(self, found: Mapping[str, int]) -> None:
        """Raise if a class has no object. `found` is what the files hold, for the message."""
        missing = [name for name, count in self.counts().items() if not count]
        if missing or not self.classes:
            held = ", ".join(name for name, count in found.items() if count) or "no labelled object"
            lacks = f"has no box of class {', '.join(map(repr, missing))}" if missing else "needs labels"
            raise DaodError(f"{self.path}: {lacks}; it holds {held}")

    def unlabelled(self) -> Dataset:
        """The images alone, in an order that no label file has a say in."""
        ordered = sorted(self.samples, key=lambda sample: sample.path)
        return Dataset(self.path, "images", [Sample(i, s.path, s.width, s.height) for i, s in enumerate(ordered, 1)])

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any pixel, box or class, and not with where the files lie."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for sample in self.samples:
            for part in (sample.path.read_bytes(), sample.boxes.tobytes(), sample.labels.tobytes(), sample.kinds.tobytes()):
                digest.update(part)
        return digest.hexdigest()[:16]
