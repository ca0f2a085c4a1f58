import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from daod_kernels import prompt_logits
from daod_kernels.prompt_logits import reference
from tests.kernel_checks import (
    DEVICE,
    DTYPES,
    assert_matches,
    assert_near,
    both_backends,
    dtypes,
    layouts,
    normal,
    seeds,
    wide,
)


@both_backends
@given(
    seed=seeds,
    sizes=st.tuples(st.integers(0, 70), st.integers(1, 5), st.integers(1, 20), st.integers(3, 140)),
    types=st.tuples(dtypes, dtypes),
    layout=layouts,
    needs=st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_eq_1_matches_float64(backend, seed, sizes, types, layout, needs):
    torch.manual_seed(seed)
    rows, heads, classes, depth = sizes
    features = normal(rows, depth, dtype=types[0], layout=layout, grad=needs[0])
    text = normal(heads, classes, depth, dtype=types[1], layout=layout, grad=needs[1])
    assert_matches(prompt_logits, reference.prompt_logits, features, text, 0.05, backend=backend)


@both_backends
@pytest.mark.parametrize(("classes", "depth"), [(300, 16), (2, 1100)])
def test_many_classes_and_long_rows_match_float64(backend, classes, depth):
    assert_matches(prompt_logits, reference.prompt_logits, normal(3, depth), normal(1, classes, depth), backend=backend)


@both_backends
def test_zero_and_huge_rows_in_float16_give_the_right_logits_and_finite_gradients(backend):
    features, text = (
        normal(4, 1024, dtype=torch.float16, grad=False),
        normal(1, 9, 1024, dtype=torch.float16, grad=False),
    )
    features[0], features[1], text[0, 8] = 0, 300, 0
    logits = prompt_logits(features.requires_grad_(), text.requires_grad_(), backend=backend)[:, 0]
    assert not logits[0].any()
    assert not logits[:, 8].any()
    assert_near(logits, reference.prompt_logits(wide(features), wide(text))[:, 0], 1e-5)
    entropies = F.cross_entropy(logits, torch.arange(4, device=DEVICE), reduction="none")
    assert entropies[0].item() == pytest.approx(math.log(9))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(entropies.sum(), (features, text)))


@both_backends
@pytest.mark.parametrize("frozen", [False, True])
def test_each_row_takes_its_own_upstream_gradient(backend, frozen):
    features, text = normal(4, 16, grad=not frozen), normal(2, 3, 16)
    wide_features, wide_text, weights = wide(features), wide(text), torch.arange(4.0)
    prompt_logits(features, text, backend=backend).sum((1, 2)).backward(weights.to(DEVICE))
    reference.prompt_logits(wide_features, wide_text).sum((1, 2)).backward(weights.double())
    assert_near(text.grad, wide_text.grad, 1e-5)
    if frozen:
        assert features.grad is None
    else:
        assert_near(features.grad, wide_features.grad, 1e-5)
        assert not features.grad[0].any()


@both_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("text_dtype", DTYPES)
def test_logits_of_half_precision_inputs_are_not_rounded(backend, dtype, text_dtype):
    """At this temperature, rounding a unit vector or a product to bfloat16 would move a logit by 0.01 or more."""
    features, text = normal(5, 64, dtype=dtype), normal(2, 9, 64, dtype=text_dtype)
    error = wide(prompt_logits(features, text, backend=backend)) - reference.prompt_logits(wide(features), wide(text))
    assert error.abs().max() < 5e-4


@both_backends
@pytest.mark.parametrize("length", [1e-7, 1e7])
def test_float32_prompts_beyond_the_range_of_float16_features_match_float64(backend, length):
    features, text = normal(4, 32, dtype=torch.float16), normal(1, 3, 32, grad=False) * length
    assert_matches(prompt_logits, reference.prompt_logits, features, text.requires_grad_(), backend=backend)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_exports_to_onnx_for_any_number_of_rows(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Head(torch.nn.Module):
        def forward(self, features):
            return prompt_logits(features, text)

    text, path = torch.randn(2, 3, 16), tmp_path / "head.onnx"
    rows = {"dynamic_shapes": [{0: "rows"}]} if dynamo else {"dynamic_axes": {"features": [0]}}
    torch.onnx.export(Head().eval(), (torch.randn(4, 16),), path, input_names=["features"], dynamo=dynamo, **rows)
    features = torch.randn(7, 16)
    features[0] = 0
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"features": features.numpy()})
    assert_near(torch.from_numpy(logits), reference.prompt_logits(wide(features), wide(text)), 1e-5)
