"""Image, crop and anchor sizes that suit a labelled data set."""

import math
from dataclasses import dataclass

import numpy as np

from daod.data import Dataset, Kind

MAX_ZOOM = 2.0
MAX_ELONGATION = 4  # images up to this many times as long as they are wide keep the short side's length
CROP_MULTIPLE = 32


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of the median image, and of the objects as they would lie in it."""

    width: int
    height: int
    small: float
    """The side of a square with the area of the object at the 10th percentile."""
    large: float
    """The same at the 97th."""
    ratios: tuple[float, ...]
    """Height over width, at the 10th, 50th and 90th percentile."""

    @staticmethod
    def of(dataset: Dataset) -> "Sizes":
        images, boxes = np.array([(sample.width, sample.height) for sample in dataset.samples]), dataset.boxes()
        width, height = np.percentile(images, 50, axis=0, method="nearest").tolist()
        objects = boxes.kinds == Kind.OBJECT
        extents = boxes.corners[objects, 2:] - boxes.corners[objects, :2]
        sides = np.sqrt(extents.prod(1)) * min(width, height) / images.min(1)[boxes.images[objects]]
        small, large = np.percentile(sides, [10, 97]).round(1).tolist()
        ratios = np.percentile(extents[:, 1] / extents[:, 0], [10, 50, 90]).clip(0.1, 10).round(2)
        return Sizes(
            width=width, height=height, small=max(small, 1), large=max(large, 1), ratios=tuple(ratios.tolist())
        )

    def zoom(self, object_side: int, short_side: int, pixels: int) -> float:
        """The factor that gives small objects and the image at least these sides, as far as `pixels` allows."""
        wanted = max(object_side / self.small, short_side / min(self.width, self.height))
        return min(wanted, MAX_ZOOM, math.sqrt(pixels / (self.width * self.height)))

    def sides(self, zoom: float) -> tuple[int, int]:
        """The short side, and the limit of the long one."""
        short, long = (max(round(zoom * side), 1) for side in sorted((self.width, self.height)))
        return short, max(long, MAX_ELONGATION * short)

    def anchors(self, zoom: float, count: int) -> tuple[float, ...]:
        return tuple((zoom * np.geomspace(0.9 * self.small, max(self.large, 2 * self.small), count)).round(1).tolist())

    def crop(self, zoom: float, pixels: int) -> tuple[int, int]:
        """A window of the image's shape with about `pixels`, or as many more as large objects need."""
        shrink = math.sqrt(pixels / (self.width * self.height))
        sides = (max(shrink * side, 0.8 * zoom * self.large) for side in (self.width, self.height))
        width, height = (max(round(side / CROP_MULTIPLE), 1) * CROP_MULTIPLE for side in sides)
        return width, height
