"""What each step sees of a data set. It follows from the seed and the step alone, so a resumed run sees the same."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from daod.data.dataset import Dataset, Kind, Sample
from daod.data.images import read_image
from daod.detector.boxes import Objects
from daod.detector.faster_rcnn import FasterRcnn, Pass
from daod.detector.inputs import as_tensor, resized
from daod.detector.settings import DetectorSettings

MIN_VISIBLE = 0.4  # a box with less of its area left in a crop is ignored


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    batch: int
    """Images per domain and step."""
    short_sides: tuple[int, ...]
    """One is drawn for each view."""
    long_side: int
    crop: tuple[int, int] | None = None
    """Width and height of a window, around a random source object. A target's lies where the source's does."""
    max_objects: int | None = None
    """If given, a view's other objects count as background."""


class View(NamedTuple):
    sample: int
    flipped: bool
    size: tuple[int, int]  # width and height after resizing
    window: tuple[int, int, int, int]  # corners, in the resized image before it is flipped


class Example(NamedTuple):
    image: Tensor
    objects: Objects
    uncropped: Tensor  # stays on the CPU
    proposals: Tensor | None  # those that came with the image

    def to(self, device: torch.device) -> "Example":
        proposals = None if self.proposals is None else self.proposals.to(device)
        return Example(self.image.to(device), self.objects.to(device), self.uncropped, proposals)


def start_pass(detector: FasterRcnn, examples: Sequence[Example]) -> Pass:
    given = [example.proposals for example in examples if example.proposals is not None]
    return Pass(detector, [example.image for example in examples], given=given)


def whole_view(index: int, sample: Sample, settings: DetectorSettings) -> View:
    """What a detector sees of an image at test time."""
    size = resized(sample.width, sample.height, settings.short_side, settings.long_side)
    return View(index, False, size, (0, 0, *size))


def _in_view(corners: np.ndarray, sample: Sample, view: View) -> tuple[Tensor, np.ndarray]:
    """The image's boxes in the view's pixels, and the part of each that is left; 0 for less than a pixel."""
    left, top, right, bottom = view.window
    whole = corners * np.tile(np.divide(view.size, (sample.width, sample.height)), 2) - (left, top, left, top)
    boxes = whole.clip(0, (right - left, bottom - top) * 2)
    if view.flipped:
        boxes[:, [0, 2]] = right - left - boxes[:, [2, 0]]
    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    return torch.from_numpy(boxes).float(), (sides.min(1) >= 1) * sides.prod(1) / whole_sides.prod(1).clip(1e-9)


def render(sample: Sample, view: View, max_objects: int | None = None) -> Example:
    left, top, right, bottom = view.window
    uncropped = as_tensor(read_image(sample.path), view.size)
    image = uncropped[:, top:bottom, left:right]
    boxes, visible = _in_view(sample.boxes, sample, view)
    counts = (sample.kinds == Kind.OBJECT) & (visible >= MIN_VISIBLE)
    ignored = boxes[(visible > 0) & ~counts]
    if max_objects is not None:
        counts[np.random.default_rng(view.window).permutation(np.flatnonzero(counts))[max_objects:]] = False
    proposals = None
    if sample.proposals is not None:
        given, visible = _in_view(sample.proposals, sample, view)
        proposals = given[torch.from_numpy(visible > 0)]
    objects = Objects(boxes[counts], torch.from_numpy(sample.labels[counts]), ignored)
    return Example(image.flip(2) if view.flipped else image, objects, uncropped, proposals)


class Feed:
    """An endless, shuffled series of views of one data set. Threads decode the coming batches' images."""

    def __init__(
        self,
        dataset: Dataset,
        settings: ViewSettings,
        seed: Sequence[int],
        pool: ThreadPoolExecutor,
        guide: "Feed | None" = None,
    ) -> None:
        """With a `guide`, windows lie where its own do, so that their place does not give the domain away."""
        self.dataset, self.settings, self.seed, self.pool, self.guide = dataset, settings, tuple(seed), pool, guide
        self._coming: dict[int, list[Future[Example]]] = {}

    def view(self, position: int) -> View:
        epoch, place = divmod(position, len(self.dataset))
        index = int(_order(self.seed, epoch, len(self.dataset))[place])
        sample, random = self.dataset.samples[index], np.random.default_rng([*self.seed, 1, position])
        flipped, short_side = bool(random.integers(2)), int(random.choice(self.settings.short_sides))
        size = resized(sample.width, sample.height, short_side, self.settings.long_side)
        extent = np.minimum(self.settings.crop or size, size)
        corner = random.uniform(0, size - extent + 1)
        if self.guide:
            other = self.guide.view(position)
            room = np.subtract(other.size, other.window[2:]) + other.window[:2]
            corner = np.where(room > 0, (size - extent) * other.window[:2] / room.clip(1), corner)
        elif len(objects := sample.boxes[sample.kinds == Kind.OBJECT]):
            centre = random.choice(objects).reshape(2, 2).mean(0) * size / (sample.width, sample.height)
            corner = centre - extent * random.uniform(0.2, 0.8, 2)
        left, top = corner.clip(0, size - extent).astype(int).tolist()
        return View(index, flipped, size, (left, top, left + int(extent[0]), top + int(extent[1])))

    def views(self, batch: int) -> list[View]:
        return [self.view(batch * self.settings.batch + slot) for slot in range(self.settings.batch)]

    def _submit(self, batch: int) -> list[Future[Example]]:
        samples, limit = self.dataset.samples, self.settings.max_objects
        return [self.pool.submit(render, samples[view.sample], view, limit) for view in self.views(batch)]

    def examples(self, batch: int, coming: Sequence[int], device: torch.device) -> list[Example]:
        self._coming = {number: self._coming.get(number) or self._submit(number) for number in (batch, *coming)}
        return [future.result().to(device) for future in self._coming[batch]]


@functools.lru_cache(maxsize=8)
def _order(seed: tuple[int, ...], epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([*seed, 0, epoch]).permutation(count)
