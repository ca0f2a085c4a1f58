"""DA-Pro's domain-adaptive prompts (§3.2 to §3.4), tuned on a frozen detector."""

import functools
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from daod.detector.heads.clip import ClipHead
from daod.detector.heads.text import PromptTree, TextEncoder, spoken
from daod.detector.matching import draw_balanced
from daod.detector.outputs import Depth
from daod.detector.pretrained import pretrained_text_encoder
from daod.detector.settings import FIXED, Fraction
from daod.detector.structures import take
from daod.loading.sampler import Crop, CropSampler
from daod.techniques.ema import MovingAverage
from daod.techniques.region_store import NO_REGION, RegionStore
from daod.training.stage import Context, Step, Technique, TechniqueSettings
from daod_kernels import PromptTerms, prompt_loss

MAX_DECAY = 0.99
TARGET_ROW = -1  # the label by which `prompt_loss` knows a target region


@dataclass(frozen=True, kw_only=True)
class Prompts(TechniqueSettings):
    """Learns tokens that both domains share, and tokens of each domain's own, from stored region embeddings."""

    key = "prompts"
    source_depth = Depth.NOTHING
    target_depth = Depth.NOTHING
    reads_target = True

    shared_tokens: NonNegativeInt = 8
    """M of Eq. 3."""
    domain_tokens: NonNegativeInt = 8
    """N of Eq. 3."""
    domains: tuple[str, str] | None = None
    """A word for the source and one for the target, such as clear and foggy. None leaves the description out."""
    terms: PromptTerms = PromptTerms()  # noqa: RUF009
    target_weight: NonNegativeFloat = 1.0
    """λ of Eq. 13."""
    threshold: Fraction = 0.5
    ensemble: bool = True
    """Classify with the moving average of the tokens (Eq. 14), and not with their last values."""
    stored_crops: PositiveInt | None = None
    """If given, each domain cycles through this many crops."""
    stored_regions: PositiveInt | None = None
    """If given, a crop keeps this many regions, and otherwise all its proposals."""
    oracle: Literal["no", "sampling", "labels"] = field(default="no", metadata=FIXED)
    """With `sampling`, the target's true boxes balance its regions, as in the authors' code. With `labels`, their
    classes also replace the pseudo-labels, which bounds what the method can gain."""

    @property
    def is_oracle(self) -> bool:
        return self.oracle != "no"

    @property
    def cost(self) -> float:
        """The text encoder takes the same time at any scale, which is much beside the steps of a short one."""
        return 1.4 if self.stored_crops else 0.4

    def build(self, context: Context) -> Technique:
        return PromptTuning(context, self)

    def prompts(self, encoder: TextEncoder, classes: tuple[str, ...]) -> list[list[int]]:
        """Eq. 4, then Eq. 5: shared tokens, the domain's own tokens, the class name, the domain's description."""
        shared, own = self.shared_tokens, self.domain_tokens
        return [
            encoder.prompt(
                f"{spoken(name)} in a {self.domains[domain]} image." if self.domains else f"{spoken(name)}.",
                [*range(shared), *range(shared + domain * own, shared + (domain + 1) * own)],
            )
            for domain in (0, 1)
            for name in classes
        ]

    def weights(self) -> PromptTerms:
        """Eq. 13: λ multiplies every term of the target's objective."""
        named = self.terms._asdict().items()
        return PromptTerms(
            *(weight * (1 if name.startswith("source") else self.target_weight) for name, weight in named)
        )


class PromptTuning(Technique):
    """See `Prompts`."""

    average: Tensor
    embeddings: Tensor
    """`[2 * B, R, D]`: the regions of the batch at hand. The source's crops come first."""
    labels: Tensor

    def __init__(self, context: Context, settings: Prompts) -> None:
        super().__init__(context)
        self.settings = settings
        detector = context.detector
        encoder = pretrained_text_encoder(detector.settings, context.weights()).to(detector.device)
        self.tree = PromptTree(settings.prompts(encoder, detector.settings.classes))
        self.encode = functools.partial(encoder, self.tree)  # not a submodule: frozen weights stay out of checkpoints
        count = settings.shared_tokens + 2 * settings.domain_tokens
        self.tokens = nn.Parameter(0.02 * torch.randn(count, encoder.token_width))
        self.register_buffer("average", self.tokens.detach().clone())
        self.ensemble = MovingAverage(MAX_DECAY)

        samplers = {"Source": context.source, "Target": context.target}
        self.stores = [
            (sampler, RegionStore(context, sampler, settings.stored_regions)) for sampler in samplers.values()
        ]
        for domain, (sampler, store) in zip(samplers, self.stores, strict=True):
            batches = range(len(context.schedule.steps) * context.batches_per_step)
            crops = dict.fromkeys(crop for batch in batches for crop in self._crops(sampler, batch))
            store.fill(list(crops), f"{domain} embeddings")
        shape = (2 * context.stage.images.batch_size, max(store.capacity for _, store in self.stores))
        self.register_buffer("embeddings", torch.zeros(*shape, self.fixed_text.shape[1]).half(), persistent=False)
        self.register_buffer("labels", torch.full(shape, NO_REGION), persistent=False)

    @property
    def fixed_text(self) -> Tensor:
        head = self.context.detector.head
        assert isinstance(head, ClipHead)
        return head.text

    def _crops(self, sampler: CropSampler, batch_number: int) -> list[Crop]:
        positions = sampler.positions(batch_number)
        return [sampler.crop(position % (self.settings.stored_crops or positions.stop)) for position in positions]

    def fetch(self, batch_number: int) -> None:
        by_domain = zip(self.stores, self.embeddings.chunk(2), self.labels.chunk(2), strict=True)
        for (sampler, store), embeddings, labels in by_domain:
            stored = [store.get(crop) for crop in self._crops(sampler, batch_number)]
            embeddings[:, : store.capacity] = torch.stack([regions.embeddings for regions in stored])
            labels[:, : store.capacity] = torch.stack([regions.labels for regions in stored])

    def heads(self, tokens: Tensor) -> Tensor:
        """`[2, classes + 1, D]`: the text embeddings of Eq. 6 for the source and the target, and a zero background."""
        return F.pad(self.encode(tokens).unflatten(0, (2, -1)), (0, 0, 0, 1))

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Eq. 13, with pseudo-labels from the detector's fixed prompts (Eq. 11)."""
        detector = self.context.detector
        head = detector.settings.head
        is_background = self.labels == len(detector.settings.classes)
        is_foreground = (self.labels != NO_REGION) & ~is_background
        draw = draw_balanced(is_foreground, is_background, head.samples, head.foreground_fraction)
        source_labels, target_labels = take(self.labels, draw.indices).chunk(2)
        embeddings = take(self.embeddings, draw.indices).flatten(0, 1)
        heads = self.heads(self.tokens)
        weights = self.settings.weights()
        losses = {}
        if self.settings.oracle == "labels":
            rows = embeddings.chunk(2)[1], target_labels.flatten(), draw.valid.chunk(2)[1].flatten()
            losses["true_labels"] = self._true_label_loss(*rows, heads, weights)
            weights = weights._replace(target_source=0, target_target=0, target_joint=0, distillation=0)
        losses["prompts"], _ = prompt_loss(
            embeddings,
            heads,
            torch.cat([source_labels, torch.full_like(target_labels, TARGET_ROW)]).flatten(),
            self.fixed_text,
            valid=draw.valid.flatten(),
            weights=weights,
            threshold=self.settings.threshold,
            backend=detector.kernels,
        )
        return losses

    def _true_label_loss(
        self, embeddings: Tensor, labels: Tensor, valid: Tensor, heads: Tensor, weights: PromptTerms
    ) -> Tensor:
        """Eq. 16 on true labels. That is the source's loss with the heads exchanged, and without the focal factor."""
        exchanged = PromptTerms(weights.target_target, weights.target_source, weights.target_joint, 0, 0, 0, 0, 0)
        loss, _ = prompt_loss(
            embeddings,
            heads.flip(0),
            labels,
            valid=valid,
            weights=exchanged,
            gamma=0,
            background_weight=1,
            backend=self.context.detector.kernels,
        )
        return loss

    def stepped(self) -> None:
        self.ensemble.update([self.average], [self.tokens], self.context.applied)

    @torch.no_grad()
    def finish(self) -> None:
        """From here on the detector classifies with the target head, and needs no text encoder."""
        _, target_head = self.heads(self.average if self.settings.ensemble else self.tokens)
        self.fixed_text.copy_(target_head)
