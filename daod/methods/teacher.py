"""The default method: a burn-in on the source, then a teacher that labels the target for its student."""

from dataclasses import dataclass, replace

from daod.detector.settings import LARGE_CONVNEXT, SMALL_CONVNEXT, DetectorSettings, HeadSettings, RpnSettings
from daod.methods import method
from daod.methods.sizes import Sizes
from daod.techniques.augmentation import Augmented
from daod.techniques.averaging import Averaged
from daod.techniques.distillation import Distilled
from daod.techniques.prototypes import Prototypes
from daod.techniques.style import Histograms
from daod.techniques.supervised import Supervised
from daod.training.solver import Solver
from daod.training.stage import Stage, TechniqueSettings
from daod.training.views import ViewSettings

ZOOMS = (0.75, 0.87, 1.0, 1.15, 1.33)
LOOK = Histograms(chance=0.3, min_brightness=0.5)
FROZEN_STEM = (("backbone.stem.", 0.0), ("backbone.stages.0.", 0.0))


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a scale spends."""

    weights: str
    lengths: tuple[int, int]
    """Of the burn-in and of the self-training."""
    batch: int
    resolution: tuple[int, int, int]
    """The side wanted for small objects, the least short side of an image, and its most pixels."""
    crop_pixels: int | None
    strides: tuple[int, ...]
    channels: int
    regions: int
    proposals: int
    solver: Solver


_SHORT = Budget(
    weights=SMALL_CONVNEXT,
    lengths=(2400, 2400),
    batch=2,
    resolution=(20, 256, 600_000),
    crop_pixels=320 * 192,
    strides=(8, 16, 32),
    channels=96,
    regions=64,
    proposals=150,
    solver=replace(
        method.SHORT_SOLVER, warm_up=0.03, weight_decay=0.05, layer_rates=(*FROZEN_STEM, ("backbone.stages.", 2e-4))
    ),
)
BUDGETS = {
    "demo": replace(
        _SHORT,
        lengths=(100, 100),
        resolution=(20, 128, 192 * 128),
        crop_pixels=None,
        channels=32,
        regions=32,
        proposals=50,
    ),
    "small": _SHORT,
    "paper": Budget(
        weights=LARGE_CONVNEXT,
        lengths=(10_000, 20_000),
        batch=4,
        resolution=(32, 600, 2048 * 1024),
        crop_pixels=1024 * 640,
        strides=(4, 8, 16, 32),
        channels=256,
        regions=256,
        proposals=1000,
        solver=replace(_SHORT.solver, rate=2e-4, layer_rates=(("backbone.stem.", 2e-5), ("backbone.stages.", 5e-5))),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Teacher(method.Method):
    sizes: Sizes
    adapt: bool = True
    """False keeps the augmentation, the averaging and the steps, and never looks at the target."""
    histograms: Histograms | None = LOOK
    distilled: Distilled = Distilled()  # noqa: RUF009
    prototypes: Prototypes | None = None

    @property
    def usual_weights(self) -> str:
        return BUDGETS[self.scale].weights

    def detector(self) -> DetectorSettings:
        budget = BUDGETS[self.scale]
        zoom, count = self.sizes.zoom(*budget.resolution), budget.proposals
        short_side, long_side = self.sizes.sides(zoom)
        rpn = RpnSettings(
            anchor_sizes=self.sizes.anchors(zoom, 2 * len(budget.strides)),
            anchor_ratios=self.sizes.ratios,
            channels=budget.channels,
            positive_iou=0.6,
            train_proposals=(4 * count, count),
            test_proposals=(8 * count, count),
        )
        return DetectorSettings(
            network="convnext-fpn",
            strides=budget.strides,
            short_side=short_side,
            long_side=long_side,
            rpn=rpn,
            head=HeadSettings(samples=budget.regions, foreground_fraction=0.5, min_score=0.01, nms_iou=0.5),
        )

    def stages(self) -> tuple[Stage, ...]:
        budget, detector = BUDGETS[self.scale], self.detector()
        (early, late), zoom = self.lengths(*budget.lengths), self.sizes.zoom(*budget.resolution)
        views = ViewSettings(
            batch=budget.batch,
            short_sides=tuple(round(detector.short_side * factor) for factor in ZOOMS),
            long_side=round(detector.long_side * ZOOMS[-1]),
            crop=self.sizes.crop(zoom, budget.crop_pixels) if budget.crop_pixels else None,
        )
        supervised: tuple[TechniqueSettings, ...] = (Augmented(), Supervised(), Averaged())
        steps = range(early + late)
        burn_in = Stage(
            name="burn-in",
            steps=steps[:early],
            schedule=len(steps),
            solver=budget.solver,
            views=views,
            techniques=supervised,
        )
        if not self.adapt:
            return burn_in, replace(burn_in, name="source-only", steps=steps[early:])
        adapting = (*filter(None, [self.histograms]), *supervised, self.distilled, *filter(None, [self.prototypes]))
        return burn_in, replace(burn_in, name="teacher", steps=steps[early:], techniques=adapting)
