import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from daod_kernels import prototype_loss
from daod_kernels.prototype_loss import reference
from tests.kernel_checks import DEVICE, assert_matches, assert_near, both_backends, dtypes, layouts, normal, seeds, wide


@both_backends
@given(
    seed=seeds,
    shape=st.tuples(st.integers(0, 6), st.integers(2, 300), st.integers(1, 10), st.integers(1, 10)),
    dtype=dtypes,
    layout=layouts,
    needs=st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, False, True])).filter(any),
    margin=st.floats(-0.5, 0.5),
    classes=st.integers(1, 20),
)
def test_eq_5_6_and_8_match_float64(backend, seed, shape, dtype, layout, needs, margin, classes):
    torch.manual_seed(seed)
    features, prototypes = (
        normal(*shape, dtype=dtype, layout=layout, grad=needs[0]),
        normal(classes, shape[1], grad=needs[1]),
    )
    cam = None if needs[2] is None else normal(shape[0], *shape[2:], layout=layout, grad=needs[2])
    labels = torch.randint(classes, shape[:1], device=DEVICE)
    assert_matches(
        prototype_loss,
        reference.prototype_loss,
        features,
        labels,
        prototypes,
        cam=cam,
        margin=margin,
        backend=backend,
    )


@both_backends
def test_the_loss_with_and_without_a_cam_matches_a_worked_example(backend):
    """With its cam the first row sums to (4, 3), and without to (2, 3); the second is zero."""
    features = torch.tensor([[[[2.0, 0]], [[0, 3]]], [[[0, 0]], [[0, 0]]]], device=DEVICE, requires_grad=True)
    cam, labels = torch.tensor([[[1.0, 0]], [[0, 0]]], device=DEVICE), torch.tensor([True, False], device=DEVICE)
    arguments = features, labels, 5 * torch.eye(2, device=DEVICE)
    loss = prototype_loss(*arguments, cam=cam, margin=0.1, backend=backend)
    assert loss.item() == pytest.approx((1 - 3 / 5 + 4 / 5 - 0.1 + 1) / 2)
    assert prototype_loss(*arguments, backend=backend).item() == pytest.approx((1 - 1 / math.sqrt(13) + 1) / 2)
    assert not torch.autograd.grad(loss, features)[0][1].any()


@both_backends
def test_a_label_out_of_range_gives_nan(backend):
    assert prototype_loss(
        normal(2, 4, 1, 1), torch.tensor([0, 2], device=DEVICE), normal(2, 4), backend=backend
    ).isnan()


@both_backends
@pytest.mark.parametrize("classes", [2, 140])
def test_a_row_adds_torchs_cosine_embedding_loss_with_each_prototype(backend, classes):
    features, prototypes = normal(3, 8, 1, 1), normal(classes, 8)
    labels = torch.tensor([1, 0, classes - 1], device=DEVICE)
    pairs = wide(features).flatten(1).repeat_interleave(classes, 0), wide(prototypes).repeat(3, 1)
    same = 2 * F.one_hot(wide(labels), classes).flatten() - 1
    wanted = F.cosine_embedding_loss(*pairs, same, margin=0.1, reduction="sum") / 3
    assert_near(prototype_loss(features, labels, prototypes, margin=0.1, backend=backend), wanted, 1e-5)
