"""What a sweep has yet to do, and roughly the disk and the time that it needs."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from daod.cli.running import table
from daod.data import Dataset, ReadOptions, Sample
from daod.data.official import OFFICIAL
from daod.errors import DaodError
from daod.runtime.device import keep_freed_memory
from daod.runtime.progress import duration, say
from daod.techniques.prompts import Prompts
from daod.techniques.region_store import crop_bytes
from daod.training.run import Run
from reproductions import demo_data
from reproductions.engine.domains import Domains
from reproductions.engine.sweep import Sweep
from reproductions.engine.tasks import State, Task, Testing, Training, task_graph
from reproductions.engine.timing import Timer, cost_of, resized_size
from reproductions.tables import Scenario

TOKEN_OPERATIONS = 0.15e9  # of both passes through CLIP's text encoder
TOKENS_PER_CLASS = 7
WEIGHT_READING_TOKENS = 80  # reading the encoder's weights takes as long as this many tokens do
TYPICAL_IMAGE = (2048, 1024)
FOG_LEVELS = 3


class Line(NamedTuple):
    """One line of the plan."""

    title: str
    steps: int | None
    state: State
    size: float  # in bytes
    seconds: float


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


def _prompt_lines(task: Training, prompts: Prompts, size: float, timer: Timer) -> Iterator[Line]:
    run, stage = task.run, task.run.recipe.stages[task.index]
    settings = run.recipe.detector
    if task.stores_regions:
        drawn = stage.steps * stage.images.batch_size
        # Without a crop, an image is stored as it is and flipped. An oracle shares the source's with its method.
        domains = [run.target] if stage.is_oracle else [run.source, run.target]
        crops = sum(min(drawn, prompts.stored_crops or 2 * len(dataset)) for dataset in domains)
        regions = prompts.stored_regions or settings.rpn.train_proposals[1]
        seconds = timer.counted(crops * cost_of(settings).operations(resized_size(run, stage.images.crop), regions))
        title = f"{task.run_title}, storing embeddings"
        yield Line(title, None, task.state, crops * crop_bytes(settings, regions), seconds)
    tokens = prompts.shared_tokens + 2 * (prompts.domain_tokens + TOKENS_PER_CLASS * len(settings.classes))
    step_operations = (tokens + WEIGHT_READING_TOKENS) * TOKEN_OPERATIONS
    yield Line(task.title, stage.steps, task.state, size, timer.counted(stage.steps * step_operations))


def _lines(task: Task, timer: Timer) -> Iterator[Line]:
    if isinstance(task, Testing):
        yield Line(task.title, None, task.state, 0, len(task.test) * timer.detection(next(iter(task.runs.values()))))
        return
    assert isinstance(task, Training)
    run = task.run
    stage = run.recipe.stages[task.index]
    copies = 1 if run.recipe.schedule(task.index).ends_here else 3  # the optimiser's two moments are kept for the next
    size = copies * cost_of(run.recipe.detector).size
    if isinstance(prompts := stage.techniques[0], Prompts):
        yield from _prompt_lines(task, prompts, size, timer)
        return
    seconds = stage.steps * timer.step(run, stage) if stage.steps else 0
    searched = sum(one.detected_pixels(stage, run.target, run.recipe.detector, 1) for one in stage.techniques)
    if searched:
        seconds += searched / math.prod(resized_size(run)) * timer.detection(run)
    yield Line(task.title, stage.steps, task.state, size, seconds)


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
    keep_freed_memory()  # as a run does
    timer = Timer(machine)
    lines = [line for task in _planned_tasks(sweep).values() for line in _lines(task, timer)]
    left = [line for line in lines if line.state != "done"]
    rows = [[line.title, line.steps, line.state, line.size / 1e9, duration(line.seconds)] for line in lines]
    gigabytes = sum(line.size for line in left) / 1e9
    seconds = sum(line.seconds for line in left)
    return (
        f"{table(rows, ['Stage, under the first row that needs it', 'Steps', 'State', 'GB', 'Time'])}\n\n"
        f"{len(left)} of {len(lines)} are left. They need about {gigabytes:,.1f} GB in {sweep.out}, "
        f"and roughly {duration(seconds)} one after another on {machine.describe()}."
    )
