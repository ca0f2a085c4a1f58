"""Moving averages of weights: the detector's, which is the teacher and the final model, and DA-Pro's tokens'."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from daod.training.stage import Context, Technique, TechniqueSettings


class MovingAverage(nn.Module):
    """With `warm_up` it is the plain mean of all updates so far, while that forgets faster (DA-Pro's Eq. 14)."""

    def __init__(self, decay: float, *, warm_up: bool) -> None:
        super().__init__()
        self.decay, self.warm_up, self.updates = decay, warm_up, 0

    @torch.no_grad()
    def update(self, averages: Iterable[Tensor], values: Iterable[Tensor]) -> None:
        self.updates += 1
        torch._foreach_lerp_(list(averages), list(values), max(1 - self.decay, self.warm_up / self.updates))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)


@dataclass(frozen=True)
class Averaged(TechniqueSettings):
    uses_target = False

    window: float = 0.04
    """The part of the schedule that the average spans."""

    def build(self, context: Context) -> Technique:
        return Averaging(context, self)


class Averaging(Technique):
    def __init__(self, context: Context, settings: Averaged) -> None:
        super().__init__(context)
        self.average = context.roles.teacher = copy.deepcopy(context.detector).requires_grad_(False)
        self.rule = MovingAverage(1 - 1 / context.stage.part(settings.window), warm_up=True)

    def train(self, mode: bool = True) -> "Averaging":
        return super().train(False)

    def stepped(self) -> None:
        pairs = zip(self.average.parameters(), self.context.detector.parameters(), strict=True)
        self.rule.update(*zip(*((average, value) for average, value in pairs if value.requires_grad), strict=True))

    def finish(self) -> None:
        if self.context.stage.steps.stop == self.context.stage.schedule:
            self.context.detector.load_state_dict(self.average.state_dict())
