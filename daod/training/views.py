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
from daod.detector.boxes import Objects
from daod.detector.inputs import load_resized, resized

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


class View(NamedTuple):
    sample: int
    flipped: bool
    size: tuple[int, int]  # width and height after resizing
    window: tuple[int, int, int, int]  # corners, in the resized image before it is flipped


class Example(NamedTuple):
    image: Tensor
    objects: Objects
    uncropped: Tensor  # stays on the CPU


def render(sample: Sample, view: View) -> Example:
    left, top, right, bottom = view.window
    uncropped = load_resized(sample.path, view.size)
    image = uncropped[:, top:bottom, left:right]
    whole = sample.boxes * np.tile(np.divide(view.size, (sample.width, sample.height)), 2) - (left, top, left, top)
    boxes = whole.clip(0, (right - left, bottom - top) * 2)
    if view.flipped:
        image = image.flip(2)
        boxes[:, [0, 2]] = right - left - boxes[:, [2, 0]]
    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    seen = sides.min(1) >= 1
    counts = seen & (sample.kinds == Kind.OBJECT) & (sides.prod(1) >= MIN_VISIBLE * whole_sides.prod(1))
    corners = torch.from_numpy(boxes).float()
    return Example(
        image, Objects(corners[counts], torch.from_numpy(sample.labels[counts]), corners[seen & ~counts]), uncropped
    )


class Feed:
    """An endless, shuffled series of views of one data set. Threads decode the coming steps' images."""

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

    def views(self, step: int) -> list[View]:
        return [self.view(step * self.settings.batch + slot) for slot in range(self.settings.batch)]

    def _submit(self, step: int) -> list[Future[Example]]:
        return [self.pool.submit(render, self.dataset.samples[view.sample], view) for view in self.views(step)]

    def examples(self, step: int, device: torch.device) -> list[Example]:
        ahead = range(step, step + (2 if device.type == "cpu" else 8))
        self._coming = {later: self._coming.get(later) or self._submit(later) for later in ahead}
        examples = [future.result() for future in self._coming[step]]
        return [Example(image.to(device), objects.to(device), uncropped) for image, objects, uncropped in examples]


@functools.lru_cache(maxsize=8)
def _order(seed: tuple[int, ...], epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([*seed, 0, epoch]).permutation(count)
