"""What a sweep has yet to do, and roughly the disk and the time that it needs."""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from daod.cli.running import table
from daod.data import Dataset, ReadOptions, Sample
from daod.data.official import OFFICIAL
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.outputs import Depth
from daod.detector.settings import DetectorSettings
from daod.detector.structures import full_canvas
from daod.errors import DaodError
from daod.loading.images import resized
from daod.runtime.progress import duration, say
from daod.techniques.prompts import Prompts
from daod.techniques.region_store import crop_bytes
from daod.training.run import Run
from daod_kernels.products import product
from reproductions import demo_data
from reproductions.engine.domains import Domains
from reproductions.engine.sweep import Sweep
from reproductions.engine.tasks import State, Task, Testing, Training, task_graph
from reproductions.tables import Scenario

TOKEN_OPERATIONS = 0.15e9  # of both passes through CLIP's text encoder
TOKENS_PER_CLASS = 7
PASSES = 3  # a forward and a backward pass cost this many forward passes
# The time of one operation, where one of a large float32 matrix product takes 1. The GPU's is a guess.
SLOWDOWN = {"cpu": 0.7, "cuda": 1.5}
TYPICAL_IMAGE = (2048, 1024)
FOG_LEVELS = 3
PROBE_SIDE = 256


class Line(NamedTuple):
    """One line of the plan."""

    title: str
    steps: int | None
    state: State
    size: float  # in bytes
    operations: float


class Cost(NamedTuple):
    """What a detector takes: the operations of its forward pass, and the bytes of its weights."""

    per_pixel: float
    per_region: float
    size: int


@dataclass(frozen=True, kw_only=True)
class PlannedRun(Run):
    """A run that is only planned, and so needs no weights."""

    @property
    def weights_digest(self) -> str:
        if (self.folder / "stages").exists():
            with suppress(DaodError):
                return super().weights_digest
        return "unknown"


def _placeholder(name: str, count: int, size: tuple[int, int], classes: tuple[str, ...]) -> Dataset:
    """A data set that has the right number of images, and no files."""
    box = np.array([[0.0, 0, size[1] / 16, size[1] / 16]])
    sample = Sample(0, Path(name), *size, box, np.zeros(1, np.int64), np.zeros(1, np.uint8), digest=name)
    return Dataset(Path(name), "planned", [sample] * count, classes)


def _official_size(name: str, split: str, read_options: ReadOptions) -> int:
    """Foggy Cityscapes has its size once for each level of fog."""
    every_level = name == "foggy-cityscapes" and read_options.fog == "all"
    return OFFICIAL[name].sizes[split] * (FOG_LEVELS if every_level else 1)


def _planned_domains(sweep: Sweep, scenario: Scenario) -> Domains:
    if sweep.scale == "demo":
        sets = [_placeholder(name, count, demo_data.SIZE, demo_data.CLASSES) for name, count in demo_data.SIZES.items()]
    else:
        read_options = sweep.options.read_options(scenario.read_options)
        splits = (scenario.source, "train"), (scenario.target, "train"), (scenario.target, scenario.test_split)
        sets = [
            _placeholder(f"{name} {split}", _official_size(name, split, read_options), TYPICAL_IMAGE, scenario.classes)
            for name, split in splits
        ]
    source, target, test = sets
    return Domains(source=source, target=target, labelled_target=target, test=test)


def _operations_per_second(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, device=device)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times) / SLOWDOWN.get(device.type, 1)


@functools.cache
def _cost(settings: DetectorSettings) -> Cost:
    """Counted on the meta device, which computes nothing."""
    with torch.device("meta"), torch.no_grad():
        detector = FasterRcnn(settings, "torch")
        with FlopCounterMode(display=False) as on_pixels:
            outputs = detector(full_canvas(torch.zeros(1, 3, PROBE_SIDE, PROBE_SIDE)), Depth.RPN)
        with FlopCounterMode(display=False) as on_regions:
            detector.embed(outputs, torch.zeros(1, 100, 4))
    size = sum(tensor.nbytes for tensor in detector.state_dict().values())
    return Cost(on_pixels.get_total_flops() / PROBE_SIDE**2, on_regions.get_total_flops() / 100, size)


def _forward(run: Run, crop: tuple[int, int] | None, regions: int) -> float:
    """The operations of a forward pass over one image of the size of the source's first."""
    settings, sample = run.recipe.detector, run.source.samples[0]
    size = resized(sample.width, sample.height, settings.short_side, settings.long_side)
    cost = _cost(settings)
    return cost.per_pixel * math.prod(map(min, size, crop or size)) + cost.per_region * regions


def _prompt_lines(task: Training, prompts: Prompts, size: float) -> Iterator[Line]:
    run, stage = task.run, task.run.recipe.stages[task.index]
    settings = run.recipe.detector
    if task.stores_regions:
        drawn = stage.steps * stage.images.batch_size
        # Without a crop, an image is stored as it is and flipped. An oracle shares the source's with its method.
        domains = [run.target] if stage.is_oracle else [run.source, run.target]
        crops = sum(min(drawn, prompts.stored_crops or 2 * len(dataset)) for dataset in domains)
        regions = prompts.stored_regions or settings.rpn.train_proposals[1]
        operations = crops * _forward(run, stage.images.crop, regions)
        yield Line(
            f"{task.run_title}, storing embeddings", None, task.state, crops * crop_bytes(settings, regions), operations
        )
    tokens = prompts.shared_tokens + 2 * (prompts.domain_tokens + TOKENS_PER_CLASS * len(settings.classes))
    yield Line(task.title, stage.steps, task.state, size, stage.steps * tokens * TOKEN_OPERATIONS)


def _lines(task: Task) -> Iterator[Line]:
    if isinstance(task, Testing):
        run = next(iter(task.runs.values()))
        operations = len(task.test) * _forward(run, None, run.recipe.detector.rpn.test_proposals[1])
        yield Line(task.title, None, task.state, 0, operations)
        return
    assert isinstance(task, Training)
    recipe = task.run.recipe
    stage = recipe.stages[task.index]
    copies = 1 if recipe.schedule(task.index).ends_here else 3  # the optimiser's two moments are kept for the next
    size = copies * _cost(recipe.detector).size
    if isinstance(prompts := stage.techniques[0], Prompts):
        yield from _prompt_lines(task, prompts, size)
    else:
        image = _forward(task.run, stage.images.crop, recipe.detector.head.samples)
        yield Line(
            task.title,
            stage.steps,
            task.state,
            size,
            stage.steps * stage.cost * stage.images.batch_size * PASSES * image,
        )


def open_data_if_useful(sweep: Sweep) -> None:
    """The data gives a stand-in's sizes, and tells which of a folder's stages are this command's."""
    options = sweep.options
    has_begun = (sweep.out / "stages").exists() and (options.data_root or sweep.scale == "demo")
    if sweep.entries and (options.stand_in or has_begun):
        try:
            sweep.open_data()
        except DaodError as error:
            say(f"{error}\nThe plan goes on without this data, and assumes the usual sizes.")


def _planned_tasks(sweep: Sweep) -> Mapping[Path, Task]:
    """For a scenario whose data has not been read, the official sets' sizes are assumed."""
    scenarios = {entry.scenario.name: entry.scenario for entry in sweep.entries}
    read = dict(sweep.data)
    sweep.data |= {name: _planned_domains(sweep, scenario) for name, scenario in scenarios.items() if name not in read}
    runs = {}
    for entry in sweep.entries:
        if entry.chosen and isinstance(run := sweep.run_of(entry, PlannedRun), Run):
            runs[sweep.title(entry)] = run, sweep.data[entry.scenario.name].test
    sweep.data = read
    return task_graph(runs, sweep.paper.variants)


def describe_plan(sweep: Sweep) -> str:
    machine = sweep.options.machine
    lines = [line for task in _planned_tasks(sweep).values() for line in _lines(task)]
    left = [line for line in lines if line.state != "done"]
    rate = _operations_per_second(machine.torch_device())
    rows = [[line.title, line.steps, line.state, line.size / 1e9, duration(line.operations / rate)] for line in lines]
    gigabytes = sum(line.size for line in left) / 1e9
    seconds = sum(line.operations for line in left) / rate
    return (
        f"{table(rows, ['Stage, under the first row that needs it', 'Steps', 'State', 'GB', 'Time'])}\n\n"
        f"{len(left)} of {len(lines)} are left. They need about {gigabytes:,.1f} GB in {sweep.out}, "
        f"and roughly {duration(seconds)} one after another on {machine.describe()}."
    )
