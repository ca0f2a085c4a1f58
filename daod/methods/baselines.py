"""Published methods on the default method's detector. They differ from it, and from each other, in the second stage."""

from dataclasses import dataclass, replace
from typing import ClassVar

from daod.detector.settings import DetectorSettings
from daod.methods.teacher import BUDGETS, Teacher
from daod.techniques.adversarial import Adversarial, Discriminator
from daod.techniques.distillation import Distillation
from daod.techniques.ema import Ema
from daod.techniques.final_average import FinalAverage
from daod.techniques.hard_labels import HardLabels, MaskedConsistency
from daod.techniques.image_and_instance import ImageAndInstance
from daod.techniques.prototypes import Prototypes
from daod.techniques.pseudo_labels import PseudoLabels
from daod.techniques.strong_weak import StrongWeak
from daod.techniques.target_augmentation import TargetAugmentation
from daod.training.stage import Stage, TechniqueSettings

ADVERSARIAL_WEIGHT = 0.1
"""What the authors of SWDA and of RPA both take for Sim10k. For other pairs they take 1, with SGD."""


@dataclass(frozen=True, kw_only=True)
class Baseline(Teacher):
    """Source-only training, to whose second stage a subclass adds its techniques. So all share one burn-in."""

    stage_name: ClassVar[str]
    has_teacher: ClassVar[bool]

    adapt: bool = False
    strides: tuple[int, ...] | None = None
    """Those of the pyramid, if they were changed."""

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        """The techniques that make the method."""
        raise NotImplementedError

    def following(self, detector: DetectorSettings) -> "Baseline":
        """The discriminators follow a changed pyramid."""
        followed = super().following(detector)
        assert isinstance(followed, Baseline)
        return replace(followed, strides=detector.strides)

    def levels(self) -> list[str]:
        """The names of the pyramid's maps, finest first."""
        return [f"stride{stride}" for stride in self.strides or self.detector().strides]

    def stages(self) -> tuple[Stage, ...]:
        *earlier, last = super().stages()
        shared = last.techniques
        if not self.has_teacher:
            shared = tuple(FinalAverage(one.window) if isinstance(one, Ema) else one for one in shared)
        return *earlier, replace(last, name=self.stage_name, techniques=(*shared, *self.adaptation()))


class DaFaster(Baseline):
    """Domain Adaptive Faster R-CNN (Chen et al., CVPR 2018)."""

    stage_name = "da-faster"
    has_teacher = False

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        return TargetAugmentation(), ImageAndInstance()


class Swda(Baseline):
    """Strong-Weak Distribution Alignment (Saito et al., CVPR 2019)."""

    stage_name = "swda"
    has_teacher = False

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        levels = self.levels()
        local = Discriminator(levels[0], "pixel", weight=0.5)
        whole_image = Discriminator(levels[-1], "image", weight=0.5)
        return TargetAugmentation(), StrongWeak(discriminators=(local, whole_image), weight=ADVERSARIAL_WEIGHT)


class AdaptiveTeacher(Baseline):
    """Cross-Domain Adaptive Teacher (Li et al., CVPR 2022)."""

    stage_name = "adaptive-teacher"
    has_teacher = True

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        discriminator = Discriminator(self.levels()[-1], "convolutional", weight=0.1)
        return TargetAugmentation(), HardLabels(), Adversarial(discriminators=(discriminator,))


class Mic(Baseline):
    """Masked Image Consistency (Hoyer et al.), on top of DA-Faster's classifiers at the weights of MIC's code."""

    stage_name = "mic"
    has_teacher = True

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        alignment = ImageAndInstance(
            instance_weight=1.0, consistency_weight=1.0, image_reversal=0.025, consistency_gradient=0.1
        )
        return TargetAugmentation(), alignment, MaskedConsistency()


class Aldi(Baseline):
    """ALDI++ (Kay et al., 2024)."""

    stage_name = "aldi"
    has_teacher = True

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        return (Distillation(threshold=0.8, mask_block=32, mask_fraction=0.5),)


class PyramidRpa(Baseline):
    """RPN Prototype Alignment (Zhang, Wang and Mao, CVPR 2021), with its discriminators on the pyramid's levels."""

    stage_name = "rpa"
    has_teacher = False

    def adaptation(self) -> tuple[TechniqueSettings, ...]:
        levels = self.levels()
        discriminators = [Discriminator(levels[0], "pixel", weight=0.5)]
        if len(levels) > 2:
            discriminators.append(Discriminator(levels[-2], "image", weight=0.075))
        discriminators.append(Discriminator(levels[-1], "image", weight=0.5))
        return (
            TargetAugmentation(),
            Adversarial(discriminators=tuple(discriminators), weight=ADVERSARIAL_WEIGHT, adam_lr=1e-4),
            PseudoLabels(),
            Prototypes(max_foreground=BUDGETS[self.scale].regions // 2),
        )
