"""The one training loop."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from daod.errors import DaodError
from daod.progress import say, track
from daod.training.stage import Context, Step, Technique, seed_torch

MAX_BAD_STEPS = 5


class Trainer(nn.Module):
    """Trains the detector through one stage."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.detector = context, context.detector
        stage, solver = context.stage, context.stage.solver
        seed_torch(context.seed)
        built = {type(settings).__name__: settings.build(context) for settings in stage.techniques}
        self.techniques: Mapping[str, Technique] = nn.ModuleDict(built).to(self.detector.device)  # type: ignore[assignment]
        self.optimizers = [found for technique in built.values() if (found := technique.optimizer())]
        by_rate: dict[float, list[nn.Parameter]] = {}
        for name, parameter in self.detector.named_parameters():
            by_rate.setdefault(solver.rate_of(name), []).append(parameter)
            parameter.requires_grad_(solver.rate_of(name) > 0)
        self.optimizers += [solver.optimizer(group, rate) for rate, group in by_rate.items() if rate]
        self.next_step, self.bad_steps, self.mean_loss = stage.steps.start, 0, 0.0

    def losses(self, number: int) -> dict[str, Tensor]:
        seed_torch(self.context.seed, number)
        step = Step(self.context, number)
        for technique in self.techniques.values():
            technique.prepare(step)
        return {name: loss for technique in self.techniques.values() for name, loss in technique.losses(step).items()}

    def step(self, number: int) -> None:
        """Descend the sum of all terms (RPA's Eq. 3 and 7). If it or its gradient is not finite, change nothing."""
        stage = self.context.stage
        losses = self.losses(number)
        total = torch.stack(list(losses.values())).sum()
        total.backward()
        trained = [parameter for parameter in self.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in trained if parameter.grad is not None])
        loss, size = torch.stack([total.detach(), norm]).tolist()
        if np.isfinite(loss + size):
            if size > stage.solver.max_norm:
                nn.utils.clip_grads_with_norm_(trained, stage.solver.max_norm, norm)
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * stage.solver.factor(number, stage.schedule)
                optimizer.step()
            for technique in self.techniques.values():
                technique.stepped()
            self.bad_steps, self.mean_loss = 0, 0.95 * (self.mean_loss or loss) + 0.05 * loss
        else:
            self._skip(number, losses)
        self.zero_grad()

    def _skip(self, number: int, losses: Mapping[str, Tensor]) -> None:
        context = self.context
        names = (
            ", ".join(f"the loss {name!r}" for name, loss in losses.items() if not loss.isfinite()) or "the gradient"
        )
        feeds = (context.source, context.target) if context.stage.uses_target else (context.source,)
        images = ", ".join(str(feed.dataset.samples[view.sample].path) for feed in feeds for view in feed.views(number))
        fault = f"{names} is not finite at step {number} of stage {context.stage.name!r}, on {images}"
        self.bad_steps += 1
        if self.bad_steps >= MAX_BAD_STEPS:
            raise DaodError(f"Training stopped after {self.bad_steps} bad steps in a row: {fault}")
        say(f"Skipped a step: {fault}")

    def run(self, title: str) -> Iterator[None]:
        """Train to the end of the stage, yielding between steps, where the state can be saved."""
        self.train()
        for number in track(
            range(self.next_step, self.context.stage.steps.stop), title, lambda: f"loss {self.mean_loss:.3f}"
        ):
            self.step(number)
            self.next_step = number + 1
            yield
        for technique in self.techniques.values():
            technique.finish()

    def training_state(self) -> dict[str, Tensor]:
        """Everything but the detector: the techniques, and each parameter's optimiser state."""
        state = {name: tensor for name, tensor in self.state_dict().items() if name.startswith("techniques.")}
        for name, parameter in self.named_parameters():
            for optimizer in self.optimizers:
                state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        return state

    def load_training_state(self, state: Mapping[str, Tensor]) -> None:
        """Take over what `state` holds for this stage's techniques and parameters."""
        self.load_state_dict({name: state[name] for name in state if name.startswith("techniques.")}, strict=False)
        names = {parameter: name for name, parameter in self.named_parameters()}
        for optimizer in self.optimizers:
            for parameter in optimizer.param_groups[0]["params"]:
                prefix = f"optimizer.{names[parameter]}."
                for name in filter(lambda name: name.startswith(prefix), state):
                    optimizer.state[parameter][name.removeprefix(prefix)] = state[name].to(parameter.device, copy=True)
