"""What a run is made of. A method is a list of stages, and a stage trains with a list of techniques."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from daod.detector.boxes import Objects
from daod.detector.faster_rcnn import FasterRcnn, Pass
from daod.detector.settings import DetectorSettings
from daod.training.solver import Solver
from daod.training.views import Example, Feed, ViewSettings


def seed_torch(*numbers: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


class TechniqueSettings:
    """The base of each technique's settings, which are a frozen dataclass."""

    uses_target: ClassVar[bool] = True
    cost: ClassVar[float] = 0.0
    """Roughly the time that it adds to a step, where the detection loss takes 1. It only serves estimates."""

    def build(self, context: Context) -> Technique:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    steps: range
    """Its part of the schedule. A stage that starts after step 0 takes over the optimisers of the one before."""
    schedule: int
    """The length of the solver's schedule."""
    solver: Solver
    views: ViewSettings
    techniques: tuple[TechniqueSettings, ...]

    @property
    def uses_target(self) -> bool:
        return any(technique.uses_target for technique in self.techniques)

    @property
    def cost(self) -> float:
        return sum(technique.cost for technique in self.techniques)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    detector: DetectorSettings
    weights: str
    """A safetensors file, or the name of a published repository."""
    stages: tuple[Stage, ...]


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a technique may use during one stage. The target feed has no labels."""

    detector: FasterRcnn
    stage: Stage
    source: Feed
    target: Feed
    weights: Path
    cache: Path
    """A folder that belongs to the detector as the stage finds it, for what several stages can share."""
    seed: int


@dataclass
class Step:
    """One training step. Images are decoded, and go through the detector, only if a technique asks for them."""

    context: Context
    number: int

    @cached_property
    def source_examples(self) -> list[Example]:
        return self.context.source.examples(self.number, self.context.detector.device)

    @cached_property
    def target_examples(self) -> list[Example]:
        return self.context.target.examples(self.number, self.context.detector.device)

    @property
    def truth(self) -> list[Objects]:
        return [example.objects for example in self.source_examples]

    @cached_property
    def source(self) -> Pass:
        return Pass(self.context.detector, [example.image for example in self.source_examples])

    @cached_property
    def target(self) -> Pass:
        return Pass(self.context.detector, [example.image for example in self.target_examples])


class Technique(nn.Module):
    """Adds loss terms to a step, and owns its state: whatever is in `state_dict()` is checkpointed."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def optimizer(self) -> torch.optim.Optimizer | None:
        """For the technique's own parameters."""
        return None

    def prepare(self, step: Step) -> None:
        """Runs for every technique before any loss, and may change what the step's passes will see."""

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Weighted terms, which the trainer adds up."""
        return {}

    def stepped(self) -> None:
        """Runs after each update of the weights, and not after a step that was skipped."""

    def finish(self) -> None:
        """Runs once, after the stage's last step."""
