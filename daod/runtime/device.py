"""Where the work runs. Importing this does not import torch."""

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tyro.conf import Suppress

from daod.errors import DaodError
from daod.runtime.progress import say

if TYPE_CHECKING:
    import torch

Backend = Literal["auto", "triton", "torch"]
MAX_WORKERS = 16


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where the work runs."""

    device: str = "auto"
    """A torch device, such as cpu or cuda:1. `auto` takes a GPU if there is one."""
    kernels: Backend = "auto"
    """The operators' back end. `auto` is Triton on a GPU where it works, and PyTorch elsewhere."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of training. `auto` mixes in bfloat16 where the hardware has instructions for it."""
    half: bool = False
    """Detect in half precision, and not in float32: in float16 on a GPU, and in bfloat16 on a CPU."""
    compile: bool = False
    """Train under torch.compile. The first steps then take minutes."""
    cuda_graphs: bool = False
    """On one GPU, record a training step as a CUDA graph and replay it, in place of running its Python each time."""
    workers: int | None = None
    """The processes that load training images. By default, one for each spare core with a GPU on Linux, and else 0."""

    def torch_device(self) -> "torch.device":
        import torch

        from daod_kernels import roi_align

        try:
            best = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
            probe = torch.zeros(1, 1, 1, 1, device=best if self.device == "auto" else self.device)
            roi_align(probe, probe.new_zeros(0, 5), 1, backend="triton" if self.kernels == "triton" else "torch")
        except (RuntimeError, AssertionError, ValueError) as error:
            raise DaodError(f"Cannot run with --device {self.device} --kernels {self.kernels}: {error}") from error
        return probe.device

    def backend(self) -> Backend:
        """The operators' back end. On a GPU, each Triton kernel is first tried against its PyTorch path."""
        device = self.torch_device()
        if device.type != "cuda" or self.kernels == "torch":
            return self.kernels
        return _checked_backend(device, self.kernels, mixed_precision=self.mixes_precision())

    def mixes_precision(self) -> bool:
        """Whether training runs under bfloat16 autocast."""
        import torch

        if self.precision != "auto":
            return self.precision == "bfloat16"
        device = self.torch_device()
        if device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    def default_scale(self) -> Literal["small", "paper"]:
        return "small" if self.torch_device().type == "cpu" else "paper"

    def loader_workers(self) -> int:
        """On a CPU, training needs every core. Outside Linux, workers would run a user's script again."""
        if self.workers is not None:
            if self.workers < 0:
                raise DaodError(f"--workers must not be negative, and is {self.workers}")
            return self.workers
        if self.torch_device().type == "cpu" or sys.platform != "linux":
            return 0
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(max(cores - 1, 1), MAX_WORKERS)

    def describe(self) -> str:
        import torch

        device = self.torch_device()
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        threads = torch.get_num_threads()
        return f"{threads} CPU thread{'s' * (threads > 1)}, {torch.backends.cpu.get_cpu_capability()}"


@dataclass(frozen=True, kw_only=True)
class DetectingMachine(Machine):
    """Where the work runs."""

    # A command that only detects does not offer the options of training.
    precision: Suppress[Literal["auto", "float32", "bfloat16"]] = "auto"
    compile: Suppress[bool] = False
    cuda_graphs: Suppress[bool] = False
    workers: Suppress[int | None] = None


@functools.cache
def _checked_backend(device: "torch.device", wanted: Backend, *, mixed_precision: bool) -> Backend:
    import torch

    from daod_kernels.selfcheck import triton_failure

    failure = triton_failure(device, torch.bfloat16 if mixed_precision else torch.float32)
    if failure is None:
        return wanted
    if wanted == "triton":
        raise DaodError(f"Cannot run with --kernels triton: {failure}")
    say(f"Triton cannot run here, so the operators take their slower PyTorch path: {failure}")
    return "torch"


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns them, and every step faults their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        most_mapped_blocks, trim_threshold = -4, -1  # M_MMAP_MAX and M_TRIM_THRESHOLD
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(most_mapped_blocks, 0)
        mallopt(trim_threshold, 2**31 - 1)
