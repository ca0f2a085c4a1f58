"""Cosine logits that scale the small product, and so never write normalised features."""

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.products import product


def _inverse_norms(rows: Tensor) -> Tensor:
    """The inverse norm of each row. A row of zeros gets 0, and so has cosine 0 and no gradient."""
    return torch.linalg.vector_norm(rows, dim=1).reciprocal_().nan_to_num_(nan=torch.nan, posinf=0.0)


def empty_outputs(features: Tensor, text: Tensor, temperature: float) -> list[Tensor]:
    """The `[R, heads, K]` logits, and the inverse norms of the features and of the prompts."""
    rows = features.shape[0]
    heads, classes = text.shape[:2]
    shapes = [(rows, heads, classes), (rows,), (heads * classes,)]
    return [features.new_empty(shape, dtype=sum_dtype(features)) for shape in shapes]


def forward(features: Tensor, text: Tensor, temperature: float) -> list[Tensor]:
    features = features.to(sum_dtype(features))
    prompts = text.flatten(0, 1).to(features.dtype)
    feature_scale = _inverse_norms(features)
    prompt_scale = _inverse_norms(prompts)
    scaled_prompts = prompts * (prompt_scale / temperature)[:, None]
    logits = product(features, scaled_prompts.T).mul_(feature_scale[:, None])
    return [logits.view(features.shape[0], *text.shape[:2]).detach(), feature_scale, prompt_scale]


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], features: Tensor, text: Tensor, temperature: float
) -> list[Tensor | None]:
    """Length does not change a cosine, so each gradient loses its part along its row: `sum(grad * logits)`."""
    logits, feature_scale, prompt_scale = reused
    features = features.to(grad.dtype)
    prompts = text.flatten(0, 1).to(grad.dtype)
    along = (grad * logits).flatten(1)
    scaled = (grad.flatten(1) * feature_scale[:, None]).mul_(prompt_scale / temperature)
    grad_features = grad_text = None
    if needs[0]:
        shrink = along.sum(1).mul_(feature_scale.square())
        grad_features = product(scaled, prompts).addcmul_(features, shrink[:, None], value=-1)
    if needs[1]:
        shrink = along.sum(0).mul_(prompt_scale.square())
        grad_text = product(scaled.T, features).addcmul_(prompts, shrink[:, None], value=-1).view(text.shape)
    return [grad_features, grad_text]
