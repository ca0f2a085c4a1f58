"""Cosine logits that scale the small product, and so never write normalised features."""

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.products import product


def _inverse_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).reciprocal_().nan_to_num_(nan=torch.nan, posinf=0.0)


def forward(features: Tensor, text: Tensor, temperature: float) -> list[Tensor]:
    features = features.to(sum_dtype(features))
    prompts = text.flatten(0, 1).to(features.dtype)
    feature_scale, prompt_scale = _inverse_norms(features), _inverse_norms(prompts)
    logits = product(features, (prompts * (prompt_scale / temperature)[:, None]).T).mul_(feature_scale[:, None])
    return [logits.view(features.shape[0], *text.shape[:2]).detach(), feature_scale, prompt_scale]


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], features: Tensor, text: Tensor, temperature: float
) -> list[Tensor | None]:
    """Length does not change a cosine, so each gradient loses its part along its row: `sum(grad * logits)`."""
    logits, feature_scale, prompt_scale = reused
    features, prompts = features.to(grad.dtype), text.flatten(0, 1).to(grad.dtype)
    along = (grad * logits).flatten(1)
    scaled = (grad.flatten(1) * feature_scale[:, None]).mul_(prompt_scale / temperature)
    grad_features = grad_text = None
    if needs[0]:
        grad_features = product(scaled, prompts).addcmul_(
            features, along.sum(1).mul_(feature_scale.square())[:, None], value=-1
        )
    if needs[1]:
        grad_text = product(scaled.T, features).addcmul_(
            prompts, along.sum(0).mul_(prompt_scale.square())[:, None], value=-1
        )
    return [grad_features, None if grad_text is None else grad_text.view(text.shape)]
