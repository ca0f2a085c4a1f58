"""Each operator, forward and backward, against the faster of its eager and its compiled plain form."""

import pytest
import torch

import daod_kernels
from benchmarks import measuring, operator_cases, plain_operators

GPU = measuring.DEVICE == "cuda"
TARGETS = {
    "roi_align": 2 if GPU else 10,
    "roi_prototype_loss": 5 if GPU else 30,
    "prototype_loss": 2,
    "prompt_logits": 2,
    "prompt_loss": 3 if GPU else 2,
}
CPU_MULTIPLIES = {
    torch.float32: lambda: True,
    torch.bfloat16: torch.cpu._is_avx512_bf16_supported,
    torch.float16: torch.cpu._is_amx_fp16_supported,
}


def in_float32(operator):
    """Without instructions for a precision its matrix products are many times slower, so its users cast."""
    return lambda *arguments: operator(*(one.float() if one.is_floating_point() else one for one in arguments))


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    cases = [*operator_cases.PAPERS, *operator_cases.sweep(options.sweep_size, options.sweep_seed, GPU)]
    cases.sort(key=lambda case: operator_cases.OPERATORS.index(case.operator))
    ids = [f"{case.operator} {'paper' if case.paper else 'sweep'} {case.name}" for case in cases]
    metafunc.parametrize("case", cases, ids=ids)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_operator(benchmark, case):
    problem = operator_cases.problem(case, measuring.DEVICE)
    upstreams = {}

    def with_backward(operator):
        def call(*arguments):
            result = operator(*arguments, **problem.options)
            result = result[0] if isinstance(result, tuple) else result
            # Each form gets its gradient in its own result's type and layout, as the next layer would give it.
            if problem.upstream is not None and operator not in upstreams:
                upstreams[operator] = torch.empty_like(result).copy_(problem.upstream)
            return torch.autograd.grad(result, problem.leaves, upstreams.get(operator))

        return call

    plain, ours = getattr(plain_operators, case.operator), with_backward(getattr(daod_kernels, case.operator))
    if case.classes and not GPU and not CPU_MULTIPLIES[case.dtype]():
        plain = in_float32(plain)
    peers = {"eager": with_backward(plain), "compiled": with_backward(torch.compile(plain, dynamic=False))}
    peer = measuring.race(benchmark, ours, peers, problem.arguments)

    arguments = problem.arguments()
    floor = max(
        problem.least_bytes / measuring.bytes_per_second(),
        problem.least_operations / measuring.operations_per_second(case.dtype),
    )
    benchmark.extra_info.update(
        work=case.operator,
        case=case.name,
        paper=case.paper,
        target=TARGETS[case.operator],
        megabytes=measuring.profiled(ours, *arguments)[0] / 1e6,
        peer_megabytes=measuring.profiled(peers[peer], *arguments)[0] / 1e6,
        share_of_limit=floor / benchmark.extra_info["seconds"],
    )
