import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from daod_kernels import PromptTerms, prompt_loss
from daod_kernels.prompt_loss import reference
from tests.kernel_checks import DEVICE, assert_matches, assert_near, both_backends, dtypes, layouts, normal, seeds, wide


def inputs(rows, classes, depth, dtype=torch.float32, layout="contiguous", frozen=False):
    labels = torch.randint(-classes, classes, (rows,), device=DEVICE).clamp_min(-1)
    features, text = (
        normal(rows, depth, dtype=dtype, layout=layout, grad=not frozen),
        normal(2, classes, depth, layout=layout),
    )
    return features, text, labels, normal(classes, depth, grad=False)


@both_backends
@given(
    seed=seeds,
    sizes=st.tuples(st.integers(0, 24), st.integers(1, 20), st.integers(8, 70)),
    dtype=dtypes,
    layout=layouts,
    frozen=st.booleans(),
    gamma=st.sampled_from([0.0, 0.5, 2.0]),
)
def test_eq_13_matches_float64(backend, seed, sizes, dtype, layout, frozen, gamma):
    torch.manual_seed(seed)
    options = {"weights": PromptTerms(*(0.1 + torch.rand(8)).tolist()), "temperature": 0.05, "gamma": gamma}
    assert_matches(
        prompt_loss, reference.prompt_loss, *inputs(*sizes, dtype, layout, frozen), backend=backend, **options
    )


@both_backends
@pytest.mark.parametrize(("rows", "classes"), [(40, 9), (4, 300), (1100, 2)])
def test_each_term_of_eq_7_16_and_17_matches_float64_at_the_papers_temperature(backend, rows, classes):
    arguments = inputs(rows, classes, 32)
    wanted = torch.stack([term() for term in reference.prompt_terms(*map(wide, arguments))])
    loss, terms = prompt_loss(*arguments, backend=backend)
    assert_near(terms, wanted, 1e-5)
    assert_near(loss, wanted[[0, 1, 2, 4, 5, 6]].sum(), 1e-5)
    assert not terms.requires_grad


@both_backends
def test_the_eight_terms_match_a_worked_example(backend):
    """At temperature 1 / ln 3 a matching prompt has odds 3, and the zero background and an orthogonal prompt odds 1."""
    features, labels = torch.tensor([[1.0, 0], [0, 2]], device=DEVICE), torch.tensor([0, -1], device=DEVICE)
    text = torch.tensor([[[1.0, 0], [0, 0]], [[0, 1], [0, 0]]], device=DEVICE)
    _, terms = prompt_loss(features, text, labels, text[1], temperature=1 / math.log(3), gamma=0, backend=backend)
    own, other, joint = -math.log(3 / 4), -math.log(1 / 2), -math.log(3 / 6)  # Eq. 6 over {d}, the other, and both
    assert terms.tolist() == pytest.approx(
        [own, other, joint, other, own, joint, 3 / 4 * own, 3 / 4 * own + math.log(4) / 4]
    )


@both_backends
def test_no_confident_target_row_gives_zero_and_finite_gradients(backend):
    features, text, labels, teacher = inputs(6, 3, 8)
    loss, _ = prompt_loss(features, text, torch.full_like(labels, -1), teacher, threshold=1.1, backend=backend)
    assert loss.item() == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, (features, text)))


@both_backends
def test_without_a_teacher_target_rows_are_left_out(backend):
    features, text, labels, teacher = inputs(20, 3, 8)
    source, weights = labels >= 0, PromptTerms(distillation=1)
    found = prompt_loss(features, text, labels, weights=weights, backend=backend)[0]
    wanted = prompt_loss(features[source], text, labels[source], teacher, backend=backend)[0]
    for ours, expected in zip(
        *([loss, *torch.autograd.grad(loss, (features, text))] for loss in (found, wanted)), strict=True
    ):
        assert_near(ours, wide(expected), 1e-5)


@both_backends
def test_a_certain_row_has_a_finite_focal_gradient(backend):
    text = torch.eye(2, device=DEVICE).repeat(2, 1, 1).requires_grad_()
    loss, _ = prompt_loss(torch.eye(2, device=DEVICE), text, torch.arange(2, device=DEVICE), backend=backend)
    assert torch.autograd.grad(loss, text)[0].isfinite().all()


@both_backends
def test_a_label_out_of_range_gives_nan(backend):
    features, text, labels, teacher = inputs(3, 3, 8)
    assert prompt_loss(features, text, torch.full_like(labels, 99_999), teacher, backend=backend)[0].isnan()


@both_backends
def test_gradients_match_float64_with_more_classes_than_a_tile_holds(backend):
    options = {"weights": PromptTerms(target_source=1, distillation=1), "temperature": 0.05, "threshold": 0.1}
    assert_matches(prompt_loss, reference.prompt_loss, *inputs(6, 131, 16), backend=backend, **options)


@both_backends
def test_of_equally_probable_classes_the_teacher_takes_the_first(backend):
    features, text, labels, teacher = inputs(4, 20, 8)
    teacher[:] = teacher[0].clone()
    arguments = features, text, torch.full_like(labels, -1), teacher
    assert_matches(prompt_loss, reference.prompt_loss, *arguments, threshold=0.0, backend=backend)


@both_backends
def test_features_that_are_not_finite_give_nan(backend):
    features, text, labels, teacher = inputs(3, 3, 8, frozen=True)
    features[1, 2] = torch.nan
    assert prompt_loss(features, text, labels, teacher, backend=backend)[0].isnan()
