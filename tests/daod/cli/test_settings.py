import json
from typing import get_args

import pytest

import daod
from daod.adaptation.options import MethodName
from daod.cli import main


@pytest.fixture
def settings(command, shapes):
    def run(*args):
        status, printed, said = command(main, "settings", "--source", shapes["source"], "--scale", "small", *args)
        return json.loads(printed) if status == 0 else said.splitlines()[-1]

    return run


def changes(before, after):
    return {key: value for key, value in after.items() if before[key] != value}


@pytest.mark.parametrize("method", get_args(MethodName))
def test_every_listed_setting_can_be_set_to_its_listed_value(method, settings):
    listed = settings("--method", method)
    assert len(listed) > 30
    assert (
        settings("--method", method, "--set", *(f"{key}={json.dumps(value)}" for key, value in listed.items()))
        == listed
    )


def test_the_end_of_a_key_sets_every_stage_and_a_whole_key_wins(settings):
    usual = settings()
    found = changes(
        usual, settings("--set", "stages.teacher.solver.lr=3e-4", "lr=5e-4", "--set", "distillation.weight=2")
    )
    assert found == {
        "stages.burn-in.solver.lr": 5e-4,
        "stages.teacher.solver.lr": 3e-4,
        "stages.teacher.distillation.weight": 2,
    }
    assert changes(usual, settings("--set", "crop=64,32")) == {
        "stages.burn-in.images.crop": [64, 32],
        "stages.teacher.images.crop": [64, 32],
    }


def test_anchors_follow_a_changed_image_size(settings):
    usual = settings()
    doubled = settings("--set", f"short_side={2 * usual['detector.short_side']}")
    sizes = [2 * size for size in usual["detector.rpn.anchor_sizes"]]
    assert doubled["detector.rpn.anchor_sizes"] == pytest.approx(sizes, rel=0.01)


def test_settings_are_listed_without_any_data(command):
    status, printed, _ = command(main, "settings", "--scale", "paper")
    assert (status, json.loads(printed)["detector.backbone"]) == (0, "convnext_tiny.fb_in22k")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("batchsize=4", "--set batchsize: there is no such setting. Did you mean batch_size"),
        ("lr=fast", "--set lr: 'fast' is no value for it"),
        ("lr=-1", "--set lr: '-1' is no value for it. Input should be greater than 0"),
        ("lr=.nan", "--set lr: '.nan' is no value for it"),
        ("batch_size=1.5", "--set batch_size: '1.5' is no value"),
        ("batch_size=true", "--set batch_size: 'true' is no value"),
        ("optimizer=lion", "'sgd' or 'adamw'"),
        ("nms_iou=0.4", "could mean detector.rpn.nms_iou or detector.head.nms_iou"),
        ("lr", "--set takes KEY=VALUE"),
        ("lr=1 lr=2", "--set lr: is given twice"),
        ("strides=8,16", "strides must double up to 32"),
        ("anchor_sizes=8,16", "must be a multiple of the 3 strides"),
        ("backbone=resnet7", "timm has no model 'resnet7'"),
        ("backbone=hf-hub:someone/model", "timm has no model"),
        ("stages.burn-in.steps=0 stages.teacher.steps=0", "no step"),
    ],
)
def test_a_wrong_key_or_value_is_refused_by_name(overrides, cause, settings):
    assert cause in settings("--set", *overrides.split())


def test_a_setting_reaches_training_and_is_part_of_the_runs_identity(shapes, weights, tmp_path):
    options = {"out": tmp_path, "method": "source-only", "weights": weights["teacher"], "scale": "demo", "steps": 2}
    model = daod.train(shapes["source"], **options, set={"short_side": 64, "max_detections": 3, "min_score": 0})
    assert model.detector.settings.short_side == 64
    assert len(model.predict(shapes["test"] / "images/001.png")[0]["boxes"]) == 3
    with pytest.raises(daod.DaodError, match=r"detector\.head\.max_detections was 3, and is 4"):
        daod.train(shapes["source"], **options, set=["short_side=64", "max_detections=4", "min_score=0"])
