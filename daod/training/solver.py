"""Optimisers and their learning-rate schedules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

FROZEN_DETECTOR = (("", 0.0),)


@dataclass(frozen=True, kw_only=True)
class Solver:
    kind: Literal["sgd", "adamw"]
    rate: float
    layer_rates: tuple[tuple[str, float], ...] = ()
    """Other rates for the detector's parameters, by the first prefix that their name has. A rate of 0 freezes them."""
    weight_decay: float
    warm_up: float = 0.0
    """The part of the schedule over which the rate climbs from a thousandth."""
    decay: Literal["none", "step", "cosine"] = "none"
    step_at: float = 5 / 8
    """The part of the schedule after which `step` divides the rate by ten."""
    max_norm: float = math.inf

    def rate_of(self, name: str) -> float:
        return next((rate for prefix, rate in self.layer_rates if name.startswith(prefix)), self.rate)

    def optimizer(self, parameters: Iterable[nn.Parameter], rate: float) -> torch.optim.Optimizer:
        if self.kind == "sgd":
            return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=self.weight_decay, fused=True)
        return torch.optim.AdamW(parameters, rate, betas=(0.9, 0.99), weight_decay=self.weight_decay, fused=True)

    def factor(self, step: int, length: int) -> float:
        """What multiplies every rate at `step` of a schedule of `length` steps."""
        done = step / length
        climb = 0.001 + 0.999 * done / self.warm_up if done < self.warm_up else 1.0
        fall = {"none": 1.0, "step": 0.1 if done >= self.step_at else 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return climb * fall[self.decay]
