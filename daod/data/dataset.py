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
from typing import NamedTuple

import numpy as np

from daod.errors import DaodError

EVERY_CLASS = -1  # the label of a region that is ignored for all classes, such as KITTI's DontCare


class Kind(IntEnum):
    """How a box counts. Only an object is a training target or a miss."""

    OBJECT = 0
    DIFFICULT = 1  # one object; a detection that matches it is not counted
    CROWD = 2  # a region; a detection that lies mostly inside it is not counted


def name_key(name: str) -> str:
    """The form in which the names of classes and files are compared."""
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
    digest: str = ""  # of the image file's bytes
    scene: str | None = None  # shared by images that show the same thing, such as one street at three levels of fog
    proposals: np.ndarray | None = None  # `[N, 4]`, best first, which a detector takes in place of its own

    def keeping(self, keep: np.ndarray, labels: np.ndarray, kinds: np.ndarray) -> Sample:
        areas = None if self.areas is None else self.areas[keep]
        return dataclasses.replace(self, boxes=self.boxes[keep], labels=labels[keep], kinds=kinds[keep], areas=areas)


class Boxes(NamedTuple):
    """The boxes of all of a set's images, one row each."""

    images: np.ndarray
    corners: np.ndarray
    labels: np.ndarray
    kinds: np.ndarray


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
    dropped: Sequence[str] = ()
    """Boxes without area that were left out, each with its file."""
    variant: Mapping[str, str] = field(default_factory=dict)
    """Choices made in reading it, such as the level of fog."""

    def __len__(self) -> int:
        return len(self.samples)

    def boxes(self) -> Boxes:
        samples = [*self.samples, Sample(0, self.path, 0, 0)]  # the empty one gives the types
        images = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
        return Boxes(images, *map(np.concatenate, zip(*((s.boxes, s.labels, s.kinds) for s in samples), strict=True)))

    def counts(self) -> dict[str, int]:
        """Objects per class."""
        boxes = self.boxes()
        labels = boxes.labels[boxes.kinds == Kind.OBJECT]
        return dict(zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=True))

    def with_classes(self, classes: Sequence[str] | None = None, rename: Mapping[str, str] | None = None) -> Dataset:
        """The same images, with labels that index `classes`. Names match in any case; other boxes are dropped."""
        new_names = {name_key(old): new for old, new in (rename or {}).items()}
        names = [new_names.get(name_key(name), name) for name in self.classes]
        unique = {name_key(name): name for name in reversed(names if classes is None else classes)}
        classes = list(dict.fromkeys(unique[name_key(name)] for name in (names if classes is None else classes)))
        position = {name_key(name): index for index, name in enumerate(classes)}
        dropped = -2
        table = np.array([*(position.get(name_key(name), dropped) for name in names), EVERY_CLASS])
        samples = [s.keeping(table[s.labels] != dropped, table[s.labels], s.kinds) for s in self.samples]
        ids = {own: int(table[label]) for own, label in self.category_ids.items()}
        return dataclasses.replace(self, samples=samples, classes=tuple(classes), category_ids=ids)

    def without_regions(self, *, use_difficult: bool) -> Dataset:
        """Both papers' protocol: no crowd or DontCare regions, and difficult objects as targets in training."""
        samples = [
            s.keeping(s.kinds != Kind.CROWD, s.labels, np.zeros_like(s.kinds) if use_difficult else s.kinds)
            for s in self.samples
        ]
        return dataclasses.replace(self, samples=samples)

    def for_training(self, classes: Sequence[str] | None = None) -> Dataset:
        """With labels for `classes`, each of which must have a box; by default, for all classes that have one."""
        held = [name for name, count in self.counts().items() if count]
        if not held:
            raise DaodError(f"{self.path}: has no labelled box to learn from")
        chosen = self.with_classes(classes or held)
        if missing := [name for name, count in chosen.counts().items() if not count]:
            raise DaodError(
                f"{self.path}: has no box of class {', '.join(map(repr, missing))}; it has {', '.join(held)}"
            )
        return chosen

    def for_testing(self, classes: Sequence[str]) -> Dataset:
        """With labels for `classes`, at least one of which must have a box."""
        chosen = self.with_classes(classes)
        if not any(chosen.counts().values()):
            held = ", ".join(name for name, count in self.counts().items() if count) or "no labels"
            wanted = ", ".join(classes) or "any class"
            raise DaodError(f"{self.path}: has no box of {wanted} to score against; it has {held}")
        return chosen

    def unlabelled(self) -> Dataset:
        """The images alone, in an order that no label file has a say in."""
        ordered = enumerate(sorted(self.samples, key=lambda sample: sample.path), 1)
        samples = [
            Sample(number, s.path, s.width, s.height, digest=s.digest, proposals=s.proposals) for number, s in ordered
        ]
        return Dataset(self.path, self.format, samples, variant=self.variant)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any pixel, box or class, and not with where the files lie."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for s in self.samples:
            digest.update(b"".join([s.digest.encode(), s.boxes.tobytes(), s.labels.tobytes(), s.kinds.tobytes()]))
            digest.update(b"" if s.proposals is None else s.proposals.tobytes())
        return digest.hexdigest()[:16]
