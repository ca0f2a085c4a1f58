"""The detection loss on the labelled source images."""

from dataclasses import dataclass

from torch import Tensor

from daod.training.stage import Context, Step, Technique, TechniqueSettings


@dataclass(frozen=True)
class Supervised(TechniqueSettings):
    uses_target = False
    cost = 1.0

    def build(self, context: Context) -> Technique:
        return DetectionLoss(context)


class DetectionLoss(Technique):
    def losses(self, step: Step) -> dict[str, Tensor]:
        return self.context.detector.losses(step.source, step.truth)
