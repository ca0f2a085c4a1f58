"""Trains one stage into its checkpoint, which is written on a timer, before stopping for any cause, and at the end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from daod.errors import DaodError
from daod.loading.loader import UnreadableImageError
from daod.runtime import processes, tensor_files
from daod.runtime.progress import say
from daod.training.estimate import Estimate
from daod.training.trainer import Trainer

CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 300


@contextmanager
def _advising_on_damage() -> Iterator[None]:
    try:
        yield
    except tensor_files.DamagedError as error:
        raise DaodError(f"{error}. Delete it, and its stage is trained again from the one before") from error


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _advising_on_damage():
        return tensor_files.load(path, "checkpoint")


def checkpoint_facts(path: Path) -> dict[str, Any]:
    """A checkpoint's header alone: whether it is `finished`, its `next_step`, its `seconds` and its `hardware`."""
    with _advising_on_damage():
        return tensor_files.read_header(path, "checkpoint")


def is_finished(path: Path) -> bool:
    return path.exists() and checkpoint_facts(path)["finished"]


class StopRequests:
    """Holds back the first signal of each kind, so that the step can end and be saved. A second one acts at once."""

    def __init__(self) -> None:
        self.received: list[int] = []
        in_main_thread = threading.current_thread() is threading.main_thread()
        # A signal that is ignored, as `nohup` has it for a hang-up, stays ignored.
        self.handlers = {
            number: handler
            for number in processes.STOP_SIGNALS
            if in_main_thread and (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None)
        }

    def _note(self, number: int, _frame: object) -> None:
        self.received.append(number)
        signal.signal(number, self.handlers[signal.Signals(number)])

    def __enter__(self) -> Self:
        for number in self.handlers:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def pass_on(self) -> None:
        """Give the signals to their own handlers, which usually end the process.

        Training goes on if they do not. submitit lets Slurm's SIGTERM pass, and waits for the signal after it to queue
        the job again. A process that had no signal of its own stops along with the one that had.
        """
        received, self.received = self.received, []
        self.__exit__()
        for number in received or [signal.SIGINT]:
            signal.raise_signal(number)
        self.__enter__()


class CheckpointWriter:
    """Saves a trainer's whole state to one file, with the time that its stage has taken."""

    def __init__(self, trainer: Trainer, path: Path, hardware: str, earlier_seconds: float) -> None:
        self.trainer = trainer
        self.path = path
        self.hardware = hardware
        self.last_saved = time.monotonic()
        self.started = self.last_saved - earlier_seconds

    def is_due(self) -> bool:
        return time.monotonic() - self.last_saved > CHECKPOINT_SECONDS

    def save(self, *, finished: bool) -> None:
        trainer = self.trainer
        trainer.monitor.report()
        if processes.first():
            state = trainer.training_state()
            if finished and trainer.context.schedule.ends_here:  # no later stage takes over the optimisers
                state = {name: tensor for name, tensor in state.items() if not name.startswith("optimizer.")}
            tensor_files.save(
                self.path,
                "checkpoint",
                trainer.detector.state_dict() | state | {"history": trainer.monitor.history},
                settings=asdict(trainer.detector.settings),
                next_step=trainer.next_step,
                finished=finished,
                hardware=self.hardware,
                seconds=time.monotonic() - self.started,
            )
        self.last_saved = time.monotonic()


def train_stage(writer: CheckpointWriter, title: str, estimate: Estimate | None) -> None:
    """Train to the end of the stage."""
    trainer = writer.trainer
    name = trainer.context.stage.name
    with StopRequests() as requests, closing(trainer.run(f"{title}, {name}")) as steps:
        trainer.monitor.log_to(writer.path.parent, trainer.next_step)

        def stop() -> None:
            with suppress(OSError):  # after a hang-up there is no terminal
                say(
                    f"{title}: saved at step {trainer.next_step} of stage {name!r}. The same command goes on from there"
                )
            requests.pass_on()

        try:
            for _ in steps:
                if estimate:
                    estimate.stepped()
                stopping = processes.in_any(bool(requests.received))
                if stopping or writer.is_due():
                    writer.save(finished=False)
                if stopping:
                    stop()
        except UnreadableImageError as error:  # It comes between two steps, where the state is whole.
            writer.save(finished=False)
            raise DaodError(f"{error}. The run is saved, and goes on once that file is back") from error
        writer.save(finished=True)
        trainer.monitor.say_pseudo_labels()
        if processes.in_any(bool(requests.received)):
            stop()
