"""The default method: a burn-in on the source, then a teacher that labels the target for its student."""

from dataclasses import dataclass, replace

from daod.data import Dataset
from daod.data.dataset import median_size
from daod.detector.settings import DetectorSettings, HeadSettings, RpnSettings
from daod.loading.sampler import ImageSettings
from daod.methods import method
from daod.methods.sizes import SMALLEST_ANCHOR, TYPICAL, Resolution, Sizes, most_objects
from daod.techniques.augmentation import SourceAugmentation
from daod.techniques.distillation import Distillation
from daod.techniques.ema import Ema
from daod.techniques.histograms import Histograms
from daod.techniques.supervised import Supervised
from daod.techniques.target_search import TargetSearch
from daod.training.solver import Solver
from daod.training.stage import Stage, TechniqueSettings

ZOOMS = (0.75, 0.87, 1.0, 1.15, 1.33)
# A source whose classes each come in one size would teach the detector to tell them apart by it.
NARROW_SPREAD = 4
WIDE_ZOOMS = (0.55, 0.67, 0.82, 1.0, 1.22)
EPOCHS = 30  # how often the crops cover the source's pixels
CLASS_BALANCE = 0.6
RANDOM_CROPS = 0.1
STRONG = SourceAugmentation(invert=0.3)
SHORTER_BURN_IN = 4  # times, for a detector that starts from an earlier one
IMPORTED_FACTORS = (("backbone.body.conv1.", 0.0), ("backbone.body.layer1.", 0.0), ("backbone.body.", 0.2))
IMPORTED_LR = 1e-4
# With no labels to hold it, a student drifts. So it learns slowly, and its teacher remembers for long.
SOURCE_FREE_LR_FACTOR = 0.2
SOURCE_FREE_WINDOW = 0.5
TARGET_COLOURS = Histograms(chance=0.3, min_brightness=0.5)
FROZEN_STEM = (("backbone.body.stem_", 0.0), ("backbone.body.stages_0.", 0.0))  # under ConvNeXt's names


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What the method spends at one scale."""

    backbone: str
    steps: tuple[int, int]
    """The fewest and the most steps of both stages together. Between those, the amount of data decides."""
    burn_in_share: float
    batch_size: int
    resolution: Resolution
    crop_pixels: int
    strides: tuple[int, ...]
    channels: int
    regions: int
    proposals: int
    solver: Solver


SMALL = Budget(
    backbone="convnext_atto.d2_in1k",
    steps=(4800, 4800),
    burn_in_share=1 / 2,
    batch_size=2,
    resolution=Resolution(object_side=20, least_short_side=256, largest_object=512),
    crop_pixels=320 * 192,
    strides=(8, 16, 32),
    channels=96,
    regions=64,
    proposals=150,
    solver=replace(
        method.SHORT_SOLVER, warm_up=0.03, weight_decay=0.05, lr_factors=(*FROZEN_STEM, ("backbone.body.", 0.2))
    ),
)
DEMO = replace(
    SMALL,
    steps=(200, 200),
    resolution=Resolution(object_side=20, least_short_side=128, largest_object=160),
    crop_pixels=192 * 128,
    channels=32,
    regions=32,
    proposals=50,
)
PAPER = Budget(
    backbone="convnext_tiny.fb_in22k",
    steps=(3000, 60_000),
    burn_in_share=1 / 3,
    batch_size=4,
    resolution=Resolution(object_side=16, least_short_side=720, largest_object=1024),
    crop_pixels=1024 * 640,
    strides=(4, 8, 16, 32),
    channels=256,
    regions=256,
    proposals=1000,
    solver=replace(SMALL.solver, lr=2e-4, lr_factors=(("backbone.body.stem_", 0.1), ("backbone.body.", 0.25))),
)
BUDGETS = {"demo": DEMO, "small": SMALL, "paper": PAPER}


@dataclass(frozen=True, kw_only=True)
class Teacher(method.Method):
    """Self-training after ALDI, with the sizes of images and anchors taken from the source's boxes."""

    sizes: Sizes = TYPICAL
    adapt: bool = True
    """False keeps the augmentation, the averaging and the steps, and never looks at the target."""
    histograms: Histograms | None = TARGET_COLOURS
    distillation: Distillation = Distillation()  # noqa: RUF009
    source_free: bool = False
    """There is no source. The earlier detector is the first teacher, and the target is all that it learns from."""
    short_side: int | None = None
    """If given, images are resized to this, and not to what the source's boxes suggest."""

    def for_source(self, source: Dataset) -> "Teacher":
        return replace(self, sizes=Sizes.of(source), most_objects=most_objects(source))

    def for_target_alone(self, target: Dataset) -> "Teacher":
        """Without boxes to measure, the earlier detector's anchors say how large objects are."""
        assert self.start
        width, height = median_size(target)
        zoom = self.start.short_side / min(width, height)
        anchors = self.start.rpn.anchor_sizes
        small, large = min(anchors) / zoom, max(anchors) / zoom
        sizes = replace(TYPICAL, images=len(target), width=width, height=height, small=small, large=large)
        return replace(self, sizes=sizes, source_free=True)

    def continued(self) -> DetectorSettings:
        """Any pyramid serves. It is trained on as many regions as this scale can afford."""
        assert self.start
        start = self.start if self.start.is_imported else super().continued()
        own = self.detector()
        return replace(
            start.zoomed(own.short_side / start.short_side),
            image_size=start.image_size if self.source_free else own.image_size,
            rpn=replace(start.rpn, train_proposals=own.rpn.train_proposals),
            head=replace(start.head, samples=own.head.samples, foreground_fraction=own.head.foreground_fraction),
        )

    def following(self, detector: DetectorSettings) -> "Teacher":
        """Anchors and crops follow a changed image size."""
        return (
            self if detector.short_side == self.detector().short_side else replace(self, short_side=detector.short_side)
        )

    def _zoom(self) -> float:
        own_side = min(self.sizes.width, self.sizes.height)
        if self.short_side:
            return self.short_side / own_side
        resolution = BUDGETS[self.scale].resolution
        if self.start is None:
            return self.sizes.zoom(resolution)
        smallest_anchor = min(self.start.rpn.anchor_sizes)
        if self.source_free or self.start.is_imported:  # Its size is kept, unless that loses small objects.
            return max(self.start.short_side / own_side, min(smallest_anchor / self.sizes.small, 1))
        return self.sizes.zoom(resolution._replace(object_side=smallest_anchor / SMALLEST_ANCHOR))

    def detector(self) -> DetectorSettings:
        budget = BUDGETS[self.scale]
        short_side, long_side = self.sizes.sides(self._zoom())
        rpn = RpnSettings(
            anchor_sizes=self.sizes.anchors(self._zoom(), 2 * len(budget.strides)),
            anchor_ratios=self.sizes.ratios,
            channels=budget.channels,
            loss="quality",
            positive_iou=0.6,
            train_proposals=(4 * budget.proposals, budget.proposals),
            test_proposals=(8 * budget.proposals, budget.proposals),
        )
        return DetectorSettings(
            network="fpn",
            backbone=budget.backbone,
            strides=budget.strides,
            short_side=short_side,
            long_side=long_side,
            image_size=(self.sizes.width, self.sizes.height),
            rpn=rpn,
            head=HeadSettings(samples=budget.regions, foreground_fraction=0.5, min_score=0.01, nms_iou=0.5),
        )

    def _usual_lengths(self) -> tuple[int, int]:
        """The steps of the burn-in and of the second stage."""
        budget, sizes = BUDGETS[self.scale], self.sizes
        crops = sizes.images * max(sizes.width * sizes.height * self._zoom() ** 2 / budget.crop_pixels, 1)
        fewest, most = budget.steps
        steps = min(max(round(EPOCHS * crops / budget.batch_size), fewest), most)
        burn_in = round(budget.burn_in_share * steps)
        return burn_in // SHORTER_BURN_IN if self.start else burn_in, steps - burn_in

    def stages(self) -> tuple[Stage, ...]:
        budget = BUDGETS[self.scale]
        crop = self.sizes.crop(self._zoom(), budget.crop_pixels)
        zooms = WIDE_ZOOMS if self.sizes.spread < NARROW_SPREAD else ZOOMS
        images = ImageSettings(
            batch_size=budget.batch_size, zooms=zooms, crop=crop, class_balance=CLASS_BALANCE, random_crops=RANDOM_CROPS
        )
        solver = budget.solver
        if self.start and self.start.is_imported:
            solver = replace(solver, lr=IMPORTED_LR, lr_factors=IMPORTED_FACTORS)
        if self.source_free:
            (steps,) = self.lengths(self._usual_lengths()[1])
            slow = replace(solver, lr=SOURCE_FREE_LR_FACTOR * solver.lr)
            alone = (Ema(window=SOURCE_FREE_WINDOW), TargetSearch(), self.distillation)
            return (Stage(name="teacher", steps=steps, solver=slow, images=images, techniques=alone),)

        burn_in_steps, teacher_steps = self.lengths(*self._usual_lengths())
        supervised: tuple[TechniqueSettings, ...] = (STRONG, Supervised(), Ema())
        burn_in = Stage(name="burn-in", steps=burn_in_steps, solver=solver, images=images, techniques=supervised)
        second = replace(burn_in, name="source-only", steps=teacher_steps, continues=True)
        if self.adapt:
            techniques = (self.histograms, *supervised, TargetSearch(), self.distillation)
            second = replace(second, name="teacher", techniques=tuple(filter(None, techniques)))
        return burn_in, second
