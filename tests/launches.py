"""Records the Triton back end's launches without running them; as a program, compiles them for a GPU that is not there.

    python -m tests.launches sm_90

The tensors are on the meta device and hold no values, so a pass that read one back to the host would fail here.
"""

import contextlib
import importlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import daod_kernels
from benchmarks.operator_cases import OPERATORS

LAUNCHERS = ["roi_align.triton_weights", *(f"{name}.triton_path" for name in OPERATORS)]
TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


@contextlib.contextmanager
def recorded():
    launches = []
    with contextlib.ExitStack() as stack:
        for name in LAUNCHERS:
            module = importlib.import_module(f"daod_kernels.{name}")
            stack.enter_context(
                mock.patch.object(module, "launch", lambda kernel, grid, *a, **k: launches.append((kernel, a, k)))
            )
        yield launches


def paper_call(
    name, dtype=torch.float32, layout=torch.channels_last, needs=(True, True), optional=True, bins=7, ones=False
):
    """An operator's forward and backward pass at the papers' shapes. `optional` gives it a cam or a teacher."""

    def tensor(*shape, grad=False, dtype=dtype):
        shape = [size if not ones or size in (2, 5) else 1 for size in shape]
        form = layout if len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=form).requires_grad_(grad)

    maps, rois = tensor(1, 512, 37, 75, grad=needs[0]), tensor(512, 5, dtype=torch.float32)
    prompted = tensor(512, 1024, grad=needs[0]), tensor(2, 9, 1024, grad=needs[1])
    labels, prototypes = tensor(512, dtype=torch.long), tensor(2, 512, grad=needs[1])
    cam = {"cam": tensor(512, 7, 7, grad=all(needs)) if optional else None}
    args, kwargs = {
        "roi_align": ((maps, rois, 1 if ones else bins), {}),
        "prompt_logits": (prompted, {}),
        "prompt_loss": ((*prompted, labels, tensor(9, 1024) if optional else None), {}),
        "prototype_loss": ((tensor(512, 512, 7, 7, grad=needs[0]), labels, prototypes), cam),
        "roi_prototype_loss": ((maps, rois, labels, prototypes), cam | {"output_size": 1 if ones else 7}),
    }[name]

    def call():
        result = getattr(daod_kernels, name)(*args, **kwargs, backend="triton")
        result = result[0] if isinstance(result, tuple) else result
        if leaves := [value for value in (*args, *kwargs.values()) if getattr(value, "requires_grad", False)]:
            torch.autograd.grad(result, leaves, torch.empty_like(result))

    return call


def configuration(kernel, args, constants):
    """What selects a kernel's code: its constants, each tensor's type, and which optional tensors are absent."""
    types = [getattr(arg, "dtype", None) for arg in args if arg is None or isinstance(arg, torch.Tensor)]
    return kernel, tuple(types), tuple(constants.values())


def every_configuration():
    found = {}
    choices = OPERATORS, (torch.float32, torch.float16, torch.bfloat16), (True, False), (7, 14)
    for name, dtype, optional, bins in itertools.product(*choices):
        for needs, layout in itertools.product(
            [(True, True), (True, False), (False, True)], [torch.channels_last, torch.contiguous_format]
        ):
            with recorded() as launches:
                paper_call(name, dtype, layout, needs, optional, bins)()
            for launch in launches:
                # Unit strides are compiled in. Both layouts are built for the kernels that see one, in float32.
                strided = dtype == torch.float32 and any(
                    getattr(arg, "ndim", 0) > 2 and arg.shape[1] == 512 for arg in launch[1]
                )
                found.setdefault((*configuration(*launch), strided and layout), launch)
    with recorded() as launches:  # a size of 1 is compiled in too, and turns a tensor into a constant
        for name in OPERATORS:
            paper_call(name, ones=True)()
    return [*found.values(), *launches]


def spilled_bytes(compiled):
    import triton

    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size: *(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_all(target):
    """By kernel: how many configurations it has, and the most shared memory and spilled bytes that one takes."""
    import triton
    from triton.backends.compiler import GPUTarget

    from daod_kernels import launching

    launching.ON_AMD = target.startswith("gfx")
    driver = mock.Mock(get_current_target=lambda: GPUTarget(*TARGETS[target]), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    usage = {}
    for kernel, args, constants in every_configuration():
        compiled = kernel.warmup(*args, grid=(1,), **constants)
        name = f"{kernel.fn.__module__.split('.')[1]}.{kernel.fn.__name__}"
        count, shared, spilled = usage.get(name, (0, 0, 0))
        usage[name] = count + 1, max(shared, compiled.metadata.shared), max(spilled, spilled_bytes(compiled))
    return usage


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1])))
