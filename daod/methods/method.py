"""What the methods have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from daod.data import Dataset
from daod.detector.backbones.timm_features import published_config
from daod.detector.pretrained import sized_for
from daod.detector.settings import DetectorSettings, RpnSettings
from daod.errors import DaodError
from daod.loading.sampler import ImageSettings
from daod.training.recipe import Recipe, with_overrides
from daod.training.solver import Solver
from daod.training.stage import Stage, TechniqueSettings

Scale = Literal["demo", "small", "paper"]

# Below `paper` scale, both papers' methods see the same images and propose alike.
SIDES = {"small": (360, 800), "demo": (128, 192)}
IMAGES = {"small": ImageSettings(batch_size=1, crop=(400, 176)), "demo": ImageSettings(batch_size=1)}
RPN = {
    "small": RpnSettings(
        anchor_sizes=(24, 48, 96, 192), positive_iou=0.5, train_proposals=(1000, 200), test_proposals=(1500, 100)
    ),
    "demo": RpnSettings(anchor_sizes=(32, 56), positive_iou=0.5, train_proposals=(300, 60), test_proposals=(300, 16)),
}
SHORT_SOLVER = Solver(optimizer="adamw", lr=1e-3, weight_decay=1e-4, warm_up=0.08, decay="cosine", max_norm=10)

DETECTIONS_PER_OBJECT = 1.5  # of the most crowded training image


@dataclass(frozen=True, kw_only=True)
class Method:
    """A few settings that expand into a whole recipe."""

    scale: Scale = "paper"
    steps: int | None = None
    """The total over all stages, which shrink in proportion. By default it is the scale's own."""
    weights: str | None = None
    """A file with the tensors of the network's published weights, in their place."""
    start: DetectorSettings | None = None
    """The settings of an earlier detector that training starts from, with its network and its anchors."""
    most_objects: int = 0
    """The objects in the most crowded training image. If they are many, more detections are allowed."""
    extra_techniques: tuple[TechniqueSettings, ...] = ()
    """A user's own techniques, which join the last stage."""
    overrides: tuple[str, ...] = ()
    """Changes to the recipe, each as KEY=VALUE."""

    def detector(self) -> DetectorSettings:
        raise NotImplementedError

    def stages(self) -> tuple[Stage, ...]:
        raise NotImplementedError

    def continued(self) -> DetectorSettings:
        """The earlier detector's settings, for this method to go on with."""
        assert self.start
        if self.start.network != self.detector().network:
            raise DaodError(f"--init: this method trains a {self.detector().network} network, not {self.start.network}")
        return self.start

    def for_source(self, source: Dataset) -> "Method":
        """The method with whatever it takes from its training data."""
        return self

    def following(self, detector: DetectorSettings) -> "Method":
        """The method for a detector that was changed by `overrides`, with the settings that depend on it adjusted."""
        return self

    def usual_recipe(self, classes: Sequence[str]) -> Recipe:
        """The recipe without `overrides`, and at the size of the published network."""
        detector = replace(self.continued() if self.start else self.detector(), classes=tuple(classes))
        needed = round(DETECTIONS_PER_OBJECT * self.most_objects)
        detector = detector.with_max_detections(max(needed, detector.head.max_detections))
        *earlier, last = self.stages()
        last = replace(last, techniques=(*last.techniques, *self.extra_techniques))
        return Recipe(detector=detector, stages=(*earlier, last))

    def recipe(self, classes: Sequence[str]) -> Recipe:
        usual = self.usual_recipe(classes)
        changed = with_overrides(usual, self.overrides).detector
        if changed.backbone != usual.detector.backbone:
            published_config(changed.backbone or "")  # which refuses a name that timm does not know
        recipe = with_overrides(self.following(changed).usual_recipe(classes), self.overrides)
        if self.weights and not self.start and changed.backbone == usual.detector.backbone:
            recipe = replace(recipe, detector=sized_for(recipe.detector, self.weights))
        return recipe

    def lengths(self, *usual: int) -> list[int]:
        """The stages' lengths, given those that the scale usually has. No stage is left empty."""
        if self.steps is not None and self.steps < 1:
            raise DaodError(f"--steps must be at least 1, not {self.steps}")
        total = self.steps or sum(usual)
        later = [max(round(total * length / sum(usual)), 1) for length in usual[1:]]
        return [max(total - sum(later), 1), *later]
