"""Holds the operators to `budgets.json`. These checks need no GPU, and time nothing."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import builds
from tests.kernel_checks import OPERATORS
from tests.launches import PACKAGE, Case, both_passes, launches_of, recorded

pytest.importorskip("triton")
BUDGETS = json.loads(Path(__file__).with_name("budgets.json").read_text())
each_operator = pytest.mark.parametrize("name", OPERATORS)
PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm")


class Watch(TorchDispatchMode):
    """Notes the largest new tensor, each torch operation that would be a launch, and the types that products take."""

    def __init__(self):
        super().__init__()
        self.largest = 0
        self.computing = []
        self.product_types = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in function.name():
            self.computing.append(function.name())
        if not function.is_view and not function._schema.is_mutable:
            sizes = [made.nbytes for made in tree_leaves(result) if isinstance(made, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        if function.name().startswith(PRODUCTS):
            self.product_types.append(args[1].dtype)
        return result


def watched(name, case):
    call = both_passes(name, case)
    with recorded() as launches, Watch() as watch:
        call()
    return launches, watch


@each_operator
def test_the_triton_path_keeps_to_its_budgets_of_launches_and_tensor_size(name):
    launches, watch = watched(name, Case())
    budget = BUDGETS["operators"][name]
    assert 0 < len(launches) + len(watch.computing) <= budget["launches"], watch.computing
    assert 0 < watch.largest <= budget["largest tensor in Triton"]


@each_operator
def test_the_pytorch_path_keeps_to_its_budget_of_tensor_size(name):
    call = both_passes(name, Case(frozen=name == "prompt_loss"), "cpu", "torch")
    with Watch() as watch:
        call()
    assert 0 < watch.largest <= BUDGETS["operators"][name]["largest tensor in PyTorch"]


@pytest.mark.parametrize("name", ["prototype_loss", "roi_prototype_loss", "prompt_loss"])
def test_a_mask_adds_no_launch(name):
    plain, masked = (watched(name, Case(masked=masked)) for masked in (False, True))
    assert len(masked[0]) == len(plain[0])
    assert masked[1].computing == plain[1].computing


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("name", "products"), [("prompt_logits", 3), ("prompt_loss", 3), ("roi_prototype_loss", 2)])
def test_half_precision_inputs_reach_the_librarys_products_in_half_precision(name, products, dtype):
    _, watch = watched(name, Case(dtype, float32_parameters=True))
    assert watch.product_types.count(dtype) == products


def test_the_weight_maps_of_many_boxes_on_a_large_map_come_in_bounded_parts():
    _, watch = watched("roi_prototype_loss", Case(regions=8192, channels=256, map_size=(160, 256)))
    assert watch.largest <= 2**27  # All the maps together would take ten times that.


@each_operator
def test_grids_fill_the_card_at_the_papers_shapes(name):
    launches = launches_of(name, Case())
    assert launches
    for launch in launches:
        assert launch.programs >= kernel_budget(launch.name)["programs"], launch.name


def kernel_budget(kernel):
    return BUDGETS["any kernel"] | BUDGETS["kernels"].get(kernel, {})


@functools.cache
def built(target):
    """The records of `tests.builds`. It needs a process of its own, since the interpreter may be on in this one."""
    command = [sys.executable, "-m", "tests.builds", target]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


def each_of(targets):
    """Every card but the H100 is left to the slow tests."""
    marked = [pytest.param(target, marks=() if target == "sm_90" else pytest.mark.slow) for target in targets]
    return pytest.mark.parametrize("target", marked)


each_read_target = each_of(builds.READ_TARGETS)


@each_of(builds.TARGETS)
def test_every_kernel_compiles_ahead_of_time_and_fits_the_shared_memory(target):
    kernels = {record["kernel"] for record in built(target)}
    assert len(kernels) == sum(path.read_text().count("_kernel(") for path in PACKAGE.rglob("*.py"))
    assert kernels >= set(BUDGETS["kernels"])
    assert [record for record in built(target) if record["shared"] > BUDGETS["shared memory"][target]] == []


@each_read_target
def test_no_kernel_compiled_ahead_of_time_spills(target):
    assert [record for record in built(target) if record["spilled"] > kernel_budget(record["kernel"])["spilled"]] == []


@each_read_target
def test_kernels_compiled_ahead_of_time_have_the_intended_matrix_instructions(target):
    for record in built(target):
        dtype = str(builds.CASES[record["case"]].dtype).removeprefix("torch.")
        assert record["matrix"] == kernel_budget(record["kernel"])["matrix"].get(dtype, []), record


@each_read_target
@pytest.mark.parametrize("access", ["wide loads", "wide stores"])
def test_kernels_compiled_ahead_of_time_move_channels_16_bytes_at_a_time(target, access):
    records = [record for record in built(target) if record["case"] in builds.WIDE_CASES]
    assert {record["case"] for record in records} == set(builds.WIDE_CASES)
    for record in records:
        assert record[access] >= kernel_budget(record["kernel"])[access], record
