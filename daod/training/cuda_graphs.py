"""Replays a batch's forward and backward pass as a CUDA graph, so that the host does not launch each kernel itself."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from daod.loading.batch import Batch
from daod.runtime.progress import say
from daod.training.objective import BatchResult

MAX_GRAPHS = 64
# The graphs keep a step's memory for themselves, and whatever runs outside them needs as much again.
MAX_MEMORY_SHARE = 0.4


class Recording(NamedTuple):
    """A graph, with the tensors that it reads and those that it writes."""

    graph: torch.cuda.CUDAGraph
    batch: Batch
    result: BatchResult


def _tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def _shape_of(batch: Batch) -> Hashable:
    """Everything about a batch but its tensors' values."""
    return tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), batch)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise an error in place of any wait for the GPU. A wait within a recording would leave CUDA unusable."""
    usual = torch.cuda.get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(2)  # the public setter warns that it is a prototype
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(usual)


class GraphedPasses:
    """Calls `passes`, through one graph for each shape of batch.

    The first batch of a shape runs as usual, which compiles its kernels and allocates the gradients. The second is
    recorded. A graph adds to those same gradient tensors, so they must be zeroed in place and never replaced. Its
    random draws follow the generator's current seed. Its result is overwritten by the next call.
    """

    def __init__(self, passes: Callable[[Batch], BatchResult], device: torch.device) -> None:
        self.passes = passes
        self.device = device
        self.recordings: dict[Hashable, Recording] = {}
        self._seen: set[Hashable] = set()
        self._pool = torch.cuda.graph_pool_handle()  # The graphs never run at once, so they share their memory.
        self._stream = torch.cuda.Stream(device)  # Memory is reused only within one stream.
        self._recordable = True

    def __call__(self, batch: Batch) -> BatchResult:
        shape = _shape_of(batch)
        with torch.cuda.device(self.device):
            if shape in self._seen and shape not in self.recordings and self._may_record():
                self._record(shape, batch)
            self._seen.add(shape)
            if shape not in self.recordings:
                return self.passes(batch)
            recording = self.recordings[shape]
            for recorded, new in zip(_tensors(recording.batch), _tensors(batch), strict=True):
                recorded.copy_(new)
            recording.graph.replay()
            return recording.result

    def _may_record(self) -> bool:
        """A step that needs much of the GPU's memory keeps the GPU busy without a graph."""
        total_memory = torch.cuda.get_device_properties(self.device).total_memory
        if self._recordable and torch.cuda.max_memory_allocated() > MAX_MEMORY_SHARE * total_memory:
            self._recordable = False
            say(f"No more CUDA graphs are recorded, since a step needs over {MAX_MEMORY_SHARE:.0%} of the GPU's memory")
        if self._recordable and len(self.recordings) == MAX_GRAPHS:
            self._recordable = False
            say(f"No more CUDA graphs are recorded, since the batches have over {MAX_GRAPHS} shapes")
        return self._recordable

    def _record(self, shape: Hashable, batch: Batch) -> None:
        """Recording runs no kernel, so a recording that fails has changed nothing."""
        graph = torch.cuda.CUDAGraph()
        recorded_batch = tree_map_only(Tensor, torch.clone, batch)
        # The mode lets the loader's thread go on pinning memory meanwhile.
        recording = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with recording, _refusing_to_wait():
                result = self.passes(recorded_batch)
        except RuntimeError as error:
            self._recordable = False
            say(f"This step cannot be recorded as a CUDA graph, so it runs more slowly: {error}")
        else:
            self.recordings[shape] = Recording(graph, recorded_batch, result)
