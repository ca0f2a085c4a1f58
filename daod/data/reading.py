"""What every format's reader writes into, and the checks that make a `Dataset` of it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from daod.data import folders, images
from daod.data.dataset import EVERY_CLASS, Dataset, Sample, name_key
from daod.data.file_cache import cached_map
from daod.errors import DaodError


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How data sets are read."""

    rename: tuple[str, ...] = ()
    """Class names to change, as OLD=NEW: for instance vehicle=car."""
    fog: Literal["0.005", "0.01", "0.02", "all"] = "all"
    """The level of Foggy Cityscapes."""
    cityscapes_boxes: Literal["masks", "polygons"] = "masks"
    """Masks give the visible part of an object; polygons can include hidden parts."""

    def renamed(self) -> dict[str, str]:
        pairs = [pair.partition("=") for pair in self.rename]
        if bad := [given for given, (old, _, new) in zip(self.rename, pairs, strict=True) if not (old and new)]:
            raise DaodError(f"--rename takes OLD=NEW, not {bad[0]!r}")
        return {old: new for old, _, new in pairs}


@dataclass(slots=True)
class Entry:
    """An image as its label file describes it."""

    id: int | str
    image: Path
    label_file: Path | None = None
    size: tuple[int, int] | None = None
    rows: list[Sequence[float]] = field(default_factory=list)
    """Each is x1, y1, x2, y2, label, kind."""
    areas: list[float] | None = None
    """Only COCO has them, and only its boxes are kept past the image's border, as pycocotools keeps them."""
    relative: bool = False
    """Whether the corners are fractions of the image's size."""
    scene: str | None = None
    absent: bool = False
    """Whether there is no image file to open."""


@dataclass
class Reading:
    options: ReadOptions
    labels: bool
    """If false, readers list the images and take in no box."""
    pixels: bool
    """If false, an image file is only opened where no label file states its size."""
    entries: dict[Path, Entry] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    category_ids: dict[int | str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    variant: dict[str, str] = field(default_factory=dict)
    _labels: dict[str, int] = field(default_factory=dict)

    def label(self, name: str) -> int:
        if not name.strip():
            raise ValueError("a class has no name")
        label = self._labels.setdefault(name_key(name), len(self.classes))
        if label == len(self.classes):
            self.classes.append(name.strip())
        return label

    def add(self, entry: Entry) -> Entry:
        self.entries[entry.image] = entry
        return entry

    @contextmanager
    def noting(self, place: object) -> Iterator[None]:
        """Record a failure at `place` as a problem, and go on."""
        try:
            yield
        except DaodError as error:
            self.problems.append(str(error))
        except KeyError as error:
            self.problems.append(f"{place}: lacks {error}")
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            self.problems.append(f"{place}: {error}")

    def paired(self, image_folder: Path, label_files: Mapping[str, Path]) -> Iterator[tuple[Entry, Path]]:
        """Add each image, and yield those with a label file of their name. A label file left over is a problem."""
        unused = dict(label_files) if self.labels else {}
        for name, image in folders.walk(image_folder, *images.SUFFIXES):
            entry = self.add(Entry(name, image, label_files.get(key := name_key(name))))
            unused.pop(key, None)
            if self.labels and entry.label_file:
                yield entry, entry.label_file
        self.problems += [f"{path}: has no image in {image_folder}" for path in unused.values()]

    def _examined(self) -> Iterator[tuple[Entry, int, int, str]]:
        """Each image's size and digest. One that is not read has its stated size, if any, and no digest."""
        present = [entry for entry in self.entries.values() if not entry.absent]
        wanted = [entry.image for entry in present if self.pixels or not entry.size]
        results = dict(zip(wanted, cached_map(images.examine, wanted, "Checking images"), strict=True))
        for entry in self.entries.values():
            if isinstance(result := results.get(entry.image), DaodError):
                self.problems.append(str(result))
            width, height, digest = result if isinstance(result, list | tuple) else (*(entry.size or (0, 0)), "")
            if entry.size and entry.size != (width, height):
                self.problems.append(
                    f"{entry.label_file}: states {entry.size[0]}×{entry.size[1]} for {entry.image.name}, "
                    f"which is {width}×{height} when upright"
                )
            yield entry, width, height, digest

    def dataset(self, path: Path, format_name: str) -> Dataset:
        found = list(self._examined())
        entries = [entry for entry, *_ in found]
        owner = np.repeat(np.arange(len(found)), [len(entry.rows) for entry in entries])
        values = itertools.chain.from_iterable(itertools.chain.from_iterable(entry.rows for entry in entries))
        rows = np.fromiter(values, float, 6 * len(owner)).reshape(-1, 6)
        facts = np.array([(w, h, w, h, e.relative, e.areas is not None) for e, w, h, _ in found], float).reshape(-1, 6)[
            owner
        ]
        stated = np.where(facts[:, 4:5], rows[:, :4] * facts[:, :4].clip(1), rows[:, :4])
        clipped = stated.clip(0, np.where(facts[:, :4] > 0, facts[:, :4], np.inf))
        keep = (clipped[:, 2:] > clipped[:, :2]).all(1)
        dropped = [
            f"{entries[i].label_file}: the box {box.round(2).tolist()} has no area in {entries[i].image.name}; left out"
            for i, box in zip(owner[~keep], stated[~keep], strict=True)
        ]
        boxes = np.where(facts[:, 5:], stated, clipped)[keep]
        areas = np.array([area for entry in entries for area in entry.areas or ()])
        areas = areas[keep] if len(areas) == len(rows) else (boxes[:, 2:] - boxes[:, :2]).prod(1)

        # Labels follow the names' order, and so not the order in which files happen to mention them.
        order = sorted(range(len(self.classes)), key=lambda label: name_key(self.classes[label]))
        rank = np.append(np.argsort(order), EVERY_CLASS).astype(np.int64)
        labels, kinds = rank[rows[keep, 4].astype(int)], rows[keep, 5].astype(np.uint8)
        bounds = np.searchsorted(owner[keep], np.arange(len(found) + 1)).tolist()
        samples = [
            Sample(e.id, e.image, width, height, boxes[a:b], labels[a:b], kinds[a:b], areas[a:b], digest, e.scene)
            for (e, width, height, digest), (a, b) in zip(found, itertools.pairwise(bounds), strict=True)
        ]
        ids = {own: int(rank[label]) for own, label in self.category_ids.items()} or {
            n + 1: n for n in range(len(order))
        }
        classes = tuple(self.classes[label] for label in order)
        return Dataset(
            path, format_name, samples, classes, ids, list(dict.fromkeys(self.problems)), dropped, self.variant
        )


class Part(NamedTuple):
    """One split that a format found at a path."""

    format: str
    split: str | None
    place: Path
    read: Callable[[Reading], None]
