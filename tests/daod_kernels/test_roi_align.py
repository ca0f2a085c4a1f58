import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.measuring import profiled
from daod_kernels import roi_align
from daod_kernels.roi_align import reference, torch_sparse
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


@both_backends
@given(
    seed=seeds,
    shape=st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 7), st.integers(1, 20)),
    bins=st.tuples(st.integers(1, 3), st.integers(1, 10)),
    sampling=st.tuples(st.sampled_from([1.0, 0.25]), st.sampled_from([-1, 0, 1, 2]), st.booleans()),
    dtype=dtypes,
    layout=layouts,
)
def test_matches_torchvision_in_float64(backend, seed, shape, bins, sampling, dtype, layout):
    torch.manual_seed(seed)
    rois = boxes(3, shape[0], *shape[2:])
    rois[:, 1:] /= sampling[0]
    maps = normal(*shape, dtype=dtype, layout=layout)
    assert_matches(roi_align, reference.roi_align, maps, rois, bins, *sampling, backend=backend)


@both_backends
@pytest.mark.parametrize(("shape", "count", "bins"), [((1, 130, 2, 35), 2, (17, 18)), ((1, 2, 2, 3), 131, 1)])
def test_more_than_one_block_of_channels_bins_or_boxes_matches_torchvision(backend, shape, count, bins):
    assert_matches(roi_align, reference.roi_align, normal(*shape), boxes(count, 1, *shape[2:]), bins, backend=backend)


def test_chunks_of_boxes_add_up(monkeypatch):
    monkeypatch.setattr(torch_sparse, "WINDOW", 999)
    maps = normal(2, 3, 9, 11, dtype=torch.float64)
    assert_matches(roi_align, reference.roi_align, maps, boxes(40, 2, 9, 11).double(), 3, backend="torch")


@both_backends
@pytest.mark.parametrize("aligned", [False, True])
def test_samples_on_the_border_and_boxes_without_area_match_torchvision(backend, aligned):
    rois = [
        [0, -2, -2, 2, 2],
        [0, -1.5, -1.5, 2.5, 2.5],
        [0, 3, 3, 7, 7],
        [0, 4.5, 4.5, 8.5, 8.5],
        [0, 2, 2, 2, 2],
        [0, 4, 4, 1, 1],
    ]
    rois = torch.tensor(rois, device=DEVICE)
    assert_matches(roi_align, reference.roi_align, normal(1, 2, 6, 6), rois, 2, 1.0, 2, aligned, backend=backend)


@both_backends
def test_bins_of_a_whole_number_of_pixels_take_that_many_samples(backend):
    """In float32, 21 times a seventh is a little more than 3."""
    rois = torch.tensor([[0.0, 0, 0, 21, 21]], device=DEVICE)
    assert_matches(roi_align, reference.roi_align, normal(1, 1, 22, 22), rois, 7, backend=backend)


@both_backends
def test_extents_end_the_map_early_and_cannot_make_it_larger(backend):
    maps, padded = normal(3, 2, 6, 7), boxes(12, 1, 12, 14)[:, 1:].view(3, 4, 4)
    extents = torch.tensor([[9, 6], [900, 900], [0, 8]], device=DEVICE)
    pooled = roi_align(maps, padded, 2, 0.5, extents=extents, backend=backend)
    assert_near(pooled[:4], wide(reference.roi_align(maps[:1, :, :4, :3], padded[:1], 2, 0.5)), 1e-5)
    assert_near(pooled[4:8], wide(reference.roi_align(maps[1:2], padded[1:2], 2, 0.5)), 1e-5)
    assert not pooled[8:].any()


def test_a_list_of_boxes_per_image_matches_torchvision():
    maps, lists = normal(3, 2, 8, 8), [boxes(count, 1, 8, 8)[:, 1:] for count in (2, 0, 3)]
    assert_near(roi_align(maps, lists, 3), torchvision.ops.roi_align(maps, lists, 3), 1e-5)


@both_backends
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_upstream_gradients_strides_do_not_matter(backend, layout):
    maps, rois = normal(1, 1, 8, 8, layout=layout), torch.tensor([[0.0, 1, 1, 5, 5]], device=DEVICE)
    pooled, upstream = roi_align(maps, rois, 2, backend=backend), normal(1, 1, 2, 2, grad=False).mT
    grads = [
        torch.autograd.grad(pooled, maps, grad, retain_graph=True)[0] for grad in (upstream, upstream.contiguous())
    ]
    assert torch.equal(*grads)
    (from_sum,) = torch.autograd.grad(pooled.sum(), maps, retain_graph=True)
    assert from_sum.sum().item() == pytest.approx(4)
    assert torch.equal(from_sum, torch.autograd.grad(pooled, maps, torch.ones_like(pooled))[0])


@both_backends
def test_the_result_has_the_inputs_layout_and_can_be_changed_in_place(backend):
    rois = boxes(2, 1, 5, 5)
    assert roi_align(normal(1, 4, 5, 5), rois, 2, backend=backend).is_contiguous()
    pooled = roi_align(normal(1, 4, 5, 5, layout="channels_last"), rois, 2, backend=backend)
    assert pooled.is_contiguous(memory_format=torch.channels_last)
    pooled.relu_().sum().backward()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_last_row_of_an_output_past_two_to_the_31_is_right():
    maps, rois = normal(1, 1024, 37, 75, dtype=torch.bfloat16, grad=False), boxes(10_752, 1, 37, 75)
    assert torch.equal(roi_align(maps, rois, 14)[-1:], roi_align(maps, rois[-1:], 14))


@needs_triton
def test_strides_that_reach_past_two_to_the_31_change_neither_pass():
    torch.use_deterministic_algorithms(False)  # or the 4 GB, of which a few pages are touched, would be filled
    far = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE).as_strided((3, 2, 2, 2), (2**30, 1, 4, 2))
    near, rois = normal(3, 2, 2, 2, dtype=torch.float16), torch.tensor([[2.0, 0, 0, 2, 2]] * 3, device=DEVICE)
    pooled = roi_align(near, rois, 2, backend="triton")
    assert torch.equal(roi_align(far.copy_(near.detach()), rois, 2, backend="triton"), pooled)
    assert torch.equal(
        *(torch.autograd.grad(pooled, near, grad, retain_graph=True)[0] for grad in (far, near.detach()))
    )


@both_backends
def test_bad_boxes_give_zeros_and_leave_the_others_alone(backend):
    nan, inf, maps = torch.nan, torch.inf, normal(1, 2, 5, 5)
    bad = [
        [0, nan, 0, 3, 3],
        [0, 0, 0, inf, 3],
        [3, 0, 0, 3, 3],
        [-1, 0, 0, 3, 3],
        [nan, 0, 0, 3, 3],
        [0, 900, 900, 950, 950],
    ]
    rois = torch.tensor([[0, 1, 1, 4, 4], *bad, [0, -9e5, -9e5, -8e5, -8e5], [0, 0, 0, 1e30, 1e30]], device=DEVICE)
    pooled, alone = roi_align(maps, rois, 2, backend=backend), roi_align(maps, rois[:1], 2, backend=backend)
    assert torch.equal(pooled[:1], alone)
    assert not pooled[1:].any()
    assert torch.equal(*(torch.autograd.grad(result.sum(), maps)[0] for result in (pooled, alone)))


@both_backends
@pytest.mark.parametrize(
    ("shape", "count"), [((1, 2, 4, 4), 0), ((1, 0, 4, 4), 2), ((0, 2, 4, 4), 2), ((1, 2, 0, 4), 2)]
)
def test_empty_inputs_give_zeros_of_the_right_shape(backend, shape, count):
    maps = normal(*shape)
    pooled = roi_align(maps, boxes(count, 1, 4, 4), 3, backend=backend)
    assert pooled.shape == (count, shape[1], 3, 3)
    assert not pooled.any()
    assert not torch.autograd.grad(pooled.sum(), maps)[0].any()


def test_overlapping_boxes_give_the_same_gradient_every_time_in_little_memory():
    torch.use_deterministic_algorithms(False)
    maps, rois, upstream = normal(1, 256, 50, 50), boxes(512, 1, 50, 50), normal(512, 256, 7, 7, grad=False)

    def gradient():
        return torch.autograd.grad(roi_align(maps, rois, 7), maps, upstream)[0]

    first = gradient()
    assert all(torch.equal(gradient(), first) for _ in range(9))
    assert profiled(gradient)[0] < 4 * (maps.nbytes + upstream.nbytes)


def test_replaces_torchvisions_inside_its_faster_rcnn(monkeypatch):
    from torchvision.models import detection

    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=3, box_batch_size_per_image=16
    )
    images = [torch.rand(3, 96, 128), torch.rand(3, 96, 96)]
    targets = [{"boxes": torch.tensor([[10.0, 20, 70, 80]]), "labels": torch.tensor([1])}] * 2

    def step():
        torch.manual_seed(0)
        losses = model(images, targets)
        return torch.stack(list(losses.values())), torch.autograd.grad(
            losses["loss_classifier"], model.backbone.fpn.layer_blocks[0][0].weight
        )[0]

    stock, calls = step(), []
    monkeypatch.setattr(
        torchvision.ops.poolers, "roi_align", lambda *args, **kwargs: calls.append(1) or roi_align(*args, **kwargs)
    )
    for found, wanted in zip(step(), stock, strict=True):
        assert_near(found, wide(wanted), 1e-4)
    assert calls
