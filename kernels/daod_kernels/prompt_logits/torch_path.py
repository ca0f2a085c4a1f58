"""Cosine logits that scale the small product, and so never write normalised features."""

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype


def _inverse_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).reciprocal_().nan_to_num_(nan=torch.nan, posinf=0.0)


def forward(features: Tensor, text: Tensor, temperature: float) -> list[Tensor]:
    features = features.to(sum_dtype(features))
    prompts = text.flatten(0, 1).to(features.dtype)
    feature_scale, prompt_scale = _inverse_norms(features), _inverse_norms(prompts)
    logits = features.new_empty(features.shape[0], *text.shape[:2])
    torch.mm(features, prompts.T, out=logits.flatten(1)).mul_(feature_scale[:, None]).mul_(prompt_scale / temperature)
    return [logits, feature_scale, prompt_scale]


def _through_norm(grad: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
    """Remove from each row of `grad` its part along the same row of `rows`: length does not change a cosine."""
    along = torch.einsum("rd,rd->r", grad, rows).mul_(scale.square())
    return grad.addcmul_(rows, along[:, None], value=-1)


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], features: Tensor, text: Tensor, temperature: float
) -> list[Tensor | None]:
    feature_scale, prompt_scale = reused
    features, prompts = features.to(grad.dtype), text.flatten(0, 1).to(grad.dtype)
    scaled = (grad.flatten(1) * feature_scale[:, None]).mul_(prompt_scale / temperature)
    return [
        _through_norm(scaled @ prompts, features, feature_scale) if needs[0] else None,
        _through_norm(scaled.T @ features, prompts, prompt_scale).view(text.shape) if needs[1] else None,
    ]
