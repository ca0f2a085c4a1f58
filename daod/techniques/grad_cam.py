"""Where in a region the region head finds its class: `cam` of RPA's Eq. 8."""

import torch
from torch import Tensor

from daod.detector.dense import DenseHead


def grad_cam(head: DenseHead, pooled: Tensor, labels: Tensor | None) -> Tensor:
    """`[N, h, w]` constants of 0 to 1, from `[N, C, h, w]` regions, for the logit of each region's label.

    Without labels, it is for the sum of the foreground logits, each weighted by its probability.
    """
    pooled = pooled.detach().requires_grad_()
    with torch.enable_grad():
        logits = head.classifier(head.dense(pooled))
        scores = (logits * logits.detach().softmax(1))[:, :-1] if labels is None else logits.gather(1, labels[:, None])
        (gradient,) = torch.autograd.grad(scores.sum(), pooled)
    cam = (gradient.mean((2, 3), keepdim=True) * pooled.detach()).sum(1).float().relu()
    return (cam - cam.amin((1, 2), keepdim=True)) / (cam.amax((1, 2), keepdim=True) + 1e-8)
