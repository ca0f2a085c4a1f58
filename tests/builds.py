"""Compiles the kernels for a GPU that is not there, and prints what their code holds, as JSON.

python -m tests.builds sm_90
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.kernel_checks import OPERATORS
from tests.launches import Case, launches_of

TARGETS = {
    "sm_75": ("cuda", 75, 32),
    "sm_80": ("cuda", 80, 32),
    "sm_89": ("cuda", 89, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
READ_TARGETS = ("sm_80", "sm_90")  # whose code is held to budgets. The others build the first three cases.

CASES = {
    "float32": Case(),
    "bfloat16": Case(torch.bfloat16, images=2, masked=True, padded=True, float32_parameters=True, learned_cam=True),
    "float16, large": Case(torch.float16, regions=8192, bins=14, rows=65536, bare=True),
    "many classes, NCHW": Case(torch.bfloat16, torch.contiguous_format, rows=8192, classes=1204, prototypes=81),
    "frozen": Case(frozen=True),
    # Triton compiles an argument of 1 in as a constant, which then lacks the methods of a tensor.
    "sizes of 1": Case(
        candidates=1, regions=1, channels=1, map_size=(1, 1), bins=1, rows=1, depth=1, classes=1, prototypes=1
    ),
}
WIDE_CASES = ("float32", "bfloat16", "float16, large")  # in which channels lie side by side


def pretend_to_have(target):
    """Make Triton compile for `target`."""
    import triton
    from triton.backends.compiler import GPUTarget

    from daod_kernels import launching

    launching.ON_AMD = target.startswith("gfx")
    gpu = GPUTarget(*TARGETS[target])
    driver = mock.NonCallableMock(
        get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)


def spilled_bytes(compiled):
    """The stack of one thread, which is where registers spill to."""
    import triton

    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size: *(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def matrix_instructions(ptx):
    """Each kind of instruction of the matrix units, with the type of its operands, such as `mma.bf16`."""
    found = re.findall(r"\b(mma|wgmma)\.\S*?\.f32\.(tf32|bf16|f16)\b", ptx)
    return sorted({f"{instruction}.{operands}" for instruction, operands in found})


def wide_share(ptx, instruction):
    """Of the bytes that the `ld` or `st` instructions move in global memory, the share that goes 16 at a time."""
    accesses = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    widths = [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]
    if instruction == "ld":
        widths += [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], *\[.*?\], *(\w+)", ptx)]
    return sum(width for width in widths if width >= 16) / max(sum(widths), 1)


def build(target):
    """One record for each distinct build of a kernel."""
    from daod_kernels.launching import DEFAULT_OPTIONS

    pretend_to_have(target)
    records = {}
    for case in list(CASES)[: None if target in READ_TARGETS else 3]:
        for launch in (launch for name in OPERATORS for launch in launches_of(name, CASES[case])):
            compiled = launch.kernel.warmup(*launch.args, grid=launch.grid, **DEFAULT_OPTIONS | launch.constants)
            if compiled.hash not in records:
                ptx = compiled.asm.get("ptx", "")
                records[compiled.hash] = {
                    "kernel": launch.name,
                    "case": case,
                    "shared": compiled.metadata.shared,
                    "spilled": spilled_bytes(compiled),
                    "matrix": matrix_instructions(ptx),
                    "wide loads": wide_share(ptx, "ld"),
                    "wide stores": wide_share(ptx, "st"),
                }
    return list(records.values())


if __name__ == "__main__":
    print(json.dumps(build(sys.argv[1])))
