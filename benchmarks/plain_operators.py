"""The operators as one would write them from the papers. Benchmarks time these, and tests run them in float64."""

import torch
import torch.nn.functional as F
import torchvision

from daod_kernels import PromptTerms


def roi_align(input, boxes, *args, **kwargs):
    """torchvision's, with the casts that it needs: it lacks bfloat16, and float16 boxes are too coarse."""
    wide = input if input.element_size() > 2 else input.float()
    return torchvision.ops.roi_align(wide, boxes.to(wide.dtype), *args, **kwargs).to(input.dtype)


def prompt_logits(features, text, temperature=0.01):
    logits = F.normalize(features, dim=1) @ F.normalize(text, dim=2).flatten(0, 1).T / temperature
    return logits.unflatten(1, text.shape[:2])


def prompt_terms(features, text, labels, teacher, temperature=0.01, threshold=0.5, gamma=0.5, background_weight=0.2):
    """Each term of `PromptTerms`, as a function that computes it. Masks, not indexing, keep it free of graph breaks."""
    classes, source = text.shape[1], labels >= 0
    logits = prompt_logits(features, torch.cat([text, teacher[None]]), temperature)
    logits = logits if logits.element_size() > 2 else logits.float()
    taught = logits[:, 2].detach().softmax(1)
    confidence, guess = taught.max(1)
    label, kept = torch.where(source, labels, guess), ~source & (confidence >= threshold)
    by_source = F.cross_entropy(logits[:, 0], label, reduction="none")
    by_target = F.cross_entropy(logits[:, 1], label, reduction="none")
    joint = F.cross_entropy(logits[:, :2].flatten(1), label + classes * ~source, reduction="none")

    def mean(values, rows):
        return (values * rows).sum() / rows.sum().clamp_min(1)

    def focal(entropy):
        factor = (1 - (-entropy).exp()).clamp_min(1e-7) ** gamma
        return mean(entropy * torch.where(label == classes - 1, background_weight * factor, factor), source)

    return [
        lambda: focal(by_source),
        lambda: focal(by_target),
        lambda: focal(joint),
        lambda: mean(by_source, kept),
        lambda: mean(by_target, kept),
        lambda: mean(joint, kept),
        lambda: mean((-by_target).exp() * by_target, kept),
        lambda: mean(F.cross_entropy(logits[:, 1], taught, reduction="none"), ~source),
    ]


def prompt_loss(features, text, labels, teacher, weights=PromptTerms(), **options):  # noqa: B008
    terms = prompt_terms(features, text, labels, teacher, **options)
    return sum(weight * term() for weight, term in zip(weights, terms, strict=True) if weight)


def prototype_loss(roi_features, labels, prototypes, cam=None, margin=0.0):
    pooled = (roi_features if cam is None else roi_features * (1 + cam[:, None])).mean((2, 3))
    cosines = F.normalize(pooled) @ F.normalize(prototypes).T
    own, other = cosines.gather(1, labels[:, None]), cosines.gather(1, 1 - labels[:, None])
    return (1 - own + (other - margin).relu()).sum() / max(len(labels), 1)


def roi_prototype_loss(input, boxes, labels, prototypes, output_size=7, cam=None, margin=0.0, **sampling):
    return prototype_loss(roi_align(input, boxes, output_size, **sampling), labels, prototypes, cam, margin)
