from unittest import mock

import pytest
import torch
from torch.autograd import DeviceType
from torchvision.ops import box_iou

from benchmarks import measuring, operator_cases, operator_problems
from tests.kernel_checks import assert_near, wide


def event(name, device, start, end, annotation=False):
    values = {"name": name, "device_type": device, "start_ns": start, "end_ns": end, "is_user_annotation": annotation}
    return mock.Mock(**{f"{method}.return_value": value for method, value in values.items()})


def test_the_cards_time_counts_overlaps_once_and_only_the_functions_own_waits():
    events = [
        event(measuring.MEASURED_CALLS, DeviceType.CPU, 0, 900, annotation=True),
        event(measuring.MEASURED_CALLS, DeviceType.CUDA, 100, 1000, annotation=True),
        event("cudaLaunchKernel", DeviceType.CPU, 10, 20),
        event("a kernel", DeviceType.CUDA, 100, 400),
        event("a copy on another stream", DeviceType.CUDA, 200, 300),
        event("cudaStreamSynchronize", DeviceType.CPU, 350, 400),
        event("a later kernel", DeviceType.CUDA, 800, 1000),
        event("cudaDeviceSynchronize", DeviceType.CPU, 910, 1000),
    ]
    assert measuring.total_card_use(events) == (500e-9, 3, 1)


def test_a_real_profile_counts_launches_and_waits_on_a_gpu_and_none_on_a_cpu():
    ones = torch.ones(8, device=measuring.DEVICE)
    use = measuring.card_use(lambda: ones.sum().item())
    assert (use.launches, use.waits) == ((2, 1) if ones.is_cuda else (0, 0))


def test_a_sweep_on_a_gpu_has_twelve_shapes_an_operator_and_both_patterns_of_boxes():
    cases = operator_cases.sweep(12, operator_cases.SWEEP_SEED, on_gpu=True)
    for operator in operator_cases.OPERATORS:
        assert len({case.name for case in cases if case.operator == operator}) == 12
    assert {case.piled for case in cases if case.operator == "nms"} == {False, True}


def test_piled_boxes_overlap_far_more_than_uniform_ones():
    def close_neighbours(make):
        (boxes,) = make(1, 500, torch.tensor([1200, 592]))
        return (box_iou(boxes, boxes).fill_diagonal_(0) > 0.5).sum(1).median()

    assert close_neighbours(operator_problems.uniform_boxes) <= 1
    assert close_neighbours(operator_problems.piled_boxes) >= 5


@pytest.mark.parametrize("operator", operator_cases.OPERATORS)
def test_ours_and_the_peer_are_timed_on_the_same_work(operator):
    case = operator_cases.Case(operator, 40, 8, classes=3 * operator.startswith("prompt"), limit=30, piled=True)
    problem = operator_problems.problem(case, measuring.DEVICE)
    arguments = problem.arguments()
    found = operator_problems.ours(case, problem)(*arguments)
    wanted = operator_problems.peers(case, problem)["eager"](*arguments)
    for one, other in zip(found, wanted, strict=True):
        assert_near(one, wide(other.float()), 1e-4)
