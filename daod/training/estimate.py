"""Says how long a run will take, from the time of its first steps."""

import math
import time
from collections.abc import Sequence

from daod.runtime.progress import duration, say
from daod.training.stage import Stage
from daod.training.trainer import Trainer

DETECTION_COST = 0.3  # the time to detect in a pixel, where the detection loss of a pixel takes 1
UNTIMED_STEPS = 10  # the first ones, which are slower
FEWEST_TIMED_STEPS, MOST_TIMED_STEPS = 20, 500
TIMED_SECONDS = 10


def steps_left(trainer: Trainer, later_stages: Sequence[Stage], closing_pixels: float) -> float:
    """The rest of a run, in steps of the trainer's own stage. After its stages it detects in `closing_pixels`."""
    context = trainer.context
    crop_pixels = context.source.crop_sizes().prod(1).mean()
    step_pixels = context.own_batches_per_step * context.stage.images.batch_size * crop_pixels
    detected_pixels = closing_pixels + sum(
        technique.detected_pixels(stage, context.target.dataset, context.detector.settings, context.batches_per_step)
        for stage in later_stages
        for technique in stage.techniques
    )
    later = sum(stage.steps * stage.cost for stage in later_stages) + DETECTION_COST * detected_pixels / step_pixels
    return context.schedule.steps.stop - trainer.next_step + later / (context.stage.cost or 1)


def compilations_left(trainer: Trainer, later_stages: Sequence[Stage]) -> float:
    """How long the later stages take to compile, where the trainer's own stage takes 1."""
    if not trainer.compiled:
        return 0
    return sum(stage.cost for stage in later_stages) / (trainer.context.stage.cost or 1)


class Estimate:
    """Times the start of a stage, and then says once how long the run will take.

    `steps` is the rest of the run, in steps of this stage. `compilations` is the compiling that is still to come, as a
    multiple of this stage's.
    """

    def __init__(self, trainer: Trainer, title: str, steps: float, compilations: float) -> None:
        self.trainer = trainer
        self.title = title
        self.steps = steps
        self.compilations = compilations
        self._started = time.monotonic()
        self._timed_from = math.inf
        self._done = 0
        self._is_said = False

    def _now(self) -> float:
        self.trainer.monitor.report()  # which waits for the steps that a GPU has yet to run
        return time.monotonic()

    def _has_timed_enough(self, timed_steps: int) -> bool:
        at_the_end = self.trainer.next_step == self.trainer.context.schedule.steps.stop
        long_enough = time.monotonic() - self._timed_from > TIMED_SECONDS
        return timed_steps >= FEWEST_TIMED_STEPS and (long_enough or at_the_end or timed_steps == MOST_TIMED_STEPS)

    def stepped(self) -> None:
        self._done += 1
        timed_steps = self._done - UNTIMED_STEPS
        if timed_steps == 0:
            self._timed_from = self._now()
        elif not self._is_said and self._has_timed_enough(timed_steps):
            self._is_said = True
            now = self._now()
            step_seconds = (now - self._timed_from) / timed_steps
            compiling_seconds = max(self._timed_from - self._started - UNTIMED_STEPS * step_seconds, 0)
            left = (self.steps - self._done) * step_seconds + self.compilations * compiling_seconds
            say(f"{self.title}: expect about {duration(now - self._started + left)} in all")
