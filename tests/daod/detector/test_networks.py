"""The rewritten networks against open_clip's and torchvision's own."""

from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
import torchvision

from daod.detector.conv import Conv
from daod.detector.depthwise import Depthwise
from daod.detector.linear import Linear
from daod.detector.pretrained import pretrained_text_encoder
from daod.detector.text import PromptTree
from daod.errors import DaodError
from tests.kernel_checks import assert_near, wide

BOXES = [torch.tensor([[3.0, 5, 70, 60], [-20, 10, 40, 90], [50, 20, 58, 31]])]


@pytest.fixture
def winograd_from_64_channels(monkeypatch):
    monkeypatch.setattr("daod.detector.conv.LEAST_CHANNELS", 64)


@pytest.mark.parametrize("shape", [(2, 128, 18, 23), (11, 128, 7, 7), (1, 64, 24, 24), (2, 64, 61, 70)])
@pytest.mark.parametrize("frozen_norm", [False, True])
@pytest.mark.usefixtures("winograd_from_64_channels", "either_library")
def test_winograd_matches_the_direct_form_in_float64(shape, frozen_norm):
    conv, x = Conv(shape[1], 17, 3, frozen_norm=frozen_norm), torch.randn(shape, requires_grad=True)
    conv.bias.data.normal_()
    scale = conv.scale.uniform_(0.5, 2) if frozen_norm else torch.ones(17)
    leaves = [x, *conv.parameters()]
    wide_x, weight, bias = wide(x), wide(conv.weight), wide(conv.bias)
    found, wanted = conv(x), F.conv2d(wide_x, weight * scale[:, None, None, None], bias, padding=1)
    assert "Winograd" in found.grad_fn.name()
    assert_near(found.relu_(), wanted := wanted.relu(), 1e-5)
    upstream = torch.randn_like(found)
    references = torch.autograd.grad(wanted, [wide_x, weight, bias][: len(leaves)], wide(upstream))
    for grad, reference in zip(torch.autograd.grad(found, leaves, upstream), references, strict=True):
        assert_near(grad, reference, 1e-5)


@pytest.mark.parametrize("shape", [(2, 20, 6, 10), (3, 7, 25, 18), (1, 16, 1, 2)])
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_depthwise_gradients_match_the_direct_form_in_float64(shape, mixed, tolerance):
    conv, x = Depthwise(shape[1]), torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()
    leaves = [x, conv.weight, conv.bias]
    with torch.autocast("cpu", enabled=mixed):
        found = conv(x)
    wanted = F.conv2d(*(wide_leaves := [wide(leaf) for leaf in leaves]), padding=3, groups=shape[1])
    assert "ForwardPasses" in found.grad_fn.name()
    assert_near(found, wanted, tolerance)
    upstream = torch.randn_like(found)
    references = torch.autograd.grad(wanted, wide_leaves, wide(upstream))
    for grad, reference in zip(torch.autograd.grad(found, leaves, upstream), references, strict=True):
        assert_near(grad, reference, tolerance)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize(("shape", "bias"), [((3, 11, 260), True), ((20, 33), False), ((0, 33), True)])
def test_linear_matches_torchs_in_float64(shape, bias):
    layer, x = Linear(shape[-1], 19, bias), torch.randn(shape, requires_grad=True)
    leaves = [x, *layer.parameters()]
    found, wanted = layer(x), F.linear(*(wide_leaves := [wide(leaf) for leaf in leaves]))
    assert_near(found, wanted, 1e-5)
    upstream = torch.randn_like(found)
    references = torch.autograd.grad(wanted, wide_leaves, wide(upstream))
    for grad, reference in zip(torch.autograd.grad(found, leaves, upstream), references, strict=True):
        assert_near(grad, reference, 1e-5)


@pytest.mark.usefixtures("winograd_from_64_channels")
@torch.no_grad()
def test_kept_filters_follow_new_weights():
    conv, x = Conv(128, 4, 3).eval(), torch.randn(1, 128, 8, 8)
    before = conv(x)
    conv.load_state_dict({"weight": 2 * conv.weight, "bias": conv.bias})
    assert_near(conv(x), wide(2 * before), 1e-5)


def test_vgg_matches_its_weights_own_network(make_run, tiny_vgg):
    detector, x = make_run("rpa").start().eval(), torch.randn(1, 3, 80, 96)
    maps = detector.backbone(x)
    assert_near(maps["relu3_2"], wide(tiny_vgg.features[:14](x)), 1e-5)
    pooled = torchvision.ops.roi_align(tiny_vgg.features[:30](x), BOXES, 7, 1 / 16)  # Eq. 4
    wanted = tiny_vgg.pre_logits.fc2(tiny_vgg.pre_logits.fc1(pooled).relu()).relu().flatten(1)
    assert_near(detector.head.embed([maps["top"]], BOXES, "auto"), wide(wanted), 1e-5)


@torch.no_grad()
def test_the_pyramid_matches_timm_and_torchvision(make_run, tiny_convnext):
    detector, x = make_run("teacher").start(), torch.randn(2, 3, 512, 576)
    ours, stages = detector.backbone, tiny_convnext.forward_intermediates(x, [1, 2, 3], intermediates_only=True)
    pyramid = torchvision.ops.FeaturePyramidNetwork([1] * 3, 32)
    pyramid.inner_blocks, pyramid.layer_blocks = ours.lateral, ours.smooth
    wanted, found = pyramid(dict(zip(ours.levels, stages, strict=True))), ours(x)
    for name in ours.levels:
        assert_near(found[name], wide(wanted[name]), 1e-5)

    boxes = [torch.tensor([[0.0, 9, 500, 500], [9, 9, 60, 40]]), torch.tensor([[50.0, 20, 300, 260]])]
    pooled = detector.head.pool(list(wanted.values()), boxes, "auto")
    for row, (image, box, stride) in enumerate([(0, boxes[0][:1], 32), (0, boxes[0][1:], 8), (1, boxes[1], 16)]):
        alone = torchvision.ops.roi_align(wanted[f"stride{stride}"][image, None], [box], 7, 1 / stride, aligned=True)
        assert_near(pooled[row], wide(alone[0]), 1e-5)


def test_clip_matches_open_clip_and_eq_1(make_run, tiny_clip):
    detector, x, visual = make_run("dapro").start(), torch.randn(1, 3, 80, 96), tiny_clip.visual
    top = visual.layer3(visual.layer2(visual.layer1(visual.stem(x))))
    wanted = visual.attnpool(visual.layer4(torchvision.ops.roi_align(top, BOXES, 14, 1 / 16, aligned=True)))
    found = detector.head.embed([detector.backbone(x)["top"]], BOXES, "auto")
    assert_near(found, wide(wanted), 1e-5)

    texts = ["square", *(fill("square") for fill in open_clip.OPENAI_IMAGENET_TEMPLATES)]
    square = tiny_clip.encode_text(open_clip.tokenize(texts)).mean(0)
    logits = detector.head.logits(found, "auto")
    assert_near(logits[:, 1], 100 * F.cosine_similarity(wide(wanted), wide(square)[None]), 1e-4)
    assert not logits[:, 3].any()


def test_a_prompt_tree_matches_whole_prompts_in_fewer_tokens(weights, tiny_clip):
    encoder, texts = (
        pretrained_text_encoder(4, Path(weights["dapro"])),
        ["a photo of a car", "a photo of a big bus", "car", "car"],
    )
    tree = PromptTree([encoder.prompt(text) for text in texts])
    assert_near(encoder(tree), wide(tiny_clip.encode_text(open_clip.tokenize(texts))), 1e-5)
    assert len(tree.tokens) == 12
    with pytest.raises(DaodError, match="at most 77"):
        encoder.prompt("car " * 80)
