"""Regression checks that need no GPU and time nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import daod_kernels
from benchmarks import operator_cases
from tests import launches

pytest.importorskip("triton")
BUDGETS = json.loads(Path(__file__).with_name("budgets.json").read_text())


class Watch(TorchDispatchMode):
    """Notes the largest new tensor, and each torch operation that would be a launch of its own."""

    def __init__(self):
        super().__init__()
        self.largest, self.computing = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.computing += [] if "empty" in function.name() else [function.name()]
            made = [] if function._schema.is_mutable else tree_leaves(result)
            self.largest = max([self.largest, *(one.nbytes for one in made if isinstance(one, torch.Tensor))])
        return result


@pytest.mark.parametrize("name", operator_cases.OPERATORS)
def test_launches_and_the_largest_tensor_on_the_triton_path(name):
    call = launches.paper_call(name)
    with launches.recorded() as found, Watch() as watch:
        call()
    assert 0 < len(found) + len(watch.computing) <= BUDGETS["launches"][name], watch.computing
    assert 0 < watch.largest <= BUDGETS["largest tensor, bytes"]["triton"][name]


@pytest.mark.parametrize("name", operator_cases.OPERATORS)
def test_the_largest_tensor_on_the_pytorch_path(name):
    problem = operator_cases.problem(next(case for case in operator_cases.PAPERS if case.operator == name), "cpu")
    arguments = problem.arguments()
    with Watch() as watch:
        result = getattr(daod_kernels, name)(*arguments, **problem.options)
        torch.autograd.grad(result[0] if isinstance(result, tuple) else result, problem.leaves, problem.upstream)
    assert 0 < watch.largest <= BUDGETS["largest tensor, bytes"]["torch"][name]


@pytest.fixture(scope="module")
def compiling():
    """One process for each target, side by side. They cannot run here, where the interpreter may be on."""
    options = {
        "env": os.environ | {"TRITON_INTERPRET": "0"},
        "cwd": Path(__file__).parents[2],
        "stdout": subprocess.PIPE,
    }
    processes = {
        target: subprocess.Popen([sys.executable, "-m", "tests.launches", target], **options)
        for target in launches.TARGETS
    }
    yield processes
    for process in processes.values():
        process.kill()
        process.communicate()


@pytest.mark.parametrize("target", launches.TARGETS)
def test_every_kernel_compiles_ahead_of_time_within_its_budget(target, compiling):
    printed = compiling[target].stdout.read()
    assert compiling[target].wait() == 0
    usage, folder = json.loads(printed), Path(daod_kernels.__file__).parent
    assert len(usage) == sum(path.read_text().count("_kernel(") for path in folder.rglob("*.py"))
    spills = BUDGETS["spilled, bytes"][target]  # per thread, with a little room for other releases of Triton
    for kernel, (_, shared, spilled) in usage.items():
        assert shared <= BUDGETS["shared memory, bytes"][target], kernel
        assert spilled <= spills.get(kernel, spills["any other"]), kernel
