"""Runs a recipe's stages in a folder, each at most once, and goes on where an earlier run stopped."""

import functools
import hashlib
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

import daod_kernels
from daod import processes, tensor_files
from daod.data import Dataset
from daod.detector.clip import ClipHead
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.pretrained import locate, pretrained_detector, pretrained_text_encoder
from daod.detector.weights import load_model
from daod.errors import DaodError
from daod.machine import Machine
from daod.progress import duration, say
from daod.training.loop import Trainer
from daod.training.stage import Context, Recipe, Stage, seed_torch
from daod.training.views import Feed

CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 300
TIMED_STEPS = range(2, 7)


@functools.cache
def code_version() -> str:
    """A digest of the code that reads, trains and detects."""
    packages = Path(__file__).parents[1], Path(daod_kernels.__file__).parent
    return _digest(*(path.read_bytes() for package in packages for path in sorted(package.rglob("*.py"))))


@functools.cache
def _file_digest(path: Path, _modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects a first Ctrl-C or SIGTERM, so that the step can end and be saved. A second acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def note(number: int, _frame: object) -> None:
        received.append(number)
        signal.signal(number, before[signal.Signals(number)])

    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass(frozen=True, kw_only=True)
class Run:
    recipe: Recipe
    source: Dataset
    target: Dataset
    """Its labels are dropped before any technique sees it."""
    seed: int
    folder: Path
    """Runs that share it share the stages that they have in common."""
    machine: Machine
    batches: int = 1
    """Per step; a multiple of the number of processes."""
    alone: bool = False
    """The folder is known to hold this run and no other, so its stages count whichever release wrote them."""

    @functools.cached_property
    def weights(self) -> Path:
        return locate(self.recipe.weights)

    @property
    def weights_digest(self) -> str:
        return _file_digest(self.weights, self.weights.stat().st_mtime_ns)

    @functools.cached_property
    def _images(self) -> Dataset:
        return self.target.unlabelled()

    @functools.cached_property
    def stage_folders(self) -> list[Path]:
        """Each is named for all that its stage depends on: the code, the data, the settings and the stages before."""
        recipe = self.recipe
        key = _digest(code_version(), self.weights_digest, recipe.detector, self.source.fingerprint)
        key = _digest(key, self.seed, self.batches, self.machine.precision)
        folders = []
        for stage in recipe.stages:
            key = _digest(key, stage, stage.uses_target and self._images.fingerprint)
            own = self.folder / "stages" / f"{stage.name}-{key}"
            folders.append(
                min(own.parent.glob(f"{stage.name}-*/{CHECKPOINT}"), default=own / CHECKPOINT).parent
                if self.alone
                else own
            )
        return folders

    @property
    def checkpoints(self) -> list[Path]:
        return [folder / CHECKPOINT for folder in self.stage_folders]

    def until(self, index: int) -> "Run":
        """The run that ends with stage `index`."""
        return replace(self, recipe=replace(self.recipe, stages=self.recipe.stages[: index + 1]))

    def start(self) -> FasterRcnn:
        """The detector before any training."""
        recipe = self.recipe
        seed_torch(self.seed)
        detector = pretrained_detector(recipe.detector, self.weights, self.machine.kernels)
        if isinstance(detector.head, ClipHead):
            encoder = pretrained_text_encoder(recipe.detector.width, self.weights)
            detector.head.text.copy_(encoder.fixed_head(recipe.detector.classes))
        return detector.to(self.machine.torch_device())

    def trainer(self, detector: FasterRcnn, index: int, pool: ThreadPoolExecutor) -> Trainer:
        stage = self.recipe.stages[index]
        # Stages of one schedule go on with its data order, and a new schedule draws its own.
        schedule = sum(earlier.steps.start == 0 for earlier in self.recipe.stages[: index + 1])
        source = Feed(self.source, stage.views, (self.seed, schedule, 0), pool)
        target = Feed(self._images, stage.views, (self.seed, schedule, 1), pool, guide=source)
        cache = self.stage_folders[max(index - 1, 0)] / "embeddings"
        context = Context(
            detector=detector,
            stage=stage,
            source=source,
            target=target,
            weights=self.weights,
            cache=cache,
            seed=self.seed,
            batches=self.batches,
        )
        return Trainer(context, mixed=self.machine.mixes_precision())

    def train(self, title: str) -> FasterRcnn:
        """The detector after the last stage, in evaluation mode."""
        stages, paths = self.recipe.stages, self.checkpoints
        first = max((index for index, path in enumerate(paths) if path.exists()), default=-1)
        state: dict[str, torch.Tensor] = {}
        resume_at = None
        if first < 0:
            detector, first = self.start(), 0
        else:
            try:
                state, header = tensor_files.load(paths[first], "checkpoint")
            except tensor_files.DamagedError as error:
                raise DaodError(f"{error}. Delete it, and its stage is trained again from the one before") from error
            detector = load_model(paths[first], self.machine)
            first, resume_at = (first + 1, None) if header["finished"] else (first, header["next_step"])
        with ThreadPoolExecutor(self.machine.loader_threads()) as pool:
            for index in range(first, len(stages)):
                trainer = self.trainer(detector, index, pool)
                if resume_at is not None or stages[index].steps.start:
                    trainer.load_training_state(state)
                if resume_at is not None:
                    say(f"{title}: going on from step {resume_at} of stage {stages[index].name!r}")
                    trainer.monitor.history.copy_(state.get("history", trainer.monitor.history))
                    trainer.next_step, resume_at = resume_at, None
                _train_stage(trainer, paths[index], title, stages[index + 1 :], announce=index == first)
                state = trainer.training_state()
        return detector.requires_grad_(False).eval()


def is_finished(checkpoint: Path) -> bool:
    return checkpoint.exists() and tensor_files.load(checkpoint, "checkpoint")[1]["finished"]


def _save(trainer: Trainer, path: Path, *, finished: bool) -> None:
    stage, state = trainer.context.stage, trainer.training_state()
    if not processes.first():
        return
    if finished and stage.steps.stop == stage.schedule:  # no later stage takes over the optimisers
        state = {name: tensor for name, tensor in state.items() if not name.startswith("optimizer.")}
    tensor_files.save(
        path,
        "checkpoint",
        trainer.detector.state_dict() | state | {"history": trainer.monitor.history},
        settings=asdict(trainer.detector.settings),
        next_step=trainer.next_step,
        finished=finished,
    )


def _train_stage(trainer: Trainer, path: Path, title: str, later: tuple[Stage, ...], *, announce: bool) -> None:
    stage = trainer.context.stage
    saved = timed_from = time.monotonic()
    with _stop_requests() as signals, trainer.monitor.writing(path.parent, trainer.next_step):
        for done, _ in enumerate(trainer.run(f"{title}, {stage.name}"), 1):
            now = time.monotonic()
            if done == TIMED_STEPS.start:
                timed_from = now
            if announce and done == TIMED_STEPS.stop:
                work = (stage.steps.stop - trainer.next_step) + sum(len(s.steps) * s.cost for s in later) / stage.cost
                say(f"{title}: expect about {duration(work * (now - timed_from) / len(TIMED_STEPS))} of training")
            if (stop := processes.anywhere(bool(signals))) or now - saved > CHECKPOINT_SECONDS:
                _save(trainer, path, finished=False)
                saved = time.monotonic()
            if stop:
                break
        else:
            _save(trainer, path, finished=True)
    if processes.anywhere(bool(signals)):
        say(f"{title}: saved at step {trainer.next_step} of stage {stage.name!r}. The same command goes on from there")
        signal.raise_signal(signals[0] if signals else signal.SIGINT)
        raise KeyboardInterrupt  # if a handler let the signal pass
