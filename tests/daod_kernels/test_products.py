import pytest
import torch

from daod_kernels.products import product
from tests.kernel_checks import assert_near, wide

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "repeated": lambda x: x[..., :1, :].expand_as(x),
}


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("stack", [(), (3,)])
def test_any_strides_match_float64(left, right, stack):
    a, b = LAYOUTS[left](torch.randn(*stack, 21, 35)), LAYOUTS[right](torch.randn(*stack, 35, 259))
    assert_near(product(a, b), wide(a) @ wide(b), 1e-5)
