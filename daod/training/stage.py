"""A stage of training, and the techniques that it trains with. A new technique subclasses the two classes here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from daod.data import Dataset
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.outputs import ABSENT, Depth, Outputs
from daod.detector.padding import Padding
from daod.detector.settings import FIXED, DetectorSettings
from daod.detector.structures import Targets
from daod.loading.batch import Batch
from daod.loading.loader import Batches, loading
from daod.loading.sampler import CropSampler, ImageSettings
from daod.runtime import processes
from daod.training.solver import Solver

TARGET_PASS_COST = 0.7  # see `TechniqueSettings.cost`


def seed_torch(*numbers: int) -> None:
    """Make every random draw that follows depend on these numbers alone."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class TechniqueSettings:
    """The base of each technique's settings, which are a frozen dataclass."""

    key: ClassVar[str]
    """Names the technique in checkpoints and for `--set`. By default it is the class's name."""
    source_depth: ClassVar[Depth] = Depth.PROPOSALS
    """How far the technique needs the source's images to go through the detector. Less saves time."""
    target_depth: ClassVar[Depth] = Depth.PROPOSALS
    """The same for the target's images."""
    reads_target: ClassVar[bool] = False
    """Whether it reads the target by itself, apart from the step's batches."""
    replayable: ClassVar[bool]
    """Whether the step may be replayed as a CUDA graph, which runs none of its Python again. That is right only if all
    that changes from step to step is in tensors that are updated in place. A user's technique must set it itself."""

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "key"):
            cls.key = cls.__name__
        if "replayable" not in vars(cls):
            cls.replayable = cls.__module__.startswith("daod.")

    @property
    def is_oracle(self) -> bool:
        """Whether it reads the target's labels. Only then is its stage given them."""
        return False

    @property
    def cost(self) -> float:
        """Roughly the time that it adds to a step, where the detection loss takes 1. It only serves estimates."""
        return 0.0

    def detected_pixels(self, stage: Stage, target: Dataset, detector: DetectorSettings, batches: int) -> float:
        """Roughly how many pixels it detects in outside the steps, each of which has this many `batches`."""
        return 0.0

    def build(self, context: Context) -> Technique:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A number of steps with one list of techniques."""

    name: str = field(metadata=FIXED)
    steps: NonNegativeInt
    continues: bool = field(default=False, metadata=FIXED)
    """It goes on with the learning-rate schedule, the optimisers and the techniques' state of the stage before."""
    solver: Solver
    images: ImageSettings
    techniques: tuple[TechniqueSettings, ...] = field(metadata=FIXED)

    def keyed_techniques(self) -> dict[str, TechniqueSettings]:
        """A second technique of one kind has the key `KEY_2`, and so on."""
        seen: Counter[str] = Counter()
        keyed = {}
        for technique in self.techniques:
            seen[technique.key] += 1
            keyed[technique.key if seen[technique.key] == 1 else f"{technique.key}_{seen[technique.key]}"] = technique
        return keyed

    @property
    def source_depth(self) -> Depth:
        return max(technique.source_depth for technique in self.techniques)

    @property
    def target_depth(self) -> Depth:
        return max(technique.target_depth for technique in self.techniques)

    @property
    def uses_target(self) -> bool:
        return self.target_depth > Depth.NOTHING or any(technique.reads_target for technique in self.techniques)

    @property
    def is_oracle(self) -> bool:
        return any(technique.is_oracle for technique in self.techniques)

    @property
    def cost(self) -> float:
        """Roughly the time of a step. The techniques share one pass of the target through the detector."""
        target_pass = TARGET_PASS_COST if self.target_depth >= Depth.MAPS else 0
        return target_pass + sum(technique.cost for technique in self.techniques)


@dataclass(frozen=True)
class Schedule:
    """A stage's place in a learning-rate schedule, which it may share with the stages around it."""

    steps: range
    """The numbers of the stage's own steps."""
    length: int
    """The number of steps in the whole schedule."""

    def part(self, fraction: float) -> int:
        """A part of the whole schedule, in steps. It is at least one."""
        return max(round(fraction * self.length), 1)

    @property
    def ends_here(self) -> bool:
        return self.steps.stop == self.length


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a technique may use during its stage."""

    detector: FasterRcnn
    stage: Stage
    schedule: Schedule
    source: CropSampler
    target: CropSampler
    """Its data set has no labels, unless the stage is an oracle's."""
    weights: Callable[[], Path]
    """Gives the file of pretrained weights, which is downloaded only if something asks for it."""
    cache: Path
    """A folder that belongs to the detector as the stage finds it, for what several stages can share."""
    seed: int
    batches_per_step: int
    """The processes share these out, so a step is the same however many processes there are."""
    workers: int
    applied: Tensor
    """A boolean on the device: whether the latest step changed the weights. One that is not finite does not."""
    techniques: dict[str, Technique] = field(default_factory=dict)
    """The stage's techniques by key, once they are built."""

    @property
    def own_batches_per_step(self) -> int:
        return self.batches_per_step // processes.count()

    def own_batches(self, steps: range) -> list[int]:
        """The numbers of the batches that this process takes in these steps."""
        slots = processes.share(range(self.batches_per_step))
        return [number * self.batches_per_step + slot for number in steps for slot in slots]

    def batches(self, *, source: bool, target: bool) -> Batches:
        rpn = self.detector.settings.rpn
        proposals = max(rpn.train_proposals[1], rpn.test_proposals[1])
        return Batches(self.source if source else None, self.target if target else None, proposals)

    def loading(self, numbers: Sequence[int], *, source: bool, target: bool) -> AbstractContextManager[Iterator[Batch]]:
        """The batches of these numbers on the device, with the images of the domains that are asked for."""
        return loading(self.batches(source=source, target=target), numbers, self.detector.device, self.workers)

    def teacher(self) -> FasterRcnn | None:
        """The teacher of the first technique that has one."""
        teachers = (technique.teacher() for technique in self.techniques.values())
        return next((teacher for teacher in teachers if teacher is not None), None)

    def run_teacher(self, batch: Batch) -> Outputs:
        """The outputs of the stage's teacher on the target without augmentation. None if it has no teacher."""
        if (teacher := self.teacher()) is None:
            return ABSENT
        with torch.no_grad():
            return teacher(batch.plain_target)

    def pseudo_labels(self, batch: Batch, teacher: Outputs) -> Targets:
        """The target's boxes from the first technique that labels it. None if none does."""
        for technique in self.techniques.values():
            if (labels := technique.pseudo_labels(batch, teacher)) is not None:
                return labels
        return ABSENT

    def label_target(self, batch_number: int, batch: Batch) -> Targets:
        """A batch's pseudo-labels, outside its step."""
        for technique in self.techniques.values():
            technique.fetch(batch_number)
        return self.pseudo_labels(batch, self.run_teacher(batch))


@dataclass(frozen=True)
class Step:
    """What the detectors made of one batch. A part that none of the stage's techniques needs is None."""

    source: Outputs = ABSENT
    truth: Targets = ABSENT
    target: Outputs = ABSENT
    teacher: Outputs = ABSENT
    """The teacher's outputs on the target without augmentation, if the stage has a teacher."""
    pseudo_labels: Targets = ABSENT
    """The target's boxes, if one of the stage's techniques labels it."""


class Technique(nn.Module):
    """Changes what a step sees, or adds loss terms to it. Whatever is in its `state_dict()` is checkpointed.

    The hooks are listed in the order in which they run. `prepare`, `restyle`, `pseudo_labels` and `losses` are the
    step itself, which may be compiled. For speed they should keep to whole batches, and read no value from a tensor.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def optimizer(self) -> torch.optim.Optimizer | None:
        """The optimiser of the technique's own parameters. By default it is the stage's."""
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return self.context.stage.solver.build(parameters) if parameters else None

    def teacher(self) -> FasterRcnn | None:
        """A detector that the step should run on the target, as `step.teacher`."""
        return None

    def start(self) -> None:
        """Runs before the first batch is loaded, and again whenever the stage resumes."""

    def begin(self, number: int) -> None:
        """Runs before the step of this number, in every process."""

    def fetch(self, batch_number: int) -> None:
        """Runs before each batch, and may copy what that batch needs into the technique's own buffers."""

    def prepare(self, batch: Batch) -> Batch:
        """The batch that the detector should see in place of this one."""
        return batch

    def restyle(self, name: str, feature_map: Tensor, padding: Padding) -> Tensor:
        """What the backbone should go on from, in place of its map of this name. The source's images come first."""
        return feature_map

    def pseudo_labels(self, batch: Batch, teacher: Outputs) -> Targets | None:
        """The target's boxes, for `step.pseudo_labels`. `teacher` is what `step.teacher` will be."""
        return None

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Weighted terms, which the trainer adds up."""
        return {}

    def stepped(self) -> None:
        """Runs after each step. `context.applied` says whether that step changed the weights."""

    def finish(self) -> None:
        """Runs once, after the stage's last step."""
