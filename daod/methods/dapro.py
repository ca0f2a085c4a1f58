"""DA-Pro: Learning Domain-Aware Detection Head with Prompt Tuning (Li et al., NeurIPS 2023)."""

from dataclasses import dataclass, replace

from daod.detector.settings import CLIP_WEIGHTS, DetectorSettings, HeadSettings, RpnSettings
from daod.methods import method
from daod.methods.teacher import LOOK
from daod.techniques.adversarial import Adversarial, Discriminator
from daod.techniques.augmentation import Augmented
from daod.techniques.averaging import Averaged
from daod.techniques.centring import CentredLogits
from daod.techniques.distillation import Distilled
from daod.techniques.fixed_prompt import FixedPrompt
from daod.techniques.prompts import Prompts
from daod.techniques.supervised import Supervised
from daod.training.solver import FROZEN_DETECTOR, Solver
from daod.training.stage import Stage
from daod.training.views import ViewSettings

LENGTHS = {"paper": (55_000, 25_000, 25_000), "small": (480, 120, 400), "demo": (120, 30, 150)}
REGIONS = {"paper": 512, "small": 24, "demo": 12}
STORED_VIEWS = {"paper": None, "small": 160, "demo": 48}
RPN = {
    "paper": RpnSettings(
        anchor_sizes=(32, 64, 128, 256, 512), train_proposals=(6000, 1000), test_proposals=(6000, 1000)
    ),
    # Each region costs a pass through `layer4`, so there are few, and they overlap less.
    "small": replace(
        method.RPN["small"], channels=256, nms_iou=0.55, train_proposals=(1000, 60), test_proposals=(1500, 30)
    ),
    "demo": replace(
        method.RPN["demo"], channels=256, nms_iou=0.55, train_proposals=(300, 20), test_proposals=(300, 10)
    ),
}

FROZEN_STEM = (("backbone.conv", 0.0), ("backbone.layer1.", 0.0))
PAPER_SOLVERS = tuple(
    Solver(kind="sgd", rate=2e-3, layer_rates=rates, weight_decay=1e-4, warm_up=5000 / length)
    for rates, length in zip((FROZEN_STEM, FROZEN_STEM, FROZEN_DETECTOR), LENGTHS["paper"], strict=True)
)
# In a few hundred steps CLIP's convolutions lose more than they learn, so only the second stage moves them, a little.
HEAD_RATES = (
    ("head.layer4.", 0.0),
    ("head.attnpool.c_proj.", 5e-5),
    ("head.attnpool.", 3e-4),
    ("head.regressor.", 1e-2),
    ("rpn.conv.", 2e-4),
)
SHORT_SOLVERS = (
    replace(method.SHORT_SOLVER, layer_rates=(("backbone.", 0.0), *HEAD_RATES)),
    replace(
        method.SHORT_SOLVER,
        rate=3e-4,
        layer_rates=(*FROZEN_STEM, ("backbone.", 1e-6), *((name, 0.3 * rate) for name, rate in HEAD_RATES)),
    ),
    replace(method.SHORT_SOLVER, rate=2e-3, layer_rates=FROZEN_DETECTOR),
)


@dataclass(frozen=True, kw_only=True)
class DaPro(method.Method):
    """The paper's full method. Its other rows switch parts off."""

    usual_weights = CLIP_WEIGHTS

    adapt: bool = True
    """False trains the second stage without its discriminator."""
    discriminator: Discriminator = Discriminator("top", "normalised pixel", 0.1)  # noqa: RUF009
    distilled: Distilled | None = None
    """If given, the second stage has a teacher in place of the discriminator. That is not the paper's method."""
    prompts: Prompts | FixedPrompt | None = Prompts()  # noqa: RUF009
    """None gives the Baseline."""
    short_sides: tuple[int, ...] = tuple(range(800, 1025, 32))
    """At `paper` scale. The first is also the size at test time."""
    long_side: int = 1333

    def _views(self) -> ViewSettings:
        return method.VIEWS.get(self.scale) or ViewSettings(
            batch=2, short_sides=self.short_sides, long_side=self.long_side
        )

    def detector(self) -> DetectorSettings:
        views, fraction = self._views(), 0.25 if self.scale == "paper" else 0.5
        return DetectorSettings(
            network="clip-rn50",
            short_side=views.short_sides[0],
            long_side=views.long_side,
            rpn=replace(RPN[self.scale], standardise=True),
            head=HeadSettings(samples=REGIONS[self.scale], foreground_fraction=fraction, min_score=0.001, nms_iou=0.5),
        )

    def stages(self) -> tuple[Stage, ...]:
        paper = self.scale == "paper"
        first, second, third = (
            Stage(
                name="source-only",
                steps=range(length),
                schedule=length,
                solver=solver,
                views=self._views(),
                techniques=(Supervised(),),
            )
            for length, solver in zip(
                self.lengths(*LENGTHS[self.scale]), PAPER_SOLVERS if paper else SHORT_SOLVERS, strict=True
            )
        )
        if not paper:
            first = replace(first, techniques=(CentredLogits(), Supervised()))
        if self.adapt and self.distilled:
            teaching = (LOOK, Augmented(), Supervised(), Averaged(), self.distilled)
            second = replace(second, name="teacher", techniques=teaching)
        elif self.adapt:
            adversarial = Adversarial(discriminators=(self.discriminator,))
            second = replace(second, name="adversarial", techniques=(Supervised(), adversarial))
        return first, second, *self._prompt_stages(third)

    def _prompt_stages(self, stage: Stage) -> tuple[Stage, ...]:
        if not isinstance(self.prompts, Prompts):
            return (replace(stage, name="wording", steps=range(0), techniques=(self.prompts,)),) if self.prompts else ()
        regions = None if self.scale == "paper" else REGIONS[self.scale]
        prompts = replace(self.prompts, stored_views=STORED_VIEWS[self.scale], stored_regions=regions)
        views = replace(stage.views, batch=2, short_sides=stage.views.short_sides[:1])  # a finite set, to be stored
        tuning = replace(stage, name="prompts", views=views, techniques=(replace(prompts, ensemble=True),))
        if prompts.ensemble:
            return (tuning,)
        # The ensemble has no say in training, so both rows share the tuning, and a stage of no steps takes its tokens.
        return tuning, replace(tuning, name="last-tokens", steps=stage.steps[stage.schedule :], techniques=(prompts,))
