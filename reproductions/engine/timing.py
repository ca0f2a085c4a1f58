"""How long a step and a detection take on this machine, without any data or pretrained weights.

They are timed on a detector with random weights. Work that would take long to time is bound by its arithmetic, so
its operations are counted instead.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.outputs import Depth
from daod.detector.settings import DetectorSettings
from daod.detector.structures import full_canvas
from daod.detector.weights import placed
from daod.inference.batched import Variant, detect
from daod.inference.inputs import Input
from daod.loading.batch import Batch, pad_images, pad_targets, to_device
from daod.loading.examples import Example
from daod.loading.images import input_size
from daod.runtime.device import Machine
from daod.techniques.augmentation import SourceAugmentation
from daod.techniques.ema import Ema
from daod.techniques.supervised import Supervised
from daod.training.run import Run
from daod.training.stage import Stage
from daod_kernels.products import product

PASSES = 3  # a forward and a backward pass cost this many forward passes
PROBE_SIDE = 256
PROBE_OBJECTS = 8
LONGEST_TIMED = 10.0  # seconds, by a count of operations that takes every layer to be trained
TIMING_SECONDS = 0.5
FEWEST_CALLS = {"cpu": 1, "cuda": 3}  # after the first; a GPU records its graph in the second
# The time of one of a network's operations, where one of a large float32 matrix product takes 1.
SLOWDOWN = {"cpu": 0.8, "cuda": 1.5}


class Cost(NamedTuple):
    """What a detector takes: the operations of its forward pass, and the bytes of its weights."""

    per_pixel: float
    per_region: float
    size: int

    def operations(self, size: tuple[int, int], regions: int) -> float:
        return self.per_pixel * math.prod(size) + self.per_region * regions


@functools.cache
def cost_of(settings: DetectorSettings) -> Cost:
    """Counted on the meta device, which computes nothing."""
    with torch.device("meta"), torch.no_grad():
        detector = FasterRcnn(settings, "torch")
        with FlopCounterMode(display=False) as on_pixels:
            outputs = detector(full_canvas(torch.zeros(1, 3, PROBE_SIDE, PROBE_SIDE)), Depth.RPN)
        with FlopCounterMode(display=False) as on_regions:
            detector.embed(outputs, torch.zeros(1, 100, 4))
    size = sum(tensor.nbytes for tensor in detector.state_dict().values())
    return Cost(on_pixels.get_total_flops() / PROBE_SIDE**2, on_regions.get_total_flops() / 100, size)


def least_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time of the fastest of a few calls. The first one, which allocates and compiles, is left out."""

    def seconds() -> float:
        started = time.perf_counter()
        work()
        torch.zeros((), device=device).item()  # which waits for a GPU
        return time.perf_counter() - started

    seconds()
    times: list[float] = []
    while len(times) < FEWEST_CALLS.get(device.type, 1) or sum(times) < TIMING_SECONDS:
        times.append(seconds())
    return min(times)


@functools.cache
def operations_per_second(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, device=device)
    return 2 * side**3 / least_seconds(lambda: product(matrix, matrix), device) / SLOWDOWN.get(device.type, 1)


def resized_size(run: Run, crop: tuple[int, int] | None = None) -> tuple[int, int]:
    """The width and height of the source's first image once it is resized, or of a crop of it."""
    sample = run.source.samples[0]
    width, height = np.minimum(size := input_size(sample.width, sample.height, run.recipe.detector), crop or size)
    return int(width), int(height)


def _noise(size: tuple[int, int]) -> torch.Tensor:
    return torch.randint(256, (3, size[1], size[0]), dtype=torch.uint8)


def _random_batch(size: tuple[int, int], images: int) -> Batch:
    corners = np.linspace(0, min(size) / 2, PROBE_OBJECTS, dtype=np.float32)[:, None]
    boxes = corners + np.array([0, 0, 1, 1], np.float32) * min(size) / 4
    labels = np.zeros(PROBE_OBJECTS, np.int64)
    example = Example(_noise(size), boxes, labels, labels == 0, np.full((3, 256), 1 / 256), proposals=None)
    examples = [example] * images
    return Batch(source=pad_images(examples, size[::-1], 0), truth=pad_targets(examples, PROBE_OBJECTS))


class Timer:
    """Times each kind of work once, for runs on one machine."""

    def __init__(self, machine: Machine) -> None:
        self.machine = replace(machine, compile=False)
        self.device = machine.torch_device()
        self._timed: dict[object, float] = {}

    def counted(self, operations: float) -> float:
        return operations / operations_per_second(self.device)

    def _seconds(self, key: object, operations: float, timed: Callable[[], float]) -> float:
        if self.counted(operations) > LONGEST_TIMED:
            return self.counted(operations)
        if key not in self._timed:
            self._timed[key] = timed()
        return self._timed[key]

    def _detector(self, settings: DetectorSettings) -> FasterRcnn:
        return placed(FasterRcnn(settings, self.machine.backend()), self.machine)

    def step(self, run: Run, stage: Stage) -> float:
        """A step on the source alone is timed. The techniques' costs say how much longer the stage's own step takes."""
        settings, images = run.recipe.detector, stage.images
        size = resized_size(run, images.crop)
        common = (one for one in stage.techniques if isinstance(one, SourceAugmentation | Ema))
        probe = replace(stage, techniques=(Supervised(), *common), continues=False)

        def timed() -> float:
            alone = replace(run, recipe=replace(run.recipe, stages=(probe,)), machine=self.machine)
            trainer = alone.trainer(self._detector(settings), 0)
            batch = to_device(_random_batch(size, images.batch_size), self.device)
            return least_seconds(lambda: trainer.step(1, [batch]), self.device)

        key = (settings, size, images.batch_size, stage.solver.lr_factors)
        operations = PASSES * images.batch_size * cost_of(settings).operations(size, settings.head.samples)
        if stage.solver.freezes_detector:  # which leaves the probe nothing to train
            return stage.cost * self.counted(operations)
        return stage.cost * self._seconds(key, operations, timed)

    def detection(self, run: Run) -> float:
        """Of one whole image."""
        settings, size = run.recipe.detector, resized_size(run)

        def timed() -> float:
            variants = [Variant(self._detector(settings).eval())]
            inputs = [Input(_noise(size), size)] * (1 if self.device.type == "cpu" else 8)
            seconds = least_seconds(lambda: list(detect(inputs, variants, half=self.machine.half)), self.device)
            return seconds / len(inputs)

        operations = cost_of(settings).operations(size, settings.rpn.test_proposals[1])
        return self._seconds((settings, size), operations, timed)
