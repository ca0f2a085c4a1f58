"""What holds for all seven operators: registration, autocast, compilation, determinism, and errors."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from daod_kernels import dispatch, prompt_logits, prompt_loss, prototype_loss, roi_align, roi_prototype_loss
from tests.kernel_checks import (
    DEVICE,
    OPERATORS,
    assert_matches,
    assert_near,
    both_backends,
    example,
    leaves_of,
    needs_triton,
    plain_form,
    wide,
)

each_operator = pytest.mark.parametrize("name", OPERATORS)
LOSSES = ["roi_prototype_loss", "prototype_loss", "prompt_logits", "prompt_loss"]
RESULT_TYPES = {"roi_align": torch.bfloat16, "pyramid_roi_align": torch.bfloat16, "nms": torch.int64}


def result_and_gradients(function, args, kwargs):
    result = function(*args, **kwargs)
    result = result[0] if isinstance(result, tuple) else result
    leaves = leaves_of(args, kwargs)
    return [result, *torch.autograd.grad(result.square().sum(), leaves)] if leaves else [result]


@each_operator
@both_backends
def test_every_operator_passes_torchs_opcheck(name, backend, monkeypatch):
    calls = []
    monkeypatch.setattr(dispatch.Operator, "__call__", lambda self, *args, backend: calls.append(args) or (None, None))
    function, args, kwargs = example(name, layout="channels_last", rows=3)
    function(*args, **kwargs)
    assert set(torch.library.opcheck(getattr(torch.ops.daod, name).default, (*calls[0], backend)).values()) == {
        "SUCCESS"
    }


@each_operator
@both_backends
@pytest.mark.slow
def test_compiles_as_one_graph_with_a_changing_number_of_rows(name, backend):
    torch.compiler.reset()
    compiled = torch.compile(example(name)[0], fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    for rows in (5, 7):
        function, args, kwargs = example(name, rows=rows)
        kwargs["backend"] = backend
        for found, wanted in zip(*(result_and_gradients(f, args, kwargs) for f in (compiled, function)), strict=True):
            assert_near(found, wanted.double(), 1e-6)


@each_operator
@both_backends
def test_both_passes_run_on_fake_tensors(name, backend):
    function, args, kwargs = example(name, torch.bfloat16, "channels_last", rows=3)
    wanted = result_and_gradients(function, args, kwargs | {"backend": "torch"})
    with FakeTensorMode() as mode:
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        found = result_and_gradients(function, fake_args, fake_kwargs | {"backend": backend})
    assert [(one.shape, one.dtype) for one in found] == [(one.shape, one.dtype) for one in wanted]


@each_operator
def test_both_passes_run_on_the_meta_device(name):
    function, args, kwargs = example(name)
    wanted = result_and_gradients(function, args, kwargs)
    found = result_and_gradients(function, *tree_map_only(torch.Tensor, lambda one: one.to("meta"), (args, kwargs)))
    assert [one.shape for one in found] == [one.shape for one in wanted]


def test_inductor_gets_the_strides_that_it_was_promised():
    _, args, _ = example("roi_align", layout="channels_last")
    compiled = torch.compile(roi_align, fullgraph=True)
    assert all(map(torch.equal, result_and_gradients(compiled, args, {}), result_and_gradients(roi_align, args, {})))


@each_operator
@both_backends
def test_autocast_and_a_second_call_change_no_bit(name, backend):
    """The first call at a shape is like any other."""
    function, args, kwargs = example(name, torch.bfloat16, rows=3)
    first = result_and_gradients(function, args, kwargs | {"backend": backend})
    with torch.autocast(DEVICE, torch.bfloat16):
        second = result_and_gradients(function, args, kwargs | {"backend": backend})
        assert torch.is_autocast_enabled(DEVICE)
    assert all(map(torch.equal, first, second))
    assert first[0].dtype == RESULT_TYPES.get(name, torch.float32)


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "nms"])
def test_float64_inputs_give_the_plain_forms_answer_to_full_precision(name):
    function, args, kwargs = example(name)
    if "roi" in name:
        args[1][:, 1:] = torch.rand(5, 4) * 2 + torch.tensor([0, 0, 3, 3])
    kwargs = {key: wide(value) for key, value in kwargs.items()}
    assert_matches(function, plain_form(name), *map(wide, args), **kwargs, backend="auto")


@pytest.mark.parametrize("name", LOSSES)
def test_frozen_features_get_no_work(name):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made.extend([result.numel()] if isinstance(result, torch.Tensor) and not function.is_view else [])
            return result

    made, (function, (features, *args), kwargs) = [], example(name, rows=11)
    result = function(features.detach(), *args, **{key: value for key, value in kwargs.items() if key != "cam"})
    total = (result[0] if isinstance(result, tuple) else result).sum()
    with Shapes():
        total.backward()
    assert 0 < max(made) < features.numel()


def test_a_second_derivative_is_refused():
    _, (features, text), _ = example("prompt_logits")
    (grad,) = torch.autograd.grad(prompt_logits(features, text).square().sum(), features, create_graph=True)
    with pytest.raises(RuntimeError, match="autograd formula"):
        grad.sum().backward()


@each_operator
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_neither_pass_waits_for_the_gpu(name):
    function, args, kwargs = example(name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = result_and_gradients(function, args, kwargs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in found)


@each_operator
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_cuda_graph_replays_both_passes(name):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        function, args, kwargs = example(name, torch.bfloat16)
        wanted = [tensor.detach() for tensor in result_and_gradients(function, args, kwargs)]
    with torch.cuda.graph(graph, stream=stream):
        found = result_and_gradients(function, args, kwargs)
    for _ in range(2):
        graph.replay()
        assert all(map(torch.equal, found, wanted))


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


MAPS, ROIS, TWO = zeros(1, 4, 5, 5), zeros(2, 5), zeros(2, dtype=torch.long)


@pytest.mark.parametrize(
    ("error", "named", "call"),
    [
        (ValueError, "input", lambda: roi_align(zeros(4, 5, 5), ROIS, 2)),
        (TypeError, "input", lambda: roi_align(MAPS.long(), ROIS, 2)),
        (ValueError, "boxes", lambda: roi_align(MAPS, zeros(2, 4), 2)),
        (ValueError, "boxes", lambda: roi_align(MAPS, ROIS.to("meta"), 2)),
        (ValueError, r"boxes\[1\]", lambda: roi_align(MAPS, [zeros(1, 4), ROIS], 2)),
        (ValueError, "output_size", lambda: roi_align(MAPS, ROIS, 0)),
        (ValueError, "output_size", lambda: roi_align(MAPS, ROIS, 2.5)),
        (ValueError, "backend", lambda: roi_align(MAPS, ROIS, 2, backend="cuda")),
        (TypeError, "features", lambda: prompt_logits([[1.0]], zeros(1, 2, 1))),
        (ValueError, "text", lambda: prompt_logits(zeros(2, 4), zeros(1, 2, 5))),
        (ValueError, "temperature", lambda: prompt_logits(zeros(2, 4), zeros(1, 2, 4), 0)),
        (ValueError, "text", lambda: prompt_loss(zeros(2, 4), zeros(3, 2, 4), TWO)),
        (TypeError, "labels", lambda: prompt_loss(zeros(2, 4), zeros(2, 2, 4), zeros(2))),
        (ValueError, "teacher", lambda: prompt_loss(zeros(2, 4), zeros(2, 2, 4), TWO, zeros(3, 4))),
        (ValueError, "weights", lambda: prompt_loss(zeros(2, 4), zeros(2, 2, 4), TWO, weights=(1, 1))),
        (ValueError, "labels", lambda: prototype_loss(MAPS, TWO, zeros(2, 4))),
        (ValueError, "prototypes", lambda: prototype_loss(MAPS, TWO[:1], zeros(2, 3))),
        (ValueError, "prototypes", lambda: prototype_loss(MAPS, TWO[:1], zeros(0, 4))),
        (TypeError, "valid", lambda: prototype_loss(MAPS, TWO[:1], zeros(2, 4), valid=TWO[:1])),
        (ValueError, "valid", lambda: prompt_loss(zeros(2, 4), zeros(2, 2, 4), TWO, valid=zeros(3, dtype=torch.bool))),
        (ValueError, "cam", lambda: roi_prototype_loss(MAPS, ROIS, TWO, zeros(2, 4), cam=zeros(2, 3, 3))),
        pytest.param(
            TypeError, "backend", lambda: roi_align(MAPS.double(), ROIS, 2, backend="triton"), marks=needs_triton
        ),
    ],
)
def test_an_error_names_the_argument(error, named, call):
    with pytest.raises(error, match=f"^{named}"):
        call()


def test_without_triton_auto_runs_and_only_torch_is_imported():
    program = """
import sys; sys.modules["triton"] = None
import torch, daod_kernels
print(daod_kernels.roi_align(torch.ones(1, 1, 4, 4), [torch.tensor([[0., 0, 2, 2]])], 1).item())
print([name for name in ("daod", "torchvision") if name in sys.modules])
daod_kernels.prompt_logits(torch.ones(1, 2), torch.ones(1, 1, 2), backend="triton")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["1.0", "[]"]
    assert "needs Triton, which is not installed" in done.stderr
