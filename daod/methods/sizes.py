"""Image, crop and anchor sizes that suit a labelled data set."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daod.data import Dataset, Kind
from daod.data.dataset import median_size
from daod.data.geometry import box_sides

MAX_ZOOM = 2.0
MAX_ELONGATION = 4  # images up to this many times as long as they are wide keep the short side's length
CROP_MULTIPLE = 32
SMALLEST_ANCHOR = 0.9  # times the side of small objects


class Resolution(NamedTuple):
    """How finely a scale looks at its images, in pixels after resizing."""

    object_side: float  # what small objects should have
    least_short_side: int
    largest_object: int  # the side of large objects, which a crop must hold


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How many images a data set has, how large the median one is, and how large its objects would be in that one."""

    images: int
    width: int
    height: int
    small: float
    """The side of a square with the area of the object at the 10th percentile."""
    large: float
    """The same at the 97th."""
    ratios: tuple[float, ...]
    """Height over width, at the 10th, 50th and 90th percentile."""
    spread: float
    """How many times larger a class's large objects are than its small ones, for the class of a typical object."""

    @staticmethod
    def of(dataset: Dataset) -> "Sizes":
        images = np.array([(sample.width, sample.height) for sample in dataset.samples])
        boxes = dataset.boxes()
        width, height = median_size(dataset)
        objects = boxes.kinds == Kind.OBJECT
        extents = boxes.corners[objects, 2:] - boxes.corners[objects, :2]
        sides = box_sides(boxes.corners[objects]) * min(width, height) / images.min(1)[boxes.images[objects]]
        small, large = np.percentile(sides, [10, 97]).round(1).tolist()
        ratios = np.percentile(extents[:, 1] / extents[:, 0], [10, 50, 90]).clip(0.1, 10).round(2)
        labels = boxes.labels[objects]
        classes, counts = np.unique(labels, return_counts=True)
        log_spreads = [np.ptp(np.percentile(np.log(sides[labels == label]), [10, 90])) for label in classes]
        return Sizes(
            images=len(dataset),
            width=width,
            height=height,
            small=max(small, 1),
            large=max(large, 1),
            ratios=tuple(ratios.tolist()),
            spread=round(math.exp(np.average(log_spreads, weights=counts)), 2),
        )

    def zoom(self, resolution: Resolution) -> float:
        """The factor that gives small objects and the image their least sides, as far as large objects allow."""
        wanted = max(resolution.object_side / self.small, resolution.least_short_side / min(self.width, self.height))
        return min(wanted, MAX_ZOOM, resolution.largest_object / self.large)

    def sides(self, zoom: float) -> tuple[int, int]:
        """The short side, and the limit of the long one."""
        short, long = (max(round(zoom * side), 1) for side in sorted((self.width, self.height)))
        return short, max(long, MAX_ELONGATION * short)

    def anchors(self, zoom: float, count: int) -> tuple[float, ...]:
        return tuple(
            (zoom * np.geomspace(SMALLEST_ANCHOR * self.small, max(self.large, 2 * self.small), count))
            .round(1)
            .tolist()
        )

    def crop(self, zoom: float, pixels: int) -> tuple[int, int]:
        """A window of the image's shape with about `pixels`, or as many more as large objects need."""
        shrink = math.sqrt(pixels / (self.width * self.height))
        sides = (max(shrink * side, 0.8 * zoom * self.large) for side in (self.width, self.height))
        width, height = (max(round(side / CROP_MULTIPLE), 1) * CROP_MULTIPLE for side in sides)
        return width, height


TYPICAL = Sizes(images=3000, width=1280, height=720, small=24, large=240, ratios=(0.5, 1.0, 2.0), spread=5)
"""What stands in where no data is named."""


def most_objects(dataset: Dataset) -> int:
    """The number of objects in the most crowded image."""
    return max(int((sample.kinds == Kind.OBJECT).sum()) for sample in dataset.samples)
