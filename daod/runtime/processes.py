"""The processes that `torchrun` starts. Without it there is one, and each function here returns at once."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

PATIENCE = timedelta(hours=2)  # the first process may be downloading weights or writing pictures
# SIGUSR2 is how submitit hears of pre-emption. Windows has the first two alone.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2") if hasattr(signal, name)
)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes for as long as the block runs."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def first() -> bool:
    """Whether this is the process that writes."""
    return not dist.is_initialized() or dist.get_rank() == 0


def share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """This process's slice of `items`. The slices follow each other in the order of the processes."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return items[len(items) * rank // count() : len(items) * (rank + 1) // count()]


def summed(tensor: Tensor) -> Tensor:
    """`tensor`, summed over the processes in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def in_any(condition: bool) -> bool:
    """Whether the condition holds in any process. Every process waits here for the others."""
    return bool(summed(torch.tensor(int(condition)))) if count() > 1 else condition


def wait() -> None:
    in_any(False)


def gathered(rows: Tensor) -> Tensor:
    """The rows of all processes, in their order."""
    if count() == 1:
        return rows
    lengths = summed(torch.tensor([len(rows) * (rank == dist.get_rank()) for rank in range(count())])).tolist()
    whole = rows.new_zeros(sum(lengths), *rows.shape[1:])
    whole.split(lengths)[dist.get_rank()].copy_(rows)
    return summed(whole)
