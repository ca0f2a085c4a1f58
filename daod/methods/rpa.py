"""RPA: RPN Prototype Alignment for Domain Adaptive Object Detector (Zhang, Wang and Mao, CVPR 2021)."""

from dataclasses import dataclass, replace

from daod.detector.settings import VGG16_WEIGHTS, DetectorSettings, HeadSettings, RpnSettings
from daod.methods import method
from daod.techniques.adversarial import Adversarial, Discriminator
from daod.techniques.prototypes import Prototypes
from daod.techniques.pseudo_labels import PseudoLabels
from daod.techniques.rpn_self_training import RpnSelfTraining
from daod.techniques.style import AdaIn, Histograms
from daod.techniques.supervised import Supervised
from daod.training.solver import Solver
from daod.training.stage import Stage, TechniqueSettings
from daod.training.views import ViewSettings

LENGTHS = {"paper": (25_000, 55_000), "small": (140, 308), "demo": (30, 66)}  # before and with alignment
RELEASED_LENGTHS = (25_000, 56_000)
REGIONS = {"small": 64, "demo": 16}
VIEWS = method.VIEWS | {"paper": ViewSettings(batch=1, short_sides=(600,), long_side=4000, crop=(1200, 4000))}
RPN = method.RPN | {
    "paper": RpnSettings(
        anchor_sizes=(128, 256, 512),
        ignore_border_anchors=True,
        train_proposals=(12_000, 2000),
        test_proposals=(6000, 300),
    )
}
PAPER_HEAD = HeadSettings(samples=256, smooth_l1_beta=1.0, dropout=0.5, min_score=0.0, nms_iou=0.3)
PAPER_SOLVER = Solver(kind="sgd", rate=1e-3, weight_decay=5e-4, decay="step")
SHORT_ADVERSARIAL_WEIGHT = 0.1
SHORT_FOREGROUND = 8  # aligned proposals per image
FROZEN_BLOCKS = tuple((f"backbone.features.{layer}.", 0.0) for layer in (0, 2, 5, 7))
SHORT_SOLVER = replace(
    method.SHORT_SOLVER, layer_rates=(*FROZEN_BLOCKS, ("backbone.", 7e-5), ("head.fc", 7e-5), ("rpn.conv.", 2e-4))
)


@dataclass(frozen=True, kw_only=True)
class Rpa(method.Method):
    """The paper's final model. Its other rows switch parts off."""

    usual_weights = VGG16_WEIGHTS

    adapt: bool = True
    """False trains on the source alone."""
    histograms: bool = True
    """Give source images the target's histograms, where the paper translates them with CycleGAN."""
    adversarial_weight: float = 1.0
    """λ1. Below `paper` scale it is at most SHORT_ADVERSARIAL_WEIGHT."""
    patch_discriminators: bool = False
    """D2 and D3 judge each position, as the authors' code has it for Cityscapes to KITTI."""
    pseudo_labels: PseudoLabels = PseudoLabels()  # noqa: RUF009
    alignment: Prototypes | RpnSelfTraining | None = Prototypes()  # noqa: RUF009
    """What uses the pseudo-labels. None gives the Baseline."""
    released: bool = False
    """As in the authors' code for every scenario: 81,000 steps, 30 boxes an image, one label for both domains in D2
    and D3."""

    def detector(self) -> DetectorSettings:
        views, head = VIEWS[self.scale], PAPER_HEAD
        if self.scale != "paper":
            head = replace(
                head, samples=REGIONS[self.scale], foreground_fraction=0.5, smooth_l1_beta=1 / 9, dropout=0.0
            )
        rpn = replace(RPN[self.scale], smooth_l1_beta=1 / 9)
        return DetectorSettings(
            network="vgg16", short_side=views.short_sides[0], long_side=views.long_side, rpn=rpn, head=head
        )

    def _baseline(self) -> tuple[TechniqueSettings, ...]:
        """Eq. 3, with AdaIN."""
        paper = self.scale == "paper"
        weight = self.adversarial_weight if paper else min(self.adversarial_weight, SHORT_ADVERSARIAL_WEIGHT)
        discriminators = (
            Discriminator("relu3_2", "pixel", 0.5),
            *(
                Discriminator(name, "patch" if self.patch_discriminators else "image", share, int(not self.released))
                for name, share in (("relu4_2", 0.075), ("top", 0.5))
            ),
        )
        adversarial = Adversarial(discriminators=discriminators, weight=weight, adam_rate=1e-4)
        return (
            *([Histograms()] if self.histograms else []),
            AdaIn(memory=0.0 if paper else 0.95),
            Supervised(),
            adversarial,
        )

    def stages(self) -> tuple[Stage, ...]:
        paper = self.scale == "paper"
        early, late = self.lengths(*(RELEASED_LENGTHS if paper and self.released else LENGTHS[self.scale]))
        solver = replace(PAPER_SOLVER, step_at=50 / 81) if self.released else PAPER_SOLVER
        whole = Stage(
            name="source-only",
            steps=range(early + late),
            schedule=early + late,
            solver=solver if paper else SHORT_SOLVER,
            views=replace(VIEWS[self.scale], max_objects=30 if self.released else None),
            techniques=(Supervised(),),
        )
        if not self.adapt:
            return (whole,)
        first = replace(whole, name="adversarial", steps=whole.steps[:early], techniques=self._baseline())
        second = replace(first, name="baseline", steps=whole.steps[early:])
        if alignment := self.alignment:
            if isinstance(alignment, Prototypes) and not paper:
                alignment = replace(alignment, max_foreground=SHORT_FOREGROUND)
            second = replace(second, name="alignment", techniques=(*first.techniques, self.pseudo_labels, alignment))
        return first, second
