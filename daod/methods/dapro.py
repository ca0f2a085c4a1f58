"""DA-Pro: Learning Domain-Aware Detection Head with Prompt Tuning (Li et al., NeurIPS 2023)."""

from dataclasses import dataclass, replace

from daod.detector.settings import CLIP_WEIGHTS, DetectorSettings, HeadSettings, RpnSettings
from daod.methods import method
from daod.techniques.adversarial import Adversarial, Discriminator
from daod.techniques.centring import CentredLogits
from daod.techniques.prompts import Prompts
from daod.techniques.supervised import Supervised
from daod.training.solver import FROZEN_DETECTOR, Solver
from daod.training.stage import Stage
from daod.training.views import ViewSettings

LENGTHS = {"paper": (55_000, 25_000, 25_000), "small": (400, 200, 400), "demo": (120, 40, 200)}
REGIONS = {"paper": 512, "small": 24, "demo": 12}
STORED_VIEWS = {"paper": None, "small": 160, "demo": 48}
TEST_PROPOSALS = {"small": 50, "demo": 16}
PAPER_RPN = RpnSettings(anchor_sizes=(32, 64, 128, 256, 512), train_proposals=(6000, 1000), test_proposals=(6000, 1000))
PAPER_WARM_UP = 5000
FROZEN_STEM = (("backbone.conv", 0.0), ("backbone.layer1.", 0.0))
PAPER_SOLVER = Solver(kind="sgd", rate=2e-3, layer_rates=FROZEN_STEM, weight_decay=1e-4)
SHORT_SOLVER = replace(
    method.SHORT_SOLVER,
    layer_rates=(
        *FROZEN_STEM,
        ("backbone.", 2e-5),
        ("head.layer4.", 1e-5),
        ("head.attnpool.", 2e-6),
        ("rpn.conv.", 1e-4),
        ("head.regressor.", 5e-3),
    ),
)
SHORT_PROMPT_RATE = 2e-3


@dataclass(frozen=True, kw_only=True)
class DaPro(method.Method):
    """The paper's full method. Its other rows switch parts off."""

    weights: str = CLIP_WEIGHTS
    adapt: bool = True
    """False trains the second stage without its discriminator."""
    adversarial_weight: float = 0.1
    prompts: Prompts | None = Prompts()  # noqa: RUF009
    """None gives the Baseline."""
    short_sides: tuple[int, ...] = tuple(range(800, 1025, 32))
    """At `paper` scale. The first is also the size at test time."""
    long_side: int = 1333

    def _views(self) -> ViewSettings:
        return method.VIEWS.get(self.scale) or ViewSettings(
            batch=2, short_sides=self.short_sides, long_side=self.long_side
        )

    def detector(self) -> DetectorSettings:
        views, rpn, fraction = self._views(), PAPER_RPN, 0.25
        if self.scale != "paper":
            rpn, fraction = method.RPN[self.scale], 0.5
            rpn = replace(rpn, test_proposals=(rpn.test_proposals[0], TEST_PROPOSALS[self.scale]), channels=256)
        return DetectorSettings(
            network="clip-rn50",
            short_side=views.short_sides[0],
            long_side=views.long_side,
            rpn=replace(rpn, standardise=True),
            head=HeadSettings(samples=REGIONS[self.scale], foreground_fraction=fraction, min_score=0.001, nms_iou=0.5),
        )

    def stages(self) -> tuple[Stage, ...]:
        usual, paper = LENGTHS[self.scale], self.scale == "paper"
        first, second, third = (
            Stage(
                name="source-only",
                steps=range(length),
                schedule=length,
                solver=replace(PAPER_SOLVER, warm_up=PAPER_WARM_UP / full) if paper else SHORT_SOLVER,
                views=self._views(),
                techniques=(Supervised(),),
            )
            for length, full in zip(self.lengths(*usual), usual, strict=True)
        )
        if not paper:
            first = replace(first, techniques=(CentredLogits(), Supervised()))
        if self.adapt:
            adversarial = Adversarial(
                discriminators=(Discriminator("top", "normalised pixel", 1.0),), weight=self.adversarial_weight
            )
            second = replace(second, name="adversarial", techniques=(Supervised(), adversarial))
        if not self.prompts:
            return first, second
        prompts = replace(
            self.prompts, stored_views=STORED_VIEWS[self.scale], stored_regions=None if paper else REGIONS[self.scale]
        )
        third = replace(
            third,
            name="prompts",
            solver=replace(
                third.solver, layer_rates=FROZEN_DETECTOR, rate=third.solver.rate if paper else SHORT_PROMPT_RATE
            ),
            views=replace(third.views, batch=2, short_sides=third.views.short_sides[:1]),  # a finite set, to store
            techniques=(prompts,),
        )
        return first, second, third
