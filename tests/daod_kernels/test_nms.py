import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from daod_kernels import nms
from daod_kernels.nms import reference, torch_path
from tests.kernel_checks import DEVICE, both_backends, dtypes, needs_triton, seeds


def crowded_boxes(batch, count):
    corners = torch.rand(batch, count, 2) * 60
    return torch.cat([corners, corners + 10 + torch.rand(batch, count, 2) * 30], 2).to(DEVICE)


def distinct_scores(batch, count):
    return torch.rand(batch, count, device=DEVICE).argsort(1).float()


def one_image(boxes, scores, *args, labels=None, **options):
    boxes, scores = (torch.tensor([values], dtype=torch.float32, device=DEVICE) for values in (boxes, scores))
    labels = None if labels is None else torch.tensor([labels], device=DEVICE)
    return nms(boxes, scores, *args, labels, **options)[0].tolist()


@both_backends
@given(
    seed=seeds,
    count=st.sampled_from([1, 7, 64, 65, 200]),
    limit=st.sampled_from([1, 20, 64, 250]),
    threshold=st.sampled_from([0.0, 0.3, 0.5, 0.7, 1.0]),
    classes=st.sampled_from([0, 3]),
    dtype=dtypes,
)
def test_survivors_equal_torchvisions(backend, seed, count, limit, threshold, classes, dtype):
    torch.manual_seed(seed)
    boxes, scores = crowded_boxes(2, count).to(dtype), distinct_scores(2, count).to(dtype)
    scores[1, ::3] = -torch.inf
    labels = torch.randint(classes, (2, count), device=DEVICE) if classes else None
    found = nms(boxes, scores, threshold, limit, labels, backend=backend)
    assert found.dtype == torch.int64
    assert torch.equal(found, reference.nms(boxes, scores, threshold, limit, labels))


@pytest.mark.parametrize("limit", [700, 3000])
def test_the_pytorch_path_matches_torchvision_over_many_blocks(limit):
    boxes, scores = crowded_boxes(1, 3000), distinct_scores(1, 3000)
    wanted = reference.nms(boxes, scores, 0.7, limit)
    assert (wanted >= 0).sum() > torch_path.KEPT_AT_ONCE
    assert torch.equal(nms(boxes, scores, 0.7, limit, backend="torch"), wanted)


@both_backends
@pytest.mark.parametrize("threshold", [0.1, 0.2, 0.3, 1 / 3, 0.4, 0.5, 0.6, 0.7])
def test_an_iou_exactly_on_the_threshold_falls_as_in_torchvision(backend, threshold):
    corners = torch.randint(8, (1, 120, 2), device=DEVICE)
    boxes = torch.cat([corners, corners + torch.randint(1, 11, corners.shape, device=DEVICE)], 2).float()
    scores = distinct_scores(1, 120)
    assert (torchvision.ops.box_iou(boxes[0], boxes[0]) == threshold).any()
    found = nms(boxes, scores, threshold, 120, backend=backend)
    assert torch.equal(found, reference.nms(boxes, scores, threshold, 120))


@both_backends
def test_a_suppressed_box_suppresses_nothing(backend):
    chain = [[3 * step, 0, 3 * step + 10, 10] for step in range(80)]  # only neighbours overlap by more than 0.5
    assert one_image(chain, range(80, 0, -1), 0.5, 41, backend=backend) == [*range(0, 80, 2), -1]


@both_backends
def test_equal_scores_keep_their_order(backend):
    pairs = [[20 * (index // 2), 0, 20 * (index // 2) + 10, 10] for index in range(140)]
    assert one_image(pairs, [0.5] * 140, 0.5, 70, backend=backend) == list(range(0, 140, 2))


@both_backends
def test_padding_is_never_kept_and_suppresses_nothing(backend):
    scores = [torch.nan] * 70 + [-torch.inf, -5, -torch.inf, -9]
    assert one_image([[0, 0, 10, 10]] * 74, scores, 0.5, 3, backend=backend) == [71, -1, -1]


@both_backends
def test_labels_are_compared_exactly(backend):
    labels = [2**40, 2**40 + 1, 0, -3, 2**40 + 1]
    found = one_image([[0, 0, 0.01, 0.01]] * 5, [5, 4, 3, 2, 1], 0.5, 5, labels=labels, backend=backend)
    assert found == [0, 1, 2, 3, -1]


@both_backends
@pytest.mark.filterwarnings("ignore:invalid value")
def test_boxes_without_area_or_not_finite_overlap_nothing(backend):
    odd = [[5, 5, 5, 5], [5, 5, 5, 5], [10, 0, 0, 90], [10, 10, 0, 0], [torch.nan, 0, 10, 10], [0, 0, torch.inf, 10]]
    boxes = [*odd, [0, 0, 10, 10], [0, 0, 10, 9]]
    assert one_image(boxes, range(8, 0, -1), 0.5, 8, backend=backend) == [0, 1, 2, 3, 4, 5, 6, -1]


@both_backends
def test_strided_inputs_that_need_a_gradient_give_the_same_survivors(backend):
    boxes, scores = crowded_boxes(3, 30), distinct_scores(3, 30)
    labels = (torch.arange(30, device=DEVICE) % 2).expand(3, -1)
    strided = boxes.permute(2, 1, 0).contiguous().permute(2, 1, 0), scores.T.contiguous().T
    found = nms(*(one.requires_grad_() for one in strided), 0.4, 9, labels, backend=backend)
    assert torch.equal(found, reference.nms(boxes, scores, 0.4, 9, labels))


@both_backends
@pytest.mark.parametrize(("batch", "count", "limit"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_with_nothing_to_keep_the_result_is_all_padding(backend, batch, count, limit):
    found = nms(crowded_boxes(batch, count), distinct_scores(batch, count), 0.5, limit, backend=backend)
    assert found.shape == (batch, limit)
    assert (found == -1).all()


def test_compiles_as_one_graph_with_a_limit_that_follows_the_shape():
    def best_half(boxes, scores):
        return nms(boxes, scores, 0.5, boxes.shape[1] // 2)

    compiled = torch.compile(best_half, fullgraph=True, backend="aot_eager")
    for count in (20, 30, 44):
        boxes, scores = crowded_boxes(2, count), distinct_scores(2, count)
        assert torch.equal(compiled(boxes, scores), reference.nms(boxes, scores, 0.5, count // 2))


@needs_triton
def test_fake_tensors_give_the_shape():
    with FakeTensorMode():
        assert nms(torch.empty(2, 9, 4), torch.empty(2, 9), 0.5, 4, backend="triton").shape == (2, 4)


BOXES, SCORES = torch.zeros(1, 3, 4), torch.zeros(1, 3)


@pytest.mark.parametrize(
    ("error", "named", "arguments"),
    [
        (ValueError, "boxes", (BOXES[0], SCORES, 0.5, 2)),
        (ValueError, "scores", (BOXES, SCORES[:, :2], 0.5, 2)),
        (ValueError, "iou_threshold", (BOXES, SCORES, 50, 2)),
        (ValueError, "limit", (BOXES, SCORES, 0.5, -1)),
        (ValueError, "limit", (BOXES, SCORES, 0.5, 2.5)),
        (TypeError, "labels", (BOXES, SCORES, 0.5, 2, SCORES)),
    ],
)
def test_an_error_names_the_argument(error, named, arguments):
    with pytest.raises(error, match=f"^{named}"):
        nms(*arguments)
