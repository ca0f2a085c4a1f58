"""Runs the manual's examples and commands as they are written, on tiny networks and a few steps."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torchvision
from safetensors.torch import load_file

import daod.cli
import daod_kernels
import reproductions.cli
from daod.methods import DaPro, Method, Rpa, Teacher
from daod.training.run import Run
from reproductions.engine import verdicts
from tests import trees

ROOT = Path(__file__).parents[1]
PROGRAMS = {"daod": daod.cli.main, "daod-reproduce": reproductions.cli.main}
NOX = "nox -s reproduce-"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def run_examples(page):
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(block, names)
    return names


@pytest.fixture
def run_commands(command, shapes, weights, tmp_path, monkeypatch):
    """In a folder that holds what the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    for name, role in (("labelled", "source"), ("labelled-target", "test")):
        shutil.copytree(shapes[role], name)
    shutil.copytree(shapes["target"] / "images", "unlabelled")
    own_weights = {Teacher: weights["teacher"], Rpa: weights["rpa"], DaPro: weights["dapro"]}
    by_network = {"fpn": weights["teacher"], "vgg16": weights["rpa"], "clip-rn50": weights["dapro"]}
    real = Method.recipe

    def short_and_narrow(method, classes):
        file = next(file for kind, file in own_weights.items() if isinstance(method, kind))
        return real(replace(method, scale="demo", steps=3, weights=file), classes)

    monkeypatch.setattr(Method, "recipe", short_and_narrow)
    monkeypatch.setattr(Run, "weights_file", property(lambda run: Path(by_network[run.recipe.detector.network])))
    monkeypatch.setattr(verdicts, "RESAMPLES", 5)

    def run(page):
        """Gives what each command printed. Those that need the papers' own data sets only plan."""
        lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace(NOX, "daod-reproduce ").replace(" -- ", " ")
        printed = []
        for program, *args in filter(None, (shlex.split(line, comments=True) for line in lines.splitlines())):
            if program in PROGRAMS:
                status, out, said = command(PROGRAMS[program], *args, *["--plan"] * ("--data-root" in args))
                assert status == 0, said
                printed.append(out)
        return printed

    return run


def test_the_readmes_commands_train_predict_and_plan(run_commands):
    assert len(run_commands("README.md")) == 3
    assert Path("found/detections.json").exists()


def test_the_adapting_pages_commands_and_its_technique_train(run_commands):
    assert "AP50" in run_commands("docs/adapting.md")[3]
    assert all(Path(out, "model.safetensors").exists() for out in ("continued", "adapted", "helped"))
    run_examples("docs/adapting.md")
    plain, matched = (load_file(f"{out}/model.safetensors")["rpn.conv.weight"] for out in ("run", "matched-run"))
    assert not plain.equal(matched)


def test_the_assessing_pages_commands_give_a_verdict_and_images_to_label(run_commands):
    for seed, out in enumerate(("run", "other-run")):
        daod.train("labelled", out=out, method="source-only", seed=seed)
    alone, compared = run_commands("docs/assessing.md")
    assert "not an accuracy" in alone
    assert len(json.loads(compared)["label_next"]) == 6


def test_the_training_pages_changed_setting_reaches_the_run(run_commands):
    settings, _ = run_commands("docs/training.md")
    assert json.loads(settings)["stages.teacher.distillation.weight"] == 1
    assert '"stages.teacher.distillation.weight": 2' in Path("tuned/run.json").read_text()


def test_the_reproducing_pages_commands_plan_and_run(run_commands):
    assert ["are left" in out for out in run_commands("docs/reproducing.md")] == [True, True, False]


def test_the_kernels_pages_examples_give_their_stated_shapes(monkeypatch):
    monkeypatch.setattr(torchvision.ops.poolers, "roi_align", None)
    names = run_examples("docs/kernels.md")
    assert (names["pooled"].shape, names["logits"].shape) == ((2, 64, 7, 7), (4, 2, 9))
    assert names["maps"].grad.any()
    assert torchvision.ops.poolers.roi_align is daod_kernels.roi_align


def test_the_data_pages_example_scores_a_known_case(run_commands, tmp_path, monkeypatch):
    daod.train("labelled", out="run", method="source-only")
    trees.write(tmp_path / "detections.json", "[]")
    assert len(run_commands("docs/data.md")) == 3
    monkeypatch.chdir(trees.coco(tmp_path / "cars"))
    trees.write(Path("detections.json"), '[{"image_id": 1, "category_id": 1, "bbox": [10, 5, 20, 20], "score": 1}]')
    names = run_examples("docs/data.md")
    assert names["scores"]["ap50"] == pytest.approx(25)
    assert names["interval"].tolist() == [0, 50]
