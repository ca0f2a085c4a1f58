"""The faster CPU layers against the stock ones in float64."""

import copy

import pytest
import torch
from torch import nn

from daod.runtime.cpu import use_faster_layers
from tests.kernel_checks import assert_near, wide


@pytest.fixture
def winograd_from_64_channels(monkeypatch):
    monkeypatch.setattr("daod.runtime.cpu.winograd.LEAST_CHANNELS", 64)


def assert_same_as_stock(stock, x, tolerance):
    """Both passes. It gives the faster layer's output."""
    faster, exact = copy.deepcopy(stock), stock.double()
    use_faster_layers(faster)
    assert type(faster) is not type(exact)
    wide_x = wide(x.requires_grad_())
    found = faster(x)
    wanted = exact(wide_x)
    assert_near(found, wanted, tolerance)
    upstream = torch.randn_like(found)
    gradients = torch.autograd.grad(found, [x, *faster.parameters()], upstream)
    references = torch.autograd.grad(wanted, [wide_x, *exact.parameters()], wide(upstream))
    for gradient, reference in zip(gradients, references, strict=True):
        assert_near(gradient, reference, tolerance)
    return found


@pytest.mark.parametrize("shape", [(2, 128, 18, 23), (11, 128, 7, 7), (1, 64, 24, 24), (2, 64, 61, 70)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.usefixtures("winograd_from_64_channels", "either_library")
def test_winograds_convolution_matches_the_stock_one(shape, bias):
    found = assert_same_as_stock(nn.Conv2d(shape[1], 17, 3, padding=1, bias=bias), torch.randn(shape), 1e-5)
    assert "Winograd" in found.grad_fn.name()


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize(("shape", "bias"), [((3, 11, 260), True), ((20, 33), False), ((0, 33), True)])
def test_the_dense_layer_matches_the_stock_one(shape, bias):
    assert_same_as_stock(nn.Linear(shape[-1], 19, bias), torch.randn(shape), 1e-5)


@pytest.mark.usefixtures("either_library")
def test_the_pointwise_convolution_matches_the_stock_one():
    assert_same_as_stock(nn.Conv2d(40, 19, 1), torch.randn(2, 40, 5, 7).to(memory_format=torch.channels_last), 1e-5)


@pytest.mark.usefixtures("winograd_from_64_channels")
@torch.no_grad()
def test_winograds_kept_filters_follow_new_weights():
    conv, x = nn.Conv2d(128, 4, 3, padding=1, bias=False).eval(), torch.randn(1, 128, 8, 8)
    use_faster_layers(conv)
    before = conv(x)
    conv.load_state_dict({"weight": 2 * conv.weight})
    assert_near(conv(x), wide(2 * before), 1e-5)
