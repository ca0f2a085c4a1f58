"""DA-Pro's domain-adaptive prompts (§3.2 to §3.4), tuned on a frozen detector."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from daod.detector.boxes import balanced
from daod.detector.clip import ClipHead
from daod.detector.pretrained import pretrained_text_encoder
from daod.detector.text import PromptTree, TextEncoder, spoken
from daod.techniques.averaging import MovingAverage
from daod.techniques.region_store import RegionStore
from daod.training.stage import Context, Step, Technique, TechniqueSettings
from daod.training.views import Feed, View
from daod_kernels import PromptTerms, prompt_loss

MAX_DECAY = 0.99


@dataclass(frozen=True, kw_only=True)
class Prompts(TechniqueSettings):
    cost = 0.2

    shared_tokens: int = 8
    """M of Eq. 3."""
    domain_tokens: int = 8
    """N of Eq. 3."""
    domains: tuple[str, str] | None = None
    """A word for the source and one for the target, such as clear and foggy. None leaves the description out."""
    terms: PromptTerms = PromptTerms()  # noqa: RUF009
    target_weight: float = 1.0
    """λ of Eq. 13."""
    threshold: float = 0.5
    ensemble: bool = True
    stored_views: int | None = None
    """If given, each domain cycles through this many views."""
    stored_regions: int | None = None
    """If given, a view keeps this many regions, and else all its proposals."""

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
    average: Tensor

    def __init__(self, context: Context, settings: Prompts) -> None:
        super().__init__(context)
        self.settings = settings
        detector = context.detector
        assert isinstance(detector.head, ClipHead)
        self.fixed_text = detector.head.text
        encoder = pretrained_text_encoder(detector.settings.width, context.weights).to(detector.device)
        self.tree = PromptTree(settings.prompts(encoder, detector.settings.classes))
        self.encode = functools.partial(encoder, self.tree)  # not a submodule: frozen weights stay out of checkpoints
        self.tokens = nn.Parameter(
            0.02 * torch.randn(settings.shared_tokens + 2 * settings.domain_tokens, encoder.token_width)
        )
        self.register_buffer("average", self.tokens.detach().clone())
        self.ensemble = MovingAverage(MAX_DECAY, warm_up=True)
        self.stores = [RegionStore(context, feed, settings.stored_regions) for feed in (context.source, context.target)]
        for store, domain in zip(self.stores, ("Source", "Target"), strict=True):
            batches = range(len(context.stage.steps) * context.batches)
            views = dict.fromkeys(view for batch in batches for view in self._views(store.feed, batch))
            store.fill(views, f"{domain} embeddings")

    def optimizer(self) -> torch.optim.Optimizer:
        return self.context.stage.solver.optimizer([self.tokens], self.context.stage.solver.rate)

    def _views(self, feed: Feed, batch: int) -> list[View]:
        positions = range(batch * feed.settings.batch, (batch + 1) * feed.settings.batch)
        return [feed.view(position % (self.settings.stored_views or positions.stop)) for position in positions]

    def heads(self, tokens: Tensor) -> Tensor:
        """`[2, classes + 1, D]`: the text embeddings of Eq. 6 for the source and the target, and a zero background."""
        return nn.functional.pad(self.encode(tokens).unflatten(0, (2, -1)), (0, 0, 0, 1))

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Eq. 13, with pseudo-labels from the detector's fixed prompts (Eq. 11)."""
        detector, background = self.context.detector, len(self.fixed_text) - 1
        count, fraction = detector.settings.head.samples, detector.settings.head.foreground_fraction
        features, labels = [], []
        for store, is_target in zip(self.stores, (False, True), strict=True):
            for embeddings, classes in map(store.get, self._views(store.feed, step.batch)):
                rows = torch.cat(balanced(classes != background, classes == background, count, fraction))
                features.append(embeddings[rows])
                labels.append(torch.full_like(rows, -1) if is_target else classes[rows])
        loss, _ = prompt_loss(
            torch.cat(features),
            self.heads(self.tokens),
            torch.cat(labels),
            self.fixed_text,
            weights=self.settings.weights(),
            threshold=self.settings.threshold,
            backend=detector.kernels,
        )
        return {"prompts": loss}

    def stepped(self) -> None:
        self.ensemble.update([self.average], [self.tokens])

    @torch.no_grad()
    def finish(self) -> None:
        """From here on the detector classifies with the target head, and needs no text encoder."""
        self.fixed_text.copy_(self.heads(self.average if self.settings.ensemble else self.tokens)[1])
