import functools
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from daod_kernels import prototype_loss, roi_align, roi_prototype_loss
from daod_kernels.roi_align import torch_sparse
from daod_kernels.roi_prototype_loss import reference
from tests.kernel_checks import (
    DEVICE,
    assert_matches,
    assert_near,
    both_backends,
    boxes,
    dtypes,
    layouts,
    normal,
    seeds,
    wide,
)


def covering(count, batch, height, width):
    """Boxes that reach into the map: the plain form's gradient at a pooled row of zeros is 1e12."""
    rois = boxes(count, batch, height, width)
    rois[:, 1:3] = rois[:, 1:3].clamp_min(-0.4) * 0.6
    rois[:, 3:] = rois[:, 1:3] + 0.5 + (rois[:, 3:] - rois[:, 1:3]).abs() / 2
    return rois


@both_backends
@given(
    seed=seeds,
    shape=st.tuples(st.integers(1, 2), st.integers(3, 9), st.integers(3, 6), st.integers(3, 40)),
    count=st.integers(0, 4),
    bins=st.tuples(st.integers(2, 3), st.integers(2, 10)),
    sampling=st.fixed_dictionaries({"sampling_ratio": st.sampled_from([-1, 2]), "aligned": st.booleans()}),
    dtype=dtypes,
    layout=layouts,
    needs=st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, False, True])).filter(any),
)
def test_eq_4_6_and_8_match_float64(backend, seed, shape, count, bins, sampling, dtype, layout, needs):
    torch.manual_seed(seed)
    maps, prototypes = normal(*shape, dtype=dtype, layout=layout, grad=needs[0]), normal(2, shape[1], grad=needs[1])
    arguments = maps, covering(count, shape[0], *shape[2:]), torch.randint(2, (count,), device=DEVICE), prototypes
    options = {
        "output_size": bins,
        "cam": None if needs[2] is None else normal(count, *bins, grad=needs[2]),
        "margin": -0.1,
    }
    assert_matches(roi_prototype_loss, reference.roi_prototype_loss, *arguments, **options, **sampling, backend=backend)


@both_backends
def test_more_than_one_block_of_boxes_and_channels_matches_float64(backend, monkeypatch):
    monkeypatch.setattr(torch_sparse, "WINDOW", 99)
    arguments = normal(2, 130, 3, 5), covering(19, 2, 3, 5), torch.arange(19, device=DEVICE) % 2, normal(2, 130)
    options = {"output_size": 2, "cam": normal(19, 2, 2), "backend": backend}
    assert_matches(roi_prototype_loss, reference.roi_prototype_loss, *arguments, **options)


@both_backends
def test_bad_boxes_count_as_rows_of_zeros(backend):
    rois = torch.tensor(
        [[0, 1, 1, 4, 4], [0, torch.nan, 0, 3, 3], [3, 0, 0, 3, 3], [-1, 0, 0, 3, 3], [0, 99, 99, 120, 120]],
        device=DEVICE,
    )
    maps, labels, prototypes = normal(1, 4, 5, 5), torch.ones(5, dtype=torch.long, device=DEVICE), normal(2, 4)
    fused = roi_prototype_loss(maps, rois, labels, prototypes, backend=backend)
    alone = prototype_loss(roi_align(maps, rois[:1], 7), labels[:1], prototypes)
    assert_near(fused, wide((alone + 4) / 5), 1e-5)
    assert_near(torch.autograd.grad(fused, maps)[0], wide(torch.autograd.grad(alone / 5, maps)[0]), 1e-5)


@both_backends
def test_a_map_and_bins_larger_than_one_tile_match_float64(backend):
    rois = torch.tensor([[0, 2.3, 1.2, 131.7, 17.4], [0, 129.1, 16.2, 132.6, 17.9]], device=DEVICE)
    arguments = normal(1, 4, 19, 134), rois, torch.tensor([2, 0], device=DEVICE), normal(3, 4)
    options = {"output_size": (17, 18), "cam": normal(2, 17, 18), "backend": backend}
    assert_matches(roi_prototype_loss, reference.roi_prototype_loss, *arguments, **options)


@both_backends
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("most_weights", [2**25, 128])
def test_a_batch_of_boxes_matches_float64_in_one_part_and_in_several(backend, padded, most_weights, monkeypatch):
    if backend == "triton":
        path = importlib.import_module("daod_kernels.roi_prototype_loss.triton_path")
        monkeypatch.setattr(path, "MOST_WEIGHTS", most_weights)
    rois = covering(6, 2, 4, 7)
    valid = torch.tensor([True, True, False, True, False, True], device=DEVICE)
    some = rois[:, 1:].unflatten(0, (2, 3)) if padded else rois
    arguments = normal(2, 8, 4, 7), some, torch.arange(6, device=DEVICE) % 3, normal(3, 8)
    options = {"output_size": 2, "cam": normal(6, 2, 2, grad=most_weights == 128), "valid": valid, "backend": backend}
    assert_matches(roi_prototype_loss, reference.roi_prototype_loss, *arguments, **options)


@both_backends
def test_each_image_of_a_padded_batch_is_pooled_as_if_it_were_alone(backend):
    extents = torch.tensor([[12, 14], [8, 10]], device=DEVICE)
    some = torch.tensor([[1.0, 2, 13, 11], [5, 3, 15, 13]], device=DEVICE).expand(2, 2, 4)
    maps, prototypes, cam = normal(2, 8, 6, 7), normal(2, 8), normal(4, 3, 3)
    labels = torch.arange(4, device=DEVICE) % 2
    options = {"output_size": 3, "spatial_scale": 0.5}

    def image_by_image(maps, boxes, labels, prototypes, cam):
        cropped = maps[:1], maps[1:, :, :4, :5]
        parts = zip(cropped, boxes.split(1), labels.split(2), cam.split(2), strict=True)
        return sum(reference.roi_prototype_loss(*part[:3], prototypes, cam=part[3], **options) for part in parts) / 2

    batched = functools.partial(roi_prototype_loss, extents=extents, **options)
    assert_matches(batched, image_by_image, maps, some, labels, prototypes, cam=cam, backend=backend)
