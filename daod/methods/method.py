"""What the methods have in common."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from daod.detector.pretrained import sizes_of
from daod.detector.settings import DetectorSettings, RpnSettings
from daod.errors import DaodError
from daod.training.solver import Solver
from daod.training.stage import Recipe, Stage
from daod.training.views import ViewSettings

Scale = Literal["demo", "small", "paper"]

# Below `paper`, both methods see the same images and propose alike.
VIEWS = {
    "small": ViewSettings(batch=1, short_sides=(360,), long_side=800, crop=(400, 176)),
    "demo": ViewSettings(batch=1, short_sides=(128,), long_side=192),
}
RPN = {
    "small": RpnSettings(
        anchor_sizes=(24, 48, 96, 192), positive_iou=0.5, train_proposals=(1000, 200), test_proposals=(1500, 100)
    ),
    "demo": RpnSettings(anchor_sizes=(32, 56), positive_iou=0.5, train_proposals=(300, 60), test_proposals=(300, 16)),
}

SHORT_SOLVER = Solver(kind="adamw", rate=1e-3, weight_decay=1e-4, warm_up=0.08, decay="cosine", max_norm=10)


@dataclass(frozen=True, kw_only=True)
class Method:
    scale: Scale = "paper"
    steps: int | None = None
    """The total over all stages, which shrink in proportion. By default, the scale's own."""
    weights: str | None = None
    """A file with the tensors of the method's usual published weights, in their place."""

    @property
    def usual_weights(self) -> str:
        raise NotImplementedError

    def recipe(self, classes: Sequence[str]) -> Recipe:
        weights = self.weights or self.usual_weights
        detector = dataclasses.replace(self.detector(), classes=tuple(classes), **sizes_of(weights))
        return Recipe(detector=detector, weights=weights, stages=self.stages())

    def detector(self) -> DetectorSettings:
        raise NotImplementedError

    def stages(self) -> tuple[Stage, ...]:
        raise NotImplementedError

    def lengths(self, *usual: int) -> list[int]:
        """The stages' lengths, given those that the scale usually has. No stage is left empty."""
        if self.steps is not None and self.steps < 1:
            raise DaodError(f"--steps must be at least 1, not {self.steps}")
        total = self.steps or sum(usual)
        later = [max(round(total * length / sum(usual)), 1) for length in usual[1:]]
        return [max(total - sum(later), 1), *later]
