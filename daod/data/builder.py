"""What every format's reader writes into, and the checks that make a `Dataset` of it."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from daod.data.checks import counted
from daod.data.dataset import EVERY_CLASS, Dataset, Sample, class_name, name_key
from daod.data.file_cache import cached_map
from daod.data.images import ImageFacts, examine
from daod.data.inventory import name
from daod.data.options import ReadOptions
from daod.errors import DaodError

LARGEST_FRACTION = 2  # a box in fractions of its image can pass the border, but not by more than the image's size


@dataclass(slots=True)
class ImageRecord:
    """An image as its label file describes it."""

    id: int | str
    image: str
    label_file: str | None = None
    size: tuple[int, int] | None = None
    """The width and height that the label file states."""
    rows: list[Sequence[float]] = field(default_factory=list)
    """Each is x1, y1, x2, y2, label, kind."""
    areas: list[float] | None = None
    """Each box's area, which only COCO states. If it is set, boxes are not clipped to the image, as in pycocotools."""
    relative: bool = False
    """Whether the corners are fractions of the image's size."""
    scene: str | None = None
    absent: bool = False
    """Whether there is no image file to open."""

    def state_size(self, width: object, height: object) -> None:
        """Record the size that the label file states. Tools write zeros, or nothing, for an unknown size."""
        sides = [round(float(str(side or "").strip() or 0)) for side in (width, height)]
        self.size = (sides[0], sides[1]) if all(sides) else None


@dataclass(slots=True)
class FaultRecorder:
    """Records the error that a faulty label raises as a problem.

    It is entered once for every box, and a class costs less than a `contextmanager` generator.
    """

    problems: list[str]
    place: object

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            return False
        if isinstance(error, DaodError):
            self.problems.append(str(error))
        elif isinstance(error, KeyError):
            self.problems.append(f"{self.place}: lacks {error}")
        elif isinstance(error, ValueError | TypeError | AttributeError | OverflowError | IndexError):
            self.problems.append(f"{self.place}: {error}")
        else:
            return False
        return True


@dataclass
class DatasetBuilder:
    """Collects images, boxes and classes. A fault is recorded, and reading goes on, so that all show at once."""

    options: ReadOptions
    labels: bool = True
    """If false, readers list the images and take in no box."""
    pixels: bool = True
    """If false, an image file is only opened where no label file states its size."""
    records: dict[str, ImageRecord] = field(default_factory=dict)
    """By the image's path."""
    classes: list[str] = field(default_factory=list)
    category_ids: dict[int | str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    variant: dict[str, str] = field(default_factory=dict)
    used_files: set[str] = field(default_factory=set)
    """Files that were read and that no record names, such as lists of images or of classes."""
    _labels: dict[str, int] = field(default_factory=dict)
    _repeated: list[str] = field(default_factory=list)

    def label(self, given: object) -> int:
        """The number of the class with the name `given`, which is added if it is new."""
        name = "" if given is None else str(given)
        key = name_key(name)
        if key not in self._labels:
            self.classes.append(class_name(name))
            self._labels[key] = len(self._labels)
        return self._labels[key]

    def add(self, record: ImageRecord) -> ImageRecord:
        if record.image in self.records:
            self._repeated.append(record.image)
        self.records[record.image] = record
        return record

    def add_listed(self, id: int | str, written: str, image: str | None, label_file: str) -> ImageRecord:
        """Add an image that a set's label file names as `written`. `image` is its path, or None if it was not found."""
        earlier = self.records.get(image or "")
        if image and not (earlier and earlier.label_file == label_file):
            return self.add(ImageRecord(id, image, label_file))
        if self.pixels:
            self.problems.append(f"{label_file}: the image {written} is {'listed twice' if image else 'absent'}")
        stand_in = f"{label_file}/{len(self.records)}/" + written.replace("\\", "/")
        return self.add(ImageRecord(id, stand_in, label_file, absent=True))

    def recording_faults(self, place: object) -> FaultRecorder:
        """A context that records a failure at `place` as a problem, and goes on."""
        return FaultRecorder(self.problems, place)

    def _examine_images(self) -> dict[str, ImageFacts]:
        """Open the images that need it, and return their facts. An unreadable one is recorded as a problem."""
        records = self.records.values()
        wanted = [record.image for record in records if not record.absent and (self.pixels or not record.size)]
        results = dict(zip(wanted, cached_map(examine, wanted, "Checking images"), strict=True))
        self.problems += [str(result) for result in results.values() if isinstance(result, DaodError)]
        return {image: ImageFacts(*result) for image, result in results.items() if not isinstance(result, DaodError)}

    def _checked_facts(self) -> list[ImageFacts]:
        """Each record's image facts, checked against its stated size. An unopened image has that size and no digest."""
        examined = self._examine_images()
        found = []
        for record in self.records.values():
            facts = examined.get(record.image) or ImageFacts(*(record.size or (0, 0)))
            if record.size and record.size != (facts.width, facts.height):
                self.problems.append(
                    f"{record.label_file}: states {record.size[0]}×{record.size[1]} for {name(record.image)}, "
                    f"which is {facts.width}×{facts.height} when upright"
                )
            if facts.several_frames:
                self.warnings.append(f"{record.image}: has several frames, of which the first is used")
            found.append(facts)
        return found

    def _refuse_fractions(self) -> None:
        """Where a format counts in pixels, boxes that all lie in the first pixel were written as fractions."""
        in_pixels = [record for record in self.records.values() if record.rows and not record.relative]
        if in_pixels and all(max(row[:4]) <= LARGEST_FRACTION for record in in_pixels for row in record.rows):
            self.problems.append(
                f"{in_pixels[0].label_file}: every box of the set is normalised to 0 to 1, and this format's boxes "
                "are in pixels; multiply them by the image's width and height"
            )

    def _boxes(self, owner: np.ndarray, corners: np.ndarray, facts: list[ImageFacts]) -> tuple[np.ndarray, np.ndarray]:
        """Each box in pixels, and whether it has any area inside its image. `owner` holds each box's image index."""
        records = list(self.records.values())
        sizes = np.array([(image.width, image.height) * 2 for image in facts], float).reshape(-1, 4)[owner]
        relative = np.array([record.relative for record in records], bool)[owner, None]
        unclipped = np.array([record.areas is not None for record in records], bool)[owner, None]
        stated = np.where(relative, corners * sizes.clip(1), corners)
        clipped = stated.clip(0, np.where(sizes > 0, sizes, np.inf))
        keep = (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])
        for index, box in zip(owner[~keep], stated[~keep].round(2).tolist(), strict=True):
            record = records[index]
            self.warnings.append(f"{record.label_file}: the box {box} has no area in {name(record.image)}; left out")
        return np.where(unclipped, stated, clipped), keep

    def _samples(self, final_labels: np.ndarray) -> list[Sample]:
        records = list(self.records.values())
        facts = self._checked_facts()
        owner = np.repeat(np.arange(len(records)), [len(record.rows) for record in records])
        values = itertools.chain.from_iterable(row for record in records for row in record.rows)
        rows = np.fromiter(values, float, 6 * len(owner)).reshape(-1, 6)
        boxes, keep = self._boxes(owner, rows[:, :4], facts)
        areas = np.array([area for record in records for area in record.areas or ()])
        if len(areas) != len(rows):
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        boxes, areas = boxes[keep], areas[keep]
        labels = final_labels[rows[keep, 4].astype(int)]
        kinds = rows[keep, 5].astype(np.uint8)
        bounds = np.searchsorted(owner[keep], np.arange(len(records) + 1)).tolist()
        return [
            Sample(
                id=record.id,
                path=Path(record.image),
                width=image.width,
                height=image.height,
                boxes=boxes[start:stop],
                labels=labels[start:stop],
                kinds=kinds[start:stop],
                areas=areas[start:stop],
                digest=image.digest,
                scene=record.scene,
            )
            for record, image, (start, stop) in zip(records, facts, itertools.pairwise(bounds), strict=True)
        ]

    def build(self, path: Path, format_name: str) -> Dataset:
        self._refuse_fractions()
        if self._repeated:
            count = counted(len(set(self._repeated)), "image")
            self.warnings.append(f"{path}: names {count} more than once, such as {self._repeated[0]}; each counts once")
        # Classes are numbered alphabetically, so that the order in which the files mention them does not matter.
        order = sorted(range(len(self.classes)), key=lambda label: name_key(self.classes[label]))
        final_labels = np.append(np.argsort(order), EVERY_CLASS).astype(np.int64)
        samples = self._samples(final_labels)
        own_ids = {own: int(final_labels[label]) for own, label in self.category_ids.items()}
        return Dataset(
            path=path,
            format=format_name,
            samples=samples,
            classes=tuple(self.classes[label] for label in order),
            category_ids=own_ids or {label + 1: label for label in range(len(order))},
            problems=list(dict.fromkeys(self.problems)),
            warnings=list(dict.fromkeys(self.warnings)),
            variant=self.variant,
        )


@dataclass(frozen=True, eq=False)
class Subset:
    """One split of a data set, which has been found and not yet read."""

    format: str
    split: str | None
    place: str
    """The file or folder by which a user can name it."""
    read: Callable[[DatasetBuilder], None]
    files: Collection[str] | None = None
    """Its images and label files. None if they are only known once its label file has been parsed."""
    declared: bool = False
    """Whether the set's own index gives the split, and not just a folder's name."""
    absent: bool = False
    """Whether the index names it and none of it is there."""
