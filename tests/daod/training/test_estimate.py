"""The time that a run announces, on a clock that the test turns."""

import re
from dataclasses import replace

import pytest

from daod.cli import main
from daod.data import open_dataset
from daod.training import estimate, run
from daod.training.trainer import Trainer


@pytest.fixture
def announced(make_run, monkeypatch, capsys):
    """The seconds that a run announces, if a step takes as many as its stage costs.

    Under `--compile`, a stage's first step takes a hundred times as long again.
    """
    clock = [0.0]

    def step(trainer, number, batches):
        compiles = trainer.compiled and number == trainer.context.schedule.steps.start
        clock[0] += trainer.context.stage.cost * (1 + 100 * compiles)

    monkeypatch.setattr(estimate.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Trainer, "step", step)

    def train(folder, closing_pixels=0, compiled=False, **changes):
        made = make_run("teacher", folder, steps=80, **changes)
        replace(made, machine=replace(made.machine, compile=compiled)).train("run", closing_pixels=closing_pixels)
        ((minutes, seconds),) = re.findall(r"expect about 0:(\d+):(\d+)", capsys.readouterr().err)
        return 60 * int(minutes) + int(seconds)

    return train


def test_a_later_stage_counts_by_its_cost(announced):
    without_search = ("find_scale=false", "searched_share=0")
    assert announced("plain", overrides=without_search) == 40 + 40 * 2.1
    assert announced("searching") > 40 + 40 * 2.1


def test_compiling_a_later_stage_counts_too(announced):
    without_search = ("find_scale=false", "searched_share=0")
    assert announced("run", compiled=True, overrides=without_search) == (100 + 40) + (100 + 40) * 2.1


def test_what_is_detected_after_training_counts_too(announced):
    overrides = ("crop=100,50", "batch_size=2")
    detected = 100 * 2 * 100 * 50  # the pixels of 100 steps
    assert announced("run", detected, adapt=False, overrides=overrides) == 80 + 100 * estimate.DETECTION_COST


def test_the_set_that_the_command_scores_on_counts_too(shapes, weights, command, tmp_path, monkeypatch):
    closing_pixels = []
    monkeypatch.setattr(run, "steps_left", lambda trainer, later_stages, pixels: closing_pixels.append(pixels) or 1)
    options = ("--source", shapes["source"], "--weights", weights["teacher"], "--out", tmp_path / "run")
    recipe = ("--method", "source-only", "--scale", "demo", "--steps", 2, "--set", "short_side=64", "long_side=999")
    assert command(main, "train", *options, *recipe, "--test", shapes["test"])[0] == 0
    test = open_dataset(shapes["test"], "test")
    width, height = test.samples[0].width, test.samples[0].height
    assert closing_pixels == [len(test) * 64 * round(64 * width / height)]
