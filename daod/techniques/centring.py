"""A start for CLIP's text head that a short schedule can learn from."""

from dataclasses import dataclass

import torch

from daod.detector.clip import ClipHead
from daod.training.stage import Context, Step, Technique, TechniqueSettings

IMAGES = 8


@dataclass(frozen=True)
class CentredLogits(TechniqueSettings):
    """CLIP gives every region a logit of about 17 for every class, against the background's fixed 0.

    The quickest way down from there is to make all regions alike, from which a short run does not recover. This moves
    the last bias instead, once, so that the mean region has logit 0 and CLIP's own ranking is kept.
    """

    uses_target = False

    def build(self, context: Context) -> Technique:
        return Centring(context)


class Centring(Technique):
    @torch.no_grad()
    def begin(self, number: int) -> None:
        detector, head = self.context.detector, self.context.detector.head
        assert isinstance(head, ClipHead)
        if number == 0:
            embeddings = []
            for first in (Step(self.context, batch) for batch in range(IMAGES)):
                images = zip(first.source.proposals, first.truth, strict=True)
                boxes = [detector.sample_regions(*image, detector.settings.head.samples).boxes for image in images]
                embeddings.append(head.embed(first.source.levels, boxes, detector.kernels))
            along_text = (head.text * torch.cat(embeddings).float().mean(0)).sum(1)
            head.attnpool.c_proj.bias.sub_((torch.linalg.pinv(head.text) * along_text).sum(1))
