"""Watches a stage train: its loss curve, TensorBoard's files, and the signs of a run that has collapsed."""

import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from daod.errors import DaodError
from daod.loading.batch import Batch
from daod.reporting.drawing import draw_detections
from daod.runtime import processes
from daod.runtime.progress import say
from daod.training.stage import Context

if TYPE_CHECKING:
    from daod.training.events import EventFile

MIN_WINDOW, MAX_WINDOW = 10, 50  # the steps between two reports, each of which waits for the device
PICTURE_WINDOWS = 10
MAX_BAD_STEPS = 5  # in a row
PATIENCE = 100  # steps
LOW_RECALL = 0.1
NO_PROPOSALS = (
    "Warning: after {steps} steps the proposals cover {recall:.0%} of the source's objects. Its boxes may not fit its "
    "images (look at `daod inspect --sheet`), or the objects may be far smaller or larger than the anchors"
)
NO_LABELS = (
    "Warning: {steps} steps in a row had no pseudo-label, so nothing adapts to the target's objects. It may not show "
    "these classes, or the detector may be too weak there yet: give it more --steps"
)


class Monitor:
    """Collects each step's figures on the device, and reads them a window of steps at a time.

    The losses are the means over all processes. The counts are those of this process's batches.
    """

    def __init__(self, context: Context, domains: Mapping[str, bool]) -> None:
        """`domains` says whether the stage loads the `source` and the `target`."""
        self.context = context
        self.domains = domains
        self.history = torch.full((len(context.schedule.steps),), torch.nan)
        """The total loss of each step that has been reported."""
        self._window = min(max(context.schedule.part(0.02), MIN_WINDOW), MAX_WINDOW)
        self._events: EventFile | None = None
        self._names: list[str] = []
        self._unread: dict[int, Tensor] = {}  # by step: each loss term, and then the gradient's norm
        self._counts: dict[str, Tensor] = {}
        self._counted_batches = 0
        self._pseudo_labels: Counter[str] = Counter()
        self._labelled_crops = 0
        self._bad_steps = 0
        self._steps_with: Counter[str] = Counter()  # by warning: for how long its cause has lasted
        self._since = time.monotonic()
        self._note = ""

    def log_to(self, folder: Path, first_step: int) -> None:
        from daod.training.events import EventFile  # imports protobuf, which a trainer alone does not need

        if processes.first() and self.context.schedule.steps:
            self._events = EventFile(folder, first_step)

    def note(self) -> str:
        """What the progress bar shows."""
        return self._note

    def count(self, counts: Mapping[str, Tensor]) -> None:
        self._counts = {name: count + self._counts.get(name, 0) for name, count in counts.items()}
        self._counted_batches += 1

    def record(self, number: int, names: list[str], terms: Tensor, gradient_norm: Tensor) -> None:
        if names != self._names:  # a user's technique may give a term in some steps only
            self.report()
        self._names = names
        self._unread[number] = torch.cat([terms, gradient_norm[None]])

    def report_if_due(self, number: int, batch: Batch) -> None:
        if (number + 1) % self._window == 0 or number + 1 == self.context.schedule.steps.stop:
            self.report()
        if self._events and (batch.source or batch.target) and (number + 1) % (PICTURE_WINDOWS * self._window) == 0:
            self._events.add_picture(number, "detections", self._picture(batch))

    def report(self) -> None:
        """Read the steps since the last report from the device, judge them, and log them."""
        if not self._unread:
            return
        numbers = np.array(list(self._unread))
        rows = torch.stack(list(self._unread.values())).cpu().numpy()
        self._unread = {}
        terms, finite = rows[:, :-1], np.isfinite(rows).all(1)
        self.history[numbers[finite] - self.context.schedule.steps.start] = torch.from_numpy(terms[finite].sum(1))
        for number, own_terms, is_finite in zip(numbers.tolist(), terms, finite, strict=True):
            self._bad_steps = 0 if is_finite else self._bad_steps + 1
            if not is_finite:
                self._report_bad_step(number, own_terms)

        solver, last = self.context.stage.solver, int(numbers[-1])
        points = {
            "learning_rate": solver.lr * solver.schedule_factor(last, self.context.schedule.length),
            "steps_per_second": len(numbers) / max(time.monotonic() - self._since, 1e-9),
            **self._health(len(numbers)),
        }
        if finite.any():
            means = terms[finite].mean(0).tolist()
            points |= {f"loss/{name}": mean for name, mean in zip(self._names, means, strict=True)}
            self._note = f"loss {sum(means):.3f}"
        if self._events:
            self._events.add_numbers(last, points)
        self._since = time.monotonic()

    def _report_bad_step(self, number: int, terms: np.ndarray) -> None:
        context = self.context
        losses = [f"the loss {name!r}" for name, term in zip(self._names, terms, strict=True) if not np.isfinite(term)]
        fault = f"{', '.join(losses) or 'the gradient'} is not finite at step {number} of stage {context.stage.name!r}"
        batches = context.batches(**self.domains)
        first = number * context.batches_per_step
        if files := [file for batch in range(first, first + context.batches_per_step) for file in batches.files(batch)]:
            fault += f", on {', '.join(map(str, files))}"
        if self._bad_steps >= MAX_BAD_STEPS:
            raise DaodError(f"Training stopped after {self._bad_steps} bad steps in a row: {fault}")
        say(f"Skipped a step: {fault}")

    def _health(self, steps: int) -> dict[str, float]:
        """The proposals' recall and the pseudo-labels of each class, with a warning if either has collapsed."""
        counts: dict[str, Any] = {name: count.tolist() for name, count in self._counts.items()}
        images = self._counted_batches * self.context.stage.images.batch_size
        self._counts, self._counted_batches = {}, 0
        points = {}
        if counts.get("objects"):
            recall = points["proposal_recall"] = counts["covered_objects"] / counts["objects"]
            self._watch(NO_PROPOSALS, steps if recall < LOW_RECALL else 0, recall=recall)
        if per_class := counts.get("pseudo_labels"):
            for name, count in zip(self.context.detector.settings.classes, per_class, strict=True):
                points[f"pseudo_labels_per_image/{name}"] = count / images
                self._pseudo_labels[name] += count
            self._labelled_crops += images
            self._watch(NO_LABELS, 0 if any(per_class) else steps)
        return points

    def say_pseudo_labels(self) -> None:
        """Of the steps since the stage began or resumed, if it has pseudo-labels."""
        if self._labelled_crops:
            counts = ", ".join(f"{count:,} {name}" for name, count in self._pseudo_labels.items())
            say(f"Pseudo-labels in {self._labelled_crops:,} crops of the target: {counts}")

    def _watch(self, warning: str, bad_steps: int, **facts: float) -> None:
        """Give the warning once its cause has lasted for PATIENCE steps. A window with no `bad_steps` ends that."""
        before = self._steps_with[warning]
        now = self._steps_with[warning] = before + bad_steps if bad_steps else 0
        if before < PATIENCE <= now:
            say(warning.format(steps=now, **facts))

    @torch.no_grad()
    def _picture(self, batch: Batch) -> Image.Image:
        """The detections on the batch's first image, of the target if it has one."""
        detector, images = self.context.detector, batch.target or batch.source
        found = detector.detections(detector.eval()(images))
        detector.train()
        boxes, labels, scores = (column[0, found.valid[0]].cpu().numpy() for column in found[:3])
        image = to_pil_image(images.pixels[0].cpu())
        return draw_detections(image, boxes, labels, scores, classes=detector.settings.classes)
