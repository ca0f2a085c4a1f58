"""DA-Pro: Learning Domain-Aware Detection Head with Prompt Tuning (Li et al., NeurIPS 2023)."""

from dataclasses import dataclass, replace

from daod.detector.settings import DetectorSettings, HeadSettings, RpnSettings
from daod.loading.sampler import ImageSettings
from daod.methods import method
from daod.techniques.adversarial import Adversarial, Discriminator
from daod.techniques.centring import CentredLogits
from daod.techniques.fixed_prompt import FixedPrompt
from daod.techniques.prompts import Prompts
from daod.techniques.supervised import Supervised
from daod.training.solver import FROZEN_DETECTOR, Solver
from daod.training.stage import Stage

# Each of these has three entries: for training on the source, for adapting, and for tuning the prompts.
LENGTHS = {"paper": (55_000, 25_000, 25_000), "small": (1200, 120, 400), "demo": (120, 30, 150)}
FROZEN_STEM = (("backbone.body.conv", 0.0), ("backbone.body.layer1.", 0.0))
# CLIP's gradients are many times as large as its weights, whose batch norms are frozen. At the paper's rate they make
# training diverge, even when clipped. So the pretrained layers learn at a twentieth of that rate.
CLIP_FACTORS = (*FROZEN_STEM, ("backbone.", 0.05), ("head.layer4.", 0.05), ("head.attnpool.", 0.05))
PAPER_SOLVER = Solver(optimizer="sgd", lr=2e-3, weight_decay=1e-4)
WARM_UP_STEPS = 5000
PAPER_SOLVERS = (
    replace(PAPER_SOLVER, lr_factors=CLIP_FACTORS, max_norm=5.0, warm_up=WARM_UP_STEPS / LENGTHS["paper"][0]),
    replace(PAPER_SOLVER, lr_factors=CLIP_FACTORS, max_norm=5.0, warm_up=WARM_UP_STEPS / LENGTHS["paper"][1]),
    replace(PAPER_SOLVER, lr_factors=FROZEN_DETECTOR, warm_up=WARM_UP_STEPS / LENGTHS["paper"][2]),
)
# In a few hundred steps CLIP's convolutions lose more than they learn, so only the second stage moves them, a little.
HEAD_FACTORS = (
    ("head.layer4.", 0.0),
    ("head.attnpool.c_proj.", 0.05),
    ("head.attnpool.", 0.3),
    ("head.regressor.", 10.0),
    ("rpn.conv.", 0.2),
)
SHORT_SOLVERS = (
    replace(method.SHORT_SOLVER, lr_factors=(("backbone.", 0.0), *HEAD_FACTORS)),
    replace(method.SHORT_SOLVER, lr=3e-4, lr_factors=(*FROZEN_STEM, ("backbone.", 1 / 300), *HEAD_FACTORS)),
    replace(method.SHORT_SOLVER, lr=2e-3, lr_factors=FROZEN_DETECTOR),
)

REGIONS = {"paper": 512, "small": 24, "demo": 12}
STORED_CROPS = {"paper": None, "small": 160, "demo": 48}
RPN = {
    "paper": RpnSettings(
        anchor_sizes=(32, 64, 128, 256, 512), train_proposals=(6000, 1000), test_proposals=(6000, 1000)
    ),
    # Each region costs a pass through `layer4`, so there are few, and they overlap less. On a frozen backbone, the
    # quality loss learns in a thousand steps what the paper's sampled loss does not.
    "small": replace(
        method.RPN["small"],
        channels=256,
        loss="quality",
        nms_iou=0.55,
        train_proposals=(1000, 60),
        test_proposals=(1500, 30),
    ),
    "demo": replace(
        method.RPN["demo"], channels=256, nms_iou=0.55, train_proposals=(300, 20), test_proposals=(300, 10)
    ),
}


@dataclass(frozen=True, kw_only=True)
class DaPro(method.Method):
    """The paper's full method. Its other rows switch parts off."""

    adapt: bool = True
    """False trains the second stage without its discriminator."""
    discriminator: Discriminator = Discriminator("top", "normalised pixel", weight=0.1)  # noqa: RUF009
    prompts: Prompts | FixedPrompt | None = Prompts()  # noqa: RUF009
    """None gives the Baseline."""
    short_sides: tuple[int, ...] = tuple(range(800, 1025, 32))
    """The sizes of training images at `paper` scale. The first is also the size at test time."""
    long_side: int = 1333

    def detector(self) -> DetectorSettings:
        short_side, long_side = method.SIDES.get(self.scale, (self.short_sides[0], self.long_side))
        fraction = 0.25 if self.scale == "paper" else 0.5
        return DetectorSettings(
            network="clip-rn50",
            short_side=short_side,
            long_side=long_side,
            rpn=replace(RPN[self.scale], standardise=True),
            head=HeadSettings(samples=REGIONS[self.scale], foreground_fraction=fraction, min_score=0.001, nms_iou=0.5),
        )

    def _images(self) -> ImageSettings:
        zooms = tuple(round(side / self.short_sides[0], 4) for side in self.short_sides)
        return method.IMAGES.get(self.scale, ImageSettings(batch_size=2, zooms=zooms))

    def stages(self) -> tuple[Stage, ...]:
        paper = self.scale == "paper"
        solvers = PAPER_SOLVERS if paper else SHORT_SOLVERS
        first, second, third = (
            Stage(name="source-only", steps=steps, solver=solver, images=self._images(), techniques=(Supervised(),))
            for steps, solver in zip(self.lengths(*LENGTHS[self.scale]), solvers, strict=True)
        )
        if not paper:
            first = replace(first, techniques=(CentredLogits(), Supervised()))
        if not self.adapt:
            second = replace(second, name="fine-tuning")
        else:
            adversarial = Adversarial(discriminators=(self.discriminator,))
            second = replace(second, name="adversarial", techniques=(Supervised(), adversarial))
        return first, second, *self._prompt_stages(third)

    def _prompt_stages(self, stage: Stage) -> tuple[Stage, ...]:
        if self.prompts is None:
            return ()
        if isinstance(self.prompts, FixedPrompt):
            return (replace(stage, name="wording", steps=0, techniques=(self.prompts,)),)
        regions = None if self.scale == "paper" else REGIONS[self.scale]
        prompts = replace(self.prompts, stored_crops=STORED_CROPS[self.scale], stored_regions=regions)
        images = replace(stage.images, batch_size=2, zooms=(1.0,))  # one size makes the crops few enough to store
        tuning = replace(stage, name="prompts", images=images, techniques=(replace(prompts, ensemble=True),))
        if prompts.ensemble:
            return (tuning,)
        # The ensemble has no say in training, so both rows share the tuning, and a stage of no steps takes its tokens.
        return tuning, replace(tuning, name="last-tokens", steps=0, continues=True, techniques=(prompts,))
