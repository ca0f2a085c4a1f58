import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from daod_kernels import pyramid_roi_align, roi_align
from daod_kernels.pyramid_roi_align import reference
from daod_kernels.roi_align.geometry import as_rois
from tests.kernel_checks import (
    DEVICE,
    assert_matches,
    assert_near,
    both_backends,
    boxes,
    dtypes,
    layouts,
    needs_triton,
    normal,
    seeds,
    wide,
)

STRIDES = (4, 8, 16)
HEIGHT, WIDTH = 24, 76
SMALL = {"canonical_size": 24}  # boxes from 12 pixels go to stride 8, and from 24 to stride 16


def pyramid(channels=3, **options):
    return [normal(2, channels, -(-HEIGHT // stride), -(-WIDTH // stride), **options) for stride in STRIDES]


def padded_boxes(per_image):
    return boxes(2 * per_image, 1, HEIGHT, WIDTH)[:, 1:].view(2, per_image, 4)


def assert_matches_torchvision(levels, rois, bins, *sampling, backend):
    def taking_levels(operator):
        def call(*tensors, **options):
            return operator(tensors[:-1], tensors[-1], bins, STRIDES[: len(levels)], *sampling, **SMALL, **options)

        return call

    ours, plain = taking_levels(pyramid_roi_align), taking_levels(reference.pyramid_roi_align)
    assert_matches(ours, plain, *levels, rois, backend=backend)


@both_backends
@settings(max_examples=8)
@given(
    seed=seeds,
    bins=st.tuples(st.integers(1, 3), st.integers(1, 9)),
    sampling=st.tuples(st.sampled_from([-1, 2]), st.booleans()),
    padded=st.booleans(),
    dtype=dtypes,
    layout=layouts,
)
def test_matches_torchvision_in_float64(backend, seed, bins, sampling, padded, dtype, layout):
    torch.manual_seed(seed)
    rois = padded_boxes(3) if padded else boxes(6, 2, HEIGHT, WIDTH)
    assert_matches_torchvision(pyramid(dtype=dtype, layout=layout), rois, bins, *sampling, backend=backend)


@both_backends
def test_levels_with_different_layouts_and_a_frozen_one_match_torchvision(backend):
    levels = [pyramid(layout="channels_last")[0], pyramid(grad=False)[1], pyramid(layout="strided")[2]]
    assert_matches_torchvision(levels, padded_boxes(4), 2, backend=backend)


def test_equals_torchvisions_module():
    levels, per_image = pyramid(), list(padded_boxes(40))
    module = torchvision.ops.MultiScaleRoIAlign(["0", "1", "2"], 3, 2, canonical_scale=24)
    wanted = module({str(index): level for index, level in enumerate(levels)}, per_image, [(HEIGHT, WIDTH)] * 2)
    assert_near(pyramid_roi_align(levels, per_image, 3, STRIDES, 2, **SMALL), wide(wanted), 1e-5)


@both_backends
@pytest.mark.parametrize(
    ("strides", "sides"), [((8, 16, 32), [1, 223.9, 224, 447.9, 448, 900]), ((7, 14, 56), [1, 195, 196, 783, 784, 900])]
)
def test_the_size_of_a_box_chooses_its_level(backend, strides, sides):
    levels = [torch.full((1, 1, 900 // s + 1, 900 // s + 1), float(i), device=DEVICE) for i, s in enumerate(strides)]
    squares = torch.tensor([[[0, 0, side, side] for side in sides]], dtype=torch.float32, device=DEVICE)
    pooled = pyramid_roi_align(levels, squares, 1, strides, 1, backend=backend)
    assert pooled.flatten().tolist() == pytest.approx([0, 0, 1, 1, 2, 2])


@both_backends
def test_one_level_is_roi_align_and_padded_boxes_go_image_by_image(backend):
    level, padded = pyramid()[2], padded_boxes(3)
    wanted = torchvision.ops.roi_align(level, list(padded), 2, 1 / 16)
    assert_near(pyramid_roi_align([level], padded, 2, [16], backend=backend), wide(wanted), 1e-5)
    assert_near(roi_align(level, padded, 2, 1 / 16, backend=backend), wide(wanted), 1e-5)


@needs_triton
@pytest.mark.slow
def test_more_padded_boxes_than_one_scan_takes_match_torchvision():
    padded = torch.zeros(2, 130, 4, device=DEVICE)
    padded[:, [0, 129]] = padded_boxes(2)
    assert_matches_torchvision([normal(2, 1, 2, 9)], padded, 1, -1, True, backend="triton")


@both_backends
@pytest.mark.parametrize("aligned", [False, True])
def test_rows_of_zeros_give_finite_values_and_bad_boxes_give_zeros(backend, aligned):
    levels, padded = pyramid(), padded_boxes(3)
    padded[:, 1] = 0
    padded[:, 2, 2] = torch.tensor([torch.nan, torch.inf])
    pooled = pyramid_roi_align(levels, padded, 2, STRIDES, aligned=aligned, **SMALL, backend=backend)
    assert not pooled[[2, 5]].any()
    wanted = reference.pyramid_roi_align(levels, padded[:, :2], 2, STRIDES, aligned=aligned, **SMALL)
    assert_near(pooled[[0, 1, 3, 4]], wide(wanted), 1e-5)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(pooled.sum(), levels))


@both_backends
def test_no_boxes_give_zero_gradients(backend):
    levels = pyramid()
    pooled = pyramid_roi_align(levels, padded_boxes(0), 2, STRIDES, backend=backend)
    assert pooled.shape == (0, 3, 2, 2)
    assert not any(grad.any() for grad in torch.autograd.grad(pooled.sum(), levels))


@pytest.mark.parametrize("count", [1, 2])
def test_compiles_as_one_graph_with_changing_sizes(count):
    compiled = torch.compile(pyramid_roi_align, fullgraph=True, backend="aot_eager")
    for per_image, width in ((3, 9), (5, 12)):
        levels, padded = [normal(2, 3, 4, width * 2), normal(2, 3, 2, width)][:count], padded_boxes(per_image)
        results = [function(levels, padded, 2, STRIDES[:count], **SMALL) for function in (compiled, pyramid_roi_align)]
        assert torch.equal(*results)
        assert all(map(torch.equal, *(torch.autograd.grad(result.square().sum(), levels) for result in results)))


@both_backends
def test_fake_tensors_give_the_shapes_of_both_passes(backend):
    with FakeTensorMode():
        levels = [torch.empty(2, 3, side, side, requires_grad=True) for side in (8, 4)]
        pooled = pyramid_roi_align(levels, torch.empty(2, 5, 4), 7, STRIDES[:2], backend=backend)
        grads = torch.autograd.grad(pooled.sum(), levels)
    assert pooled.shape == (10, 3, 7, 7)
    assert [grad.shape for grad in grads] == [level.shape for level in levels]


def test_half_precision_padding_keeps_large_image_indices():
    rois = as_rois(torch.zeros(300, 1, 4, dtype=torch.bfloat16), torch.zeros(300, 1, 1, 1))
    assert rois[:, 0].tolist() == list(range(300))


MAPS, PADDED = torch.zeros(1, 2, 4, 4), torch.zeros(1, 3, 4)


@pytest.mark.parametrize(
    ("error", "named", "levels", "rois", "strides"),
    [
        (TypeError, "levels", MAPS, PADDED, [4]),
        (ValueError, "levels", [], PADDED, []),
        (ValueError, "levels", [MAPS] * 9, PADDED, range(1, 10)),
        (ValueError, r"levels\[1\]", [MAPS, MAPS[:, :1]], PADDED, [4, 8]),
        (TypeError, r"levels\[1\]", [MAPS, MAPS.half()], PADDED, [4, 8]),
        (ValueError, "strides", [MAPS, MAPS], PADDED, [4]),
        (ValueError, "strides", [MAPS, MAPS], PADDED, [1 / 4, 1 / 8]),
        (ValueError, "boxes", [MAPS], torch.zeros(2, 3, 4), [4]),
    ],
)
def test_an_error_names_the_argument(error, named, levels, rois, strides):
    with pytest.raises(error, match=f"^{named}"):
        pyramid_roi_align(levels, rois, 2, strides)


@both_backends
@pytest.mark.parametrize("strides", [(4, 8), (7, 14)])
def test_with_extents_an_image_is_pooled_as_if_it_had_no_padding(backend, strides):
    sizes = [(3 * strides[1], 2 * strides[1]), (strides[1], 5 * strides[1] + 3)]
    levels = [normal(2, 2, 48 // stride, 80 // stride) for stride in strides]
    padded = torch.stack([boxes(6, 1, *size)[:, 1:] for size in sizes])
    options = {"output_size": 3, "strides": strides, "aligned": True, "canonical_size": 16}
    extents = torch.tensor(sizes, device=DEVICE)
    found = pyramid_roi_align(levels, padded, **options, extents=extents, backend=backend)

    alone = []
    for image, (height, width) in enumerate(sizes):
        cropped = [level[[image], :, : height // s, : width // s] for level, s in zip(levels, strides, strict=True)]
        alone.append(pyramid_roi_align(cropped, padded[[image]], **options))
    wanted, upstream = torch.cat(alone), torch.randn_like(found)
    assert not torch.allclose(pyramid_roi_align(levels, padded, **options), wanted, atol=0.01)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(result, levels, upstream) for result in (found, wanted)))
