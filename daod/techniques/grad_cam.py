"""Where in a region the region head finds its class: `cam` of RPA's Eq. 8."""

import torch
from torch import Tensor

from daod.detector.vgg import VggHead


def grad_cam(head: VggHead, pooled: Tensor, labels: Tensor) -> Tensor:
    """`[N, h, w]` constants of 0 to 1, from `[N, C, h, w]` regions, for the logit of each region's label."""
    pooled = pooled.detach().requires_grad_()
    with torch.enable_grad():
        logits = head.classifier(head.dense(pooled)).gather(1, labels[:, None])
        (gradient,) = torch.autograd.grad(logits.sum(), pooled)
    cam = (gradient.mean((2, 3), keepdim=True) * pooled.detach()).sum(1).relu()
    return (cam - cam.amin((1, 2), keepdim=True)) / (cam.amax((1, 2), keepdim=True) + 1e-8)
