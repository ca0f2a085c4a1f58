"""Searches the target once before self-training, for how large its objects are and where they are."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from daod.data import Dataset
from daod.data.dataset import median_size, spread_over, spread_places
from daod.detector.outputs import Depth
from daod.detector.settings import DetectorSettings
from daod.inference.evaluation import detect_at
from daod.inference.object_scale import MIN_SCORE, USUAL_PASSES, measured_images, settings_for_target
from daod.loading.images import input_pixels
from daod.runtime import processes
from daod.runtime.progress import say
from daod.training.stage import Context, Stage, Technique, TechniqueSettings

MOST_IMAGES = 5000
MOST_OBJECTS = 64  # of an image; they are a random draw from its detections
# The trial of one larger zoom searches at most this share of the pixels that the stage trains on.
TRIAL_PIXEL_SHARE = 0.5


def _trained_pixels(stage: Stage, batches_per_step: int) -> int:
    """How many of the target's pixels the stage trains on."""
    images = stage.images
    return stage.steps * batches_per_step * images.batch_size * math.prod(images.crop or (0,))


@dataclass(frozen=True, kw_only=True)
class TargetSearch(TechniqueSettings):
    """Has the teacher search the target once. Its detections place the target's crops, and are no labels."""

    key = "target_search"
    source_depth = Depth.NOTHING
    target_depth = Depth.NOTHING
    reads_target = True

    find_scale: bool = True
    """Resize the target so that its objects are as large as the source's. The final model resizes alike."""
    searched_share: NonNegativeFloat = 0.75
    """The pixels that are searched for objects, as a share of the target's pixels that the stage trains on."""

    def affordable_images(self, stage: Stage, batches_per_step: int, image_pixels: float) -> int:
        """How many target images of this size are searched for objects, if there are that many."""
        searched_pixels = self.searched_share * _trained_pixels(stage, batches_per_step)
        return min(math.ceil(searched_pixels / image_pixels), MOST_IMAGES)

    def detected_pixels(self, stage: Stage, target: Dataset, detector: DetectorSettings, batches: int) -> float:
        image_pixels = input_pixels(target, detector)
        images = min(self.affordable_images(stage, batches, image_pixels), len(target))
        for_scale = USUAL_PASSES * measured_images(target, image_pixels) if self.find_scale else 0
        return (images + for_scale) * image_pixels / processes.count()

    def build(self, context: Context) -> Technique:
        return TargetSearcher(context, self) if self.find_scale or self.searched_share else Technique(context)


class TargetSearcher(Technique):
    """See `TargetSearch`. What it found is in its buffers, so a resumed stage does not search again."""

    sides: Tensor
    """The target's `short_side` and `long_side`, which are 0 until the search is done."""
    objects: Tensor
    """`[images, MOST_OBJECTS, 6]`: each object's image, box and class. The class of an unused row is -1."""

    def __init__(self, context: Context, settings: TargetSearch) -> None:
        super().__init__(context)
        self.settings = settings
        self.target = context.target.dataset.unlabelled()
        self.register_buffer("sides", torch.zeros(2, dtype=torch.long))
        self.register_buffer("objects", torch.full((min(len(self.target), MOST_IMAGES), MOST_OBJECTS, 6), -1.0))

    def _target_settings(self) -> DetectorSettings:
        short_side, long_side = self.sides.tolist()
        own = self.context.detector.settings
        return replace(own, short_side=short_side, long_side=long_side, image_size=median_size(self.target))

    def _search(self) -> None:
        context = self.context
        teacher = context.teacher() or context.detector
        was_training, half = teacher.training, torch.is_autocast_enabled(teacher.device.type)
        settings = teacher.eval().settings
        if self.settings.find_scale and settings.image_size:
            say("Measuring the size of the target's objects")
            source = context.source.dataset
            trial_pixels = TRIAL_PIXEL_SHARE * _trained_pixels(context.stage, context.batches_per_step)
            settings = settings_for_target(teacher, source, self.target, half=half, trial_pixels=trial_pixels)
            say(f"The target is resized to a short side of {settings.short_side} pixels")
        self.sides.copy_(torch.tensor([settings.short_side, settings.long_side]))

        image_pixels = input_pixels(self.target, self._target_settings())
        affordable = self.settings.affordable_images(context.stage, context.batches_per_step, image_pixels)
        count = min(affordable, len(self.target))
        found = detect_at(teacher, self._target_settings(), spread_over(self.target, count), half=half)
        found = found.select(found.scores >= MIN_SCORE)
        random = np.random.default_rng(context.seed)
        for row, image in enumerate(spread_places(len(self.target), count)):
            own = found.select(random.permutation(np.flatnonzero(found.images == row))[:MOST_OBJECTS])
            table = np.column_stack([np.full(len(own.labels), image), own.corners, own.labels])
            self.objects[row, : len(table)] = torch.from_numpy(table)
        teacher.train(was_training)

    def _with_objects(self) -> Dataset:
        samples = list(self.target.samples)
        for rows in self.objects.cpu().numpy():
            if len(table := rows[rows[:, 5] >= 0]):
                image, boxes, labels = int(table[0, 0]), table[:, 1:5], table[:, 5].astype(np.int64)
                samples[image] = replace(samples[image], boxes=boxes, labels=labels, kinds=np.zeros_like(labels))
        return replace(self.target, samples=samples)

    def start(self) -> None:
        if not self.sides.any():
            self._search()
        self.context.target.crop_around(self._with_objects(), self._target_settings())

    def finish(self) -> None:
        if self.sides.any():
            self.context.detector.settings = self._target_settings()
