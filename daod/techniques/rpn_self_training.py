"""Pseudo-labels as the RPN's own targets, which RPA's Table 4 sets against its prototypes."""

from dataclasses import dataclass

from torch import Tensor

from daod.detector.outputs import Depth
from daod.training.stage import Context, Step, Technique, TechniqueSettings


@dataclass(frozen=True)
class RpnSelfTraining(TechniqueSettings):
    """Adds the RPN's loss on the target. It needs a technique that labels the target."""

    key = "rpn_self_training"
    source_depth = Depth.NOTHING
    target_depth = Depth.RPN
    cost = 0.1

    boxes: bool
    """Train the regression as well as the classification."""

    def build(self, context: Context) -> Technique:
        return TargetRpnLoss(context, self)


class TargetRpnLoss(Technique):
    """See `RpnSelfTraining`."""

    def __init__(self, context: Context, settings: RpnSelfTraining) -> None:
        super().__init__(context)
        self.names = ("rpn_class", "rpn_box") if settings.boxes else ("rpn_class",)

    def losses(self, step: Step) -> dict[str, Tensor]:
        losses = self.context.detector.rpn_losses(step.target.rpn, step.target.images.sizes, step.pseudo_labels)
        return {f"{name}_target": losses[name] for name in self.names}
