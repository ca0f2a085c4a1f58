"""Which crop of which image each step sees. It follows from the seed and the step, so a resumed run sees the same."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import PositiveInt

from daod.data import Dataset, Kind, Sample
from daod.data.geometry import box_sides
from daod.detector.settings import DetectorSettings, Fraction, PositiveFloats
from daod.loading.images import input_zoom, resized

OBJECT_PLACES = (0.2, 0.8)  # the part of a window's width and height in which its object's centre may lie
CLASS_EXPONENT = 0.25  # a class is drawn in proportion to this power of its number of objects
LEAST_SIDE = 4  # pixels
TOO_SMALL = 1.5  # times smaller than the smallest anchor; such objects are enlarged to as many times its size
MAX_ENLARGEMENT = 2.0  # times the usual image's zoom


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """How a stage's training images are drawn."""

    batch_size: PositiveInt
    """The number of images of each domain in a batch."""
    zooms: PositiveFloats = (1.0,)
    """One of these is drawn for each image, and multiplies the detector's `short_side`."""
    crop: tuple[PositiveInt, PositiveInt] | None = None
    """The width and height of the window that is cut from the resized image. A source's window holds an object."""
    class_balance: Fraction = 0.0
    """The share of the crops that are drawn by class, and not by image, so that rare classes are seen often."""
    random_crops: Fraction = 0.0
    """The share of the crops that lie anywhere in their image, and not around an object."""
    max_objects: PositiveInt | None = None
    """If given, a crop's objects beyond this number count as background."""


class Crop(NamedTuple):
    """A window of a resized, and perhaps flipped, image."""

    sample: int  # the image's place in its data set
    flipped: bool
    size: tuple[int, int]  # the image's width and height after resizing
    window: tuple[int, int, int, int]  # corners in the resized image, before it is flipped


def whole_image(index: int, sample: Sample, settings: DetectorSettings) -> Crop:
    """What a detector sees of an image at test time."""
    size = resized(sample.width, sample.height, settings.short_side, settings.long_side)
    return Crop(index, flipped=False, size=size, window=(0, 0, *size))


class ObjectsByRarity:
    """Draws a data set's objects so that rare classes come up far more often than their share."""

    def __init__(self, dataset: Dataset) -> None:
        boxes = dataset.boxes()
        objects = boxes.kinds == Kind.OBJECT
        labels = boxes.labels[objects]
        self.images = boxes.images[objects]
        self.corners = boxes.corners[objects]
        self.cumulative_weights = np.cumsum(np.bincount(labels)[labels] ** (CLASS_EXPONENT - 1))

    def __len__(self) -> int:
        return len(self.images)

    def draw(self, random: np.random.Generator) -> tuple[int, np.ndarray]:
        """An image's place in the data set, and the `[1, 4]` box of one of its objects."""
        row = np.searchsorted(self.cumulative_weights, random.random() * self.cumulative_weights[-1])
        return int(self.images[row]), self.corners[[row]]


def enlargement(sample: Sample, detector: DetectorSettings, settings: ImageSettings) -> float:
    """The further zoom of an image whose objects would be too small to learn from. For most images it is 1."""
    objects = sample.boxes[sample.kinds == Kind.OBJECT]
    if not (settings.crop and detector.image_size and len(objects)):
        return 1.0
    zoom = input_zoom(sample, detector)
    anchors_per_object = min(detector.rpn.anchor_sizes) / (zoom * np.median(box_sides(objects)))
    if anchors_per_object < TOO_SMALL:
        return 1.0
    return max(min(TOO_SMALL * anchors_per_object, MAX_ENLARGEMENT * detector.usual_zoom / zoom), 1.0)


def vanishing_objects(dataset: Dataset, detector: DetectorSettings, settings: ImageSettings) -> int:
    """How many objects resizing shrinks to a side of less than LEAST_SIDE."""
    count = 0
    for sample in dataset.samples:
        if (zoom := input_zoom(sample, detector) * enlargement(sample, detector, settings)) < 1:
            objects = sample.boxes[sample.kinds == Kind.OBJECT]
            count += int((zoom * (objects[:, 2:] - objects[:, :2]).min(1) < LEAST_SIDE).sum())
    return count


class CropSampler:
    """An endless series of crops of one data set. Apart from those drawn by class, an epoch shows each image once."""

    def __init__(
        self,
        dataset: Dataset,
        settings: ImageSettings,
        detector: DetectorSettings,
        seed: Sequence[int],
        guide: "CropSampler | None" = None,
    ) -> None:
        """With a `guide`, each window lies where the guide's does, so that its place does not give the domain away."""
        self.dataset = dataset
        self.settings = settings
        self.seed = tuple(seed)
        self.guide = guide
        self.crop_around(dataset, detector)

    def crop_around(self, boxed: Dataset, detector: DetectorSettings) -> None:
        """Resize as `detector` does, and cut windows around the objects of `boxed`, which has the same images."""
        self.boxed = boxed
        self.detector = detector
        self.by_rarity = ObjectsByRarity(boxed) if self.settings.class_balance else None

    def positions(self, batch: int) -> range:
        """The places in the series that make up the batch of this number."""
        return range(batch * self.settings.batch_size, (batch + 1) * self.settings.batch_size)

    def _sizes(self, sample: Sample) -> tuple[tuple[int, int], ...]:
        """The image's width and height at each zoom."""
        factor = enlargement(sample, self.detector, self.settings)
        sides = (factor * self.detector.short_side, factor * self.detector.long_side)
        return _zoomed_sizes(sample.width, sample.height, *sides, self.settings.zooms)

    def _image_and_objects(self, position: int) -> tuple[int, np.ndarray]:
        """Which image a crop is of, and the boxes of which it should hold one."""
        random = np.random.default_rng([*self.seed, 2, position])
        draw = random.random()
        if self.by_rarity and draw < self.settings.class_balance:
            return self.by_rarity.draw(random)
        epoch, place = divmod(position, len(self.dataset))
        index = int(_order(self.seed, epoch, len(self.dataset))[place])
        sample = self.boxed.samples[index]
        return index, sample.boxes[(sample.kinds == Kind.OBJECT) & (draw < 1 - self.settings.random_crops)]

    def crop(self, position: int) -> Crop:
        index, objects = self._image_and_objects(position)
        sample = self.boxed.samples[index]
        random = np.random.default_rng([*self.seed, 1, position])
        flipped = bool(random.integers(2))
        size = self._sizes(sample)[random.choice(len(self.settings.zooms))]
        extent = np.minimum(self.settings.crop or size, size)

        corner = random.uniform(0, size - extent + 1)
        if self.guide and self.boxed is self.dataset:
            other = self.guide.crop(position)
            room = np.subtract(other.size, other.window[2:]) + other.window[:2]
            corner = np.where(room > 0, (size - extent) * other.window[:2] / room.clip(1), corner)
        elif len(objects):
            centre = random.choice(objects).reshape(2, 2).mean(0) * size / (sample.width, sample.height)
            corner = centre - extent * random.uniform(*OBJECT_PLACES, 2)
        left, top = corner.clip(0, size - extent).astype(int).tolist()
        return Crop(index, flipped, size, (left, top, left + int(extent[0]), top + int(extent[1])))

    def crop_sizes(self) -> np.ndarray:
        """`[N, 2]`: the height and width of a crop of each image at each zoom."""
        sizes = np.array([self._sizes(sample) for sample in self.boxed.samples]).reshape(-1, 2)
        return np.minimum(sizes, self.settings.crop or sizes)[:, ::-1]


@functools.lru_cache(maxsize=1024)
def _zoomed_sizes(
    width: int, height: int, short_side: float, long_side: float, zooms: tuple[float, ...]
) -> tuple[tuple[int, int], ...]:
    return tuple(resized(width, height, max(round(zoom * short_side), 1), round(long_side)) for zoom in zooms)


@functools.lru_cache(maxsize=8)
def _order(seed: tuple[int, ...], epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([*seed, 0, epoch]).permutation(count)
