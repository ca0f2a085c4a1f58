"""`--init` and `--target-labelled`."""

import shutil
from dataclasses import replace

import onnxruntime
import pytest
import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn, fasterrcnn_resnet50_fpn_v2
from torchvision.models.detection._utils import overwrite_eps
from torchvision.ops import FrozenBatchNorm2d

import daod
from daod.adaptation.options import TrainOptions
from daod.data import ReadOptions
from daod.detector.transfer import detector_from
from daod.training.trainer import Trainer


@pytest.fixture(scope="module")
def earlier(shapes, weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    daod.train(shapes["source"], out=folder, method="source-only", scale="demo", steps=2, weights=weights["teacher"])
    return folder


def test_classes_are_matched_by_name_and_a_new_one_starts_afresh(earlier):
    before = daod.load(earlier).detector
    settings = replace(before.settings, classes=("Triangle", "star", "circle"))
    after = detector_from(earlier / "model.safetensors", settings, "auto")
    assert before.settings.classes == ("circle", "square", "triangle")
    assert torch.equal(after.head.classifier.weight[[0, 2, 3]], before.head.classifier.weight[[2, 0, 3]])
    assert torch.equal(after.head.regressor.weight[:4], before.head.regressor.weight[8:])
    assert not any(torch.equal(after.head.classifier.weight[1], row) for row in before.head.classifier.weight)
    assert torch.equal(after.rpn.conv.weight, before.rpn.conv.weight)


def test_a_run_from_an_earlier_one_has_its_network_and_a_shorter_burn_in(earlier, shapes, tmp_path, capsys):
    options = TrainOptions(source=(shapes["test"],), target=(shapes["target"],), init=earlier, scale="small")
    source, _ = options.read_domains()
    recipe = options.method_for(source).recipe(source.classes)
    assert [stage.steps for stage in recipe.stages] == [600, 2400]
    assert recipe.detector.rpn.anchor_sizes == daod.load(earlier).detector.settings.rpn.anchor_sizes

    model = daod.train(
        shapes["test"], shapes["target"], out=tmp_path, init=earlier, rename="square=box", scale="demo", steps=2
    )
    assert "which has 2 of these classes. New: box" in capsys.readouterr().err
    assert len(model.training_images["source"]) == 12


def test_without_a_source_it_adapts_on_the_target_alone(earlier, shapes, tmp_path, monkeypatch):
    batches, real = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: batches.extend(args[2]) or real(*args))
    model = daod.train(target=shapes["target"], out=tmp_path, init=earlier, classes="Square", scale="demo", steps=3)
    assert [(batch.source, batch.target_truth) for batch in batches] == [(None, None)] * 3
    assert model.classes == ("square",)
    assert not torch.equal(model.detector.rpn.conv.weight, daod.load(earlier).detector.rpn.conv.weight)
    assert "the model that it started from" in (tmp_path / "comparison.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"classes": "star"}, "has no class 'star', and there is no --source"),
        ({"method": "rpa"}, "only the default method adapts without one"),
        ({"weights": "file"}, "takes no --weights"),
        ({"init": "absent"}, "absent: no such model file"),
        ({"init": None}, "needs --out, and --source or --init"),
    ],
)
def test_a_start_that_cannot_work_is_refused(changes, cause, earlier, shapes, tmp_path):
    with pytest.raises(daod.DaodError, match=cause):
        daod.train(target=shapes["target"], out=tmp_path, **{"init": earlier} | changes)


def test_a_few_labelled_target_images_make_up_a_third_of_the_labelled_ones(shapes, tmp_path):
    options = TrainOptions(source=(shapes["source"],), target_labelled=(shapes["test"],), read_options=ReadOptions())
    many = replace(
        options, source=(shapes["source"], *(shutil.copytree(shapes["target"], tmp_path / name) for name in "abcd"))
    )
    source, target = many.read_domains()
    from_target = [sample for sample in source.samples if shapes["test"] in sample.path.parents]
    assert (len(source), len(from_target), len(set(from_target)), len(target)) == (48, 16, 4, 4)
    assert all(len(sample.boxes) for sample in from_target)
    with pytest.raises(daod.DaodError, match="has no labelled box"):
        replace(
            options, target_labelled=(shutil.copytree(shapes["test"] / "images", tmp_path / "bare"),)
        ).read_domains()


def opinionated(model):
    """Random weights whose maps keep their scale, and whose scores are spread."""
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            parameter.data.fill_(0.1)
        elif "cls_" in name:
            parameter.data *= 60
    return model.eval()


def as_published(model):
    """The first version's COCO file has frozen norms without an epsilon, and two older names."""
    for module in list(model.modules()):
        for name, layer in module.named_children():
            if isinstance(layer, torch.nn.BatchNorm2d):
                frozen = FrozenBatchNorm2d(layer.num_features)
                frozen.load_state_dict(layer.state_dict())
                setattr(module, name, frozen)
    overwrite_eps(model, 0.0)
    renamed = {name.replace("conv.0.0.", "conv."): tensor for name, tensor in model.state_dict().items()}
    return {
        name.replace(".0.weight", ".weight").replace(".0.bias", ".bias") if "fpn" in name else name: tensor
        for name, tensor in renamed.items()
    }


@pytest.fixture
def image():
    return torch.nn.functional.interpolate(255 * torch.rand(1, 3, 9, 12), (203, 290), mode="bilinear")[0].byte()


def stock_and_imported(version, tmp_path):
    build, classes = (fasterrcnn_resnet50_fpn, 91) if version == 1 else (fasterrcnn_resnet50_fpn_v2, 4)
    stock = opinionated(
        build(weights=None, weights_backbone=None, num_classes=classes, min_size=150, rpn_post_nms_top_n_test=60)
    )
    torch.save(as_published(stock) if version == 1 else stock.state_dict(), tmp_path / "stock.pth")
    model = daod.load(tmp_path / "stock.pth", device="cpu")
    settings = model.detector.settings  # as small as the stock one, to save time
    model.detector.settings = replace(settings, short_side=150, rpn=replace(settings.rpn, test_proposals=(1000, 60)))
    return stock, model


@pytest.mark.parametrize("version", [1, 2])
@torch.no_grad()
def test_an_imported_detector_gives_torchvisions_own_detections(version, image, tmp_path):
    stock, model = stock_and_imported(version, tmp_path)
    assert model.classes[:3] == (("person", "bicycle", "car") if version == 1 else ("1", "2", "3"))
    (found,), (wanted,) = model.predict(image), stock([image / 255])
    assert len(wanted["scores"]) > 10
    torch.testing.assert_close(found, wanted | {"labels": wanted["labels"] - 1}, atol=2e-2, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
@torch.no_grad()
def test_the_export_of_an_imported_detector_gives_the_same_detections(version, image, tmp_path):
    _, model = stock_and_imported(version, tmp_path)
    (found,) = model.predict(image)
    assert len(found["scores"]) > 10
    model.export(tmp_path / "stock.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "stock.onnx").run(
        None, {"image": image.permute(1, 2, 0).numpy()}
    )
    exported = dict(zip(("boxes", "labels", "scores"), map(torch.from_numpy, exported), strict=True))
    torch.testing.assert_close(exported, found, atol=2e-2, rtol=0)


@pytest.mark.slow
def test_an_imported_detector_trains_and_is_stored_as_a_model_of_ours(shapes, tmp_path):
    stock = opinionated(fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None))
    torch.save(stock.state_dict(), tmp_path / "stock.pth")
    few = {"short_side": 96, "test_proposals": [50, 10], "samples": 8, "batch_size": 1}
    options = {"init": tmp_path / "stock.pth", "rename": "circle=Car", "scale": "demo", "steps": 2, "set": few}
    model = daod.train(shapes["source"], shapes["target"], out=tmp_path / "out", **options)
    own, car = model.detector.head.classifier.weight[0], stock.roi_heads.box_predictor.cls_score.weight[3]
    assert 0 < (own - car).abs().max() < 0.01
    assert model.detector.backbone.body.layer2[0].conv1.weight.isfinite().all()
