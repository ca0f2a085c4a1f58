"""A hand-written prompt for the target, which DA-Pro's Tables 2 and 3 set against learned ones."""

from dataclasses import dataclass

import torch

from daod.detector.clip import ClipHead
from daod.detector.pretrained import pretrained_text_encoder
from daod.detector.text import PromptTree, spoken
from daod.training.stage import Context, Technique, TechniqueSettings


@dataclass(frozen=True)
class FixedPrompt(TechniqueSettings):
    uses_target = False

    domain: str

    def build(self, context: Context) -> Technique:
        return Wording(context, self)


class Wording(Technique):
    def __init__(self, context: Context, settings: FixedPrompt) -> None:
        super().__init__(context)
        self.settings = settings

    @torch.no_grad()
    def finish(self) -> None:
        detector = self.context.detector
        assert isinstance(detector.head, ClipHead)
        encoder = pretrained_text_encoder(detector.settings.width, self.context.weights)
        texts = (
            f"A photo of a {spoken(name)} in a {self.settings.domain} image." for name in detector.settings.classes
        )
        detector.head.text[:-1] = encoder(PromptTree([encoder.prompt(text) for text in texts]))
