"""Updates the weights without the host having to know whether the gradient is finite, or how large it is."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from daod.training.objective import Objective
from daod.training.solver import Solver


def _detector_optimizer(detector: nn.Module, solver: Solver) -> torch.optim.Optimizer | None:
    """Freezes the parameters whose learning rate is 0, and groups the others by theirs."""
    by_lr: dict[float, list[nn.Parameter]] = {}
    for name, parameter in detector.named_parameters():
        parameter.requires_grad_(solver.lr_of(name) > 0)
    detector.train()  # which freezes the batch norms again
    for name, parameter in detector.named_parameters():
        if parameter.requires_grad:
            by_lr.setdefault(solver.lr_of(name), []).append(parameter)
    return solver.build([{"params": group, "lr": lr} for lr, group in by_lr.items()]) if by_lr else None


class Optimizers:
    """The optimisers of the detector and of each technique, as one."""

    def __init__(self, objective: Objective, solver: Solver) -> None:
        self.solver = solver
        self.names = {parameter: name for name, parameter in objective.named_parameters()}
        found = [technique.optimizer() for technique in objective.techniques.values()]
        found.append(_detector_optimizer(objective.detector, solver))
        self.optimizers = [optimizer for optimizer in found if optimizer]
        for optimizer, group in self._groups():
            group["initial_lr"] = group["lr"]
            if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
                for parameter in group["params"]:  # a skipped first step would leave torch's own buffer unwritten
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def _groups(self) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any]]]:
        return ((optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups)

    def _parameters(self) -> Iterator[tuple[torch.optim.Optimizer, nn.Parameter]]:
        return ((optimizer, parameter) for optimizer, group in self._groups() for parameter in group["params"])

    def gradient_norm(self) -> Tensor:
        gradients = [parameter.grad for _, parameter in self._parameters() if parameter.grad is not None]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))

    def step(self, lr_factor: float, norm: Tensor, applied: Tensor) -> None:
        """Clip the gradient of this `norm` and descend it, unless `applied` is false.

        Fused optimisers do both on the device: they divide by `grad_scale`, and do nothing if `found_inf` is set.
        """
        limit = self.solver.max_norm
        divisor = (norm / limit).clamp_min(1) if limit else None
        skipped = (~applied).float()
        for _, group in self._groups():
            group["lr"] = lr_factor * group["initial_lr"]
        for optimizer in self.optimizers:
            if optimizer.defaults.get("fused"):
                vars(optimizer).update(grad_scale=divisor, found_inf=skipped)
                optimizer.step()
            elif applied:  # a technique's own optimiser, for which the host has to wait
                for owner, parameter in self._parameters():
                    if owner is optimizer and divisor is not None and parameter.grad is not None:
                        parameter.grad /= divisor
                optimizer.step()

    def zero_grad(self, *, keep_tensors: bool) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=not keep_tensors)

    def state(self) -> dict[str, Tensor]:
        """Each parameter's state, under `optimizer.PARAMETER.KIND`."""
        return {
            f"optimizer.{self.names[parameter]}.{kind}": value
            for optimizer, parameter in self._parameters()
            for kind, value in optimizer.state.get(parameter, {}).items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Take over what `state` holds for these parameters. One that never had a gradient has no state."""
        by_parameter: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            name, _, kind = key.rpartition(".")
            by_parameter.setdefault(name, {})[kind] = tensor
        for optimizer, parameter in self._parameters():
            for kind, tensor in by_parameter.get(f"optimizer.{self.names[parameter]}", {}).items():
                # A fused optimiser needs each moment in the memory layout of its parameter.
                like = parameter if tensor.shape == parameter.shape else tensor
                optimizer.state[parameter][kind] = torch.empty_like(like, device=parameter.device).copy_(tensor)
