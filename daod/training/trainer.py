"""The one training loop."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from daod.detector.outputs import Depth
from daod.errors import DaodError
from daod.loading.batch import Batch
from daod.runtime import processes
from daod.runtime.progress import say, track
from daod.training.cuda_graphs import GraphedPasses
from daod.training.monitor import Monitor
from daod.training.objective import BatchResult, Objective
from daod.training.optimizers import Optimizers
from daod.training.stage import Context, seed_torch

MAX_COMPILED_SHAPES = 64


def _obstacle_to_graphs(context: Context) -> str | None:
    """Why the stage cannot be replayed as CUDA graphs, or None if it can."""
    if unfit := [key for key, settings in context.stage.keyed_techniques().items() if not settings.replayable]:
        return f"the technique {unfit[0]} is not marked as replayable"
    if context.detector.device.type != "cuda" or processes.count() > 1:
        return "they need a single GPU"  # DistributedDataParallel runs Python in the backward pass.
    if context.detector.kernels == "torch":
        return "the operators' PyTorch path waits for the GPU"
    return None


class Trainer:
    """Trains the detector through one stage. Within a step, the host reads nothing back from the device."""

    def __init__(
        self, context: Context, *, mixed_precision: bool = False, compiled: bool = False, cuda_graphs: bool = False
    ) -> None:
        """A stage that leaves the detector frozen stays in float32, whatever `mixed_precision` says."""
        self.context = context
        self.detector = context.detector
        solver = context.stage.solver
        seed_torch(context.seed)
        self.objective = Objective(context, mixed_precision=mixed_precision and not solver.freezes_detector).train()
        self.techniques = self.objective.techniques
        self.optimizers = Optimizers(self.objective, solver)
        self.next_step = context.schedule.steps.start
        self.domains = {
            "source": context.stage.source_depth > Depth.NOTHING,
            "target": context.stage.target_depth > Depth.NOTHING,
        }
        self.monitor = Monitor(context, self.domains)
        self._forward: Callable[[Batch], BatchResult] = self.objective
        self._no_sync: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext

        self.compiled = compiled
        if compiled:
            torch.compiler.reset()  # an earlier stage's graphs would keep their memory
            torch._dynamo.config.recompile_limit = MAX_COMPILED_SHAPES
            self.objective.compile(dynamic=False)
        self.graphs = None
        if cuda_graphs and (obstacle := _obstacle_to_graphs(context)):
            say(f"Stage {context.stage.name!r} runs without CUDA graphs, since {obstacle}")
        elif cuda_graphs:
            self.graphs = GraphedPasses(self._both_passes, self.detector.device)

    def step(self, number: int, batches: Sequence[Batch]) -> None:
        """Descend the sum of all terms (RPA's Eq. 3 and 7), averaged over the step's batches.

        If that sum or its gradient is not finite, the step changes nothing.
        """
        context = self.context
        seed_torch(context.seed, number, 0)
        for technique in self.techniques.values():
            with self.objective.autocast():
                technique.begin(number)

        terms = []
        batch_numbers = context.own_batches(range(number, number + 1))
        for batch_number, batch in zip(batch_numbers, batches, strict=True):
            self.begin_batch(batch_number)
            with contextlib.nullcontext() if batch_number == batch_numbers[-1] else self._no_sync():
                result = (self.graphs or self._both_passes)(batch)
            terms.append(torch.stack(list(result.losses.values())))
            self.monitor.count(result.counts)
        mean_terms = processes.summed(torch.stack(terms).sum(0)) / context.batches_per_step

        norm = self.optimizers.gradient_norm()
        context.applied.copy_((norm + mean_terms.sum()).isfinite())
        lr_factor = context.stage.solver.schedule_factor(number, context.schedule.length)
        self.optimizers.step(lr_factor, norm, context.applied)
        self.optimizers.zero_grad(keep_tensors=self.graphs is not None)
        for technique in self.techniques.values():
            technique.stepped()
        self.monitor.record(number, list(result.losses), mean_terms, norm)

    def begin_batch(self, batch_number: int) -> None:
        """A batch's random draws follow from its number, so no checkpoint needs a generator's state."""
        for technique in self.techniques.values():
            technique.fetch(batch_number)
        seed_torch(self.context.seed, batch_number)

    def _both_passes(self, batch: Batch) -> BatchResult:
        """Add the batch's share of the step's gradient to the parameters' gradients."""
        if self.compiled:  # Otherwise each canvas would be compiled with and without padding, for each domain.
            batch = batch.as_padded()
        losses, counts = self._forward(batch)
        (torch.stack(list(losses.values())).sum() / self.context.own_batches_per_step).backward()
        return BatchResult({name: loss.detach() for name, loss in losses.items()}, counts)

    def run(self, title: str) -> Generator[None, None, None]:
        """Train to the end of the stage. It yields between steps, where the state can be saved."""
        context = self.context
        steps = range(self.next_step, context.schedule.steps.stop)
        for technique in self.techniques.values() if steps else ():
            with self.objective.autocast():
                technique.start()
        if steps and processes.count() > 1:  # A user's technique may leave parameters out of some batches.
            parallel = DistributedDataParallel(self.objective, broadcast_buffers=False, find_unused_parameters=True)
            self._forward, self._no_sync = parallel, parallel.no_sync
        with context.loading(context.own_batches(steps), **self.domains) as loader:
            for number in track(steps, title, self.monitor.note):
                batches = list(itertools.islice(loader, context.own_batches_per_step))
                self.step(number, batches)
                self.next_step = number + 1
                self.monitor.report_if_due(number, batches[-1])
                yield
        self._forward, self._no_sync = self.objective, contextlib.nullcontext
        self.graphs = None  # which frees their memory
        for technique in self.techniques.values():
            technique.finish()

    def _technique_state(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.objective.state_dict().items() if name.startswith("techniques.")}

    def training_state(self) -> dict[str, Tensor]:
        """Everything but the detector: the state of the techniques and of the optimisers."""
        return self._technique_state() | self.optimizers.state()

    def load_training_state(self, state: Mapping[str, Tensor], keys: Collection[str], path: Path) -> None:
        """Take over the optimisers' state, and that of the techniques with these keys, from the checkpoint `path`."""
        wanted = [name for name in self._technique_state() if name.split(".")[1] in keys]
        if missing := [name for name in wanted if name not in state]:
            raise DaodError(f"{path}: lacks {', '.join(missing[:8])}, so the run cannot go on from it")
        try:
            self.objective.load_state_dict({name: state[name] for name in wanted}, strict=False)
        except RuntimeError as error:
            raise DaodError(f"{path}: does not fit the techniques: {error}") from error
        self.optimizers.load_state(state)
