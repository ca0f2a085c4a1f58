"""A data set in memory, whatever format it was read from."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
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
DROPPED_CLASS = -2  # what `category_ids` gives for a class that was not asked for
OTHER_SPLITS = "of other splits"  # a key of `Dataset.left_out`
NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # what XML cannot hold


class Kind(IntEnum):
    """How a box counts. Only an object is a training target or a miss."""

    OBJECT = 0
    DIFFICULT = 1  # one object; a detection that matches it is not counted
    CROWD = 2  # a region; a detection that lies mostly inside it is not counted


def name_key(name: str) -> str:
    """The form in which the names of classes and files are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def class_name(name: str) -> str:
    """`name` without the space around it. Raises ValueError unless every label format can hold it."""
    if not name.strip():
        raise ValueError("a class has no name")
    if NOT_TEXT.search(name):
        raise ValueError(f"the class name {name!r} has a control character")
    return name.strip()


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
    areas: np.ndarray | None = None  # as a COCO file states them; they decide what is small, medium or large
    digest: str = ""  # of the image file's bytes
    scene: str | None = None  # shared by images that show the same thing, such as one street at three levels of fog
    proposals: np.ndarray | None = None  # `[N, 4]`, best first, which a detector takes in place of its own
    video: Path | None = None  # the video that `path` is a frame of; for `predict`, `path` is that video itself

    def keeping(self, keep: np.ndarray, labels: np.ndarray, kinds: np.ndarray) -> Sample:
        """A copy with these `labels` and `kinds`, and only the boxes where `keep` is true."""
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
    """Images with their boxes, and a record of what reading them found."""

    path: Path
    format: str
    samples: Sequence[Sample]
    classes: tuple[str, ...] = ()
    category_ids: Mapping[int | str, int] = field(default_factory=dict)
    """The label of each of the file's own class ids."""
    problems: Sequence[str] = ()
    """What could not be read, each with its file. `checked` refuses a set that has any."""
    warnings: Sequence[str] = ()
    """Faults that do not stop a command, such as a box without area, each with its file."""
    variant: Mapping[str, str] = field(default_factory=dict)
    """Choices made in reading it, such as the level of fog."""
    split: str | None = None
    """The splits that were read, if the set names any."""
    left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The files under `path` that were not used, by the reason."""
    corrections: Sequence[str] = ()
    """A publisher's known errors that were met, each with what was done about it."""
    unused_renames: Sequence[str] = ()
    """The old names of `--rename` that are no class of this set."""
    unscored_classes: Sequence[str] = ()
    """The classes whose boxes `for_testing` dropped."""
    video_frames: int = 0
    """How many frames a target's videos have, of which `samples` holds those that were kept."""

    def __len__(self) -> int:
        return len(self.samples)

    def boxes(self) -> Boxes:
        samples = [*self.samples, Sample(0, self.path, 0, 0)]  # the empty one sets the dtypes if there is no other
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
        table = np.array([*(position.get(name_key(name), DROPPED_CLASS) for name in names), EVERY_CLASS])
        samples = [s.keeping(table[s.labels] != DROPPED_CLASS, table[s.labels], s.kinds) for s in self.samples]
        ids = {own: int(table[label]) if label >= 0 else label for own, label in self.category_ids.items()}
        return dataclasses.replace(self, samples=samples, classes=tuple(classes), category_ids=ids)

    def without_regions(self, *, use_difficult: bool) -> Dataset:
        """Both papers' protocol: no crowd or DontCare regions, and difficult objects as targets in training."""
        samples = [
            s.keeping(s.kinds != Kind.CROWD, s.labels, np.zeros_like(s.kinds) if use_difficult else s.kinds)
            for s in self.samples
        ]
        return dataclasses.replace(self, samples=samples)

    def for_training(self, classes: Sequence[str] | None = None) -> Dataset:
        """The set, relabelled for `classes`, each of which must have a box. The default is all that have one."""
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
        """The set, relabelled for `classes`, at least one of which must have a box."""
        held = [name for name, count in self.counts().items() if count]
        wanted = set(map(name_key, classes))
        others = [name for name in held if name_key(name) not in wanted]
        if len(others) == len(held):
            raise DaodError(
                f"{self.path}: has no box of {', '.join(classes) or 'any class'} to score against; "
                f"it has {', '.join(held) or 'no labels'}"
            )
        return dataclasses.replace(self.with_classes(classes), unscored_classes=(*self.unscored_classes, *others))

    def unlabelled(self) -> Dataset:
        """The images without their labels, sorted by path, so that label files cannot affect the order."""
        # Frames come last, so that the order does not depend on where the cache lies.
        ordered = enumerate(sorted(self.samples, key=lambda sample: (sample.video is not None, sample.path)), 1)
        samples = [
            Sample(number, s.path, s.width, s.height, digest=s.digest, proposals=s.proposals, video=s.video)
            for number, s in ordered
        ]
        return dataclasses.replace(self, samples=samples, classes=(), category_ids={})

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images, boxes, classes and proposals. It does not depend on the files' paths."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for s in self.samples:
            digest.update(b"".join([s.digest.encode(), s.boxes.tobytes(), s.labels.tobytes(), s.kinds.tobytes()]))
            digest.update(b"" if s.proposals is None else s.proposals.tobytes())
        return digest.hexdigest()[:16]


def combined(datasets: Sequence[Dataset]) -> Dataset:
    """Several sets as one, in their order, with classes matched by name. A single set is returned as it is."""
    if len(datasets) == 1:
        return datasets[0]
    spellings = {name_key(name): name for dataset in reversed(datasets) for name in dataset.classes}
    classes = tuple(spellings[key] for key in sorted(spellings))
    samples = [sample for dataset in datasets for sample in dataset.with_classes(classes).samples]
    return Dataset(
        path=Path(" + ".join(str(dataset.path) for dataset in datasets)),  # for messages, which name every set
        format=" + ".join(dict.fromkeys(dataset.format for dataset in datasets)),
        samples=[dataclasses.replace(sample, id=number) for number, sample in enumerate(samples, 1)],
        classes=classes,
        category_ids={label + 1: label for label in range(len(classes))},
        problems=[line for dataset in datasets for line in dataset.problems],
        warnings=[line for dataset in datasets for line in dataset.warnings],
        variant={name: choice for dataset in datasets for name, choice in dataset.variant.items()},
        corrections=[line for dataset in datasets for line in dataset.corrections],
        unused_renames=unused_renames(datasets),
        video_frames=sum(dataset.video_frames for dataset in datasets),
    )


def unused_renames(datasets: Sequence[Dataset]) -> list[str]:
    """The old names of `--rename` that are a class of none of the sets."""
    names = dict.fromkeys(name for dataset in datasets for name in dataset.unused_renames)
    return [name for name in names if all(name in dataset.unused_renames for dataset in datasets)]


def median_size(dataset: Dataset) -> tuple[int, int]:
    """The median width and height of the images."""
    sizes = [(sample.width, sample.height) for sample in dataset.samples]
    width, height = np.percentile(sizes, 50, axis=0, method="nearest")
    return int(width), int(height)


def spread_places(total: int, count: int) -> list[int]:
    """At most `count` indices below `total`, evenly spaced from the first to the last."""
    return np.linspace(0, total - 1, min(count, total)).astype(int).tolist()


def spread_over(dataset: Dataset, count: int) -> Dataset:
    """At most `count` of the images, evenly spaced."""
    return dataclasses.replace(
        dataset, samples=[dataset.samples[place] for place in spread_places(len(dataset), count)]
    )


def relative_names(dataset: Dataset) -> list[Path]:
    """Each image's path below the folder that holds them all."""
    paths = [sample.path.absolute() for sample in dataset.samples]
    depth = len(Path(os.path.commonpath({path.parent for path in paths})).parts)
    return [Path(*path.parts[depth:]) for path in paths]
