import dataclasses
import json
import shutil

import pytest

from daod.data.official import OFFICIAL
from daod.errors import DaodError
from daod.methods import rpa
from daod.training.loop import Trainer
from daod.training.runs import Run
from reproductions import verdicts
from reproductions.cli import main
from tests import trees

OWN_ROWS = {
    "rpa": ["Source Only", "Baseline", "Ours (RPA)", "Ours (Final)", "Final, fused", "Oracle"],
    "dapro": ["Source only", "Baseline", "DA-Pro"],
}
each_paper = pytest.mark.parametrize("paper", OWN_ROWS)


@pytest.fixture
def reproduce(command, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "RESAMPLES", 20)

    def run(paper, *args):
        status, printed, said = command(main, paper, "--out", tmp_path / "out", "--weights", weights[paper], *args)
        path = tmp_path / "out/results.json"
        return status, printed + said, json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def stand_in(shapes):
    return [*(part for name, path in shapes.items() for part in (f"--{name}", path)), "--scale", "demo", "--steps", 3]


def means(results, scenario="C→F"):
    return {cell["row"]: cell for cell in results["cells"] if cell["column"] == "mAP" and cell["scenario"] == scenario}


@each_paper
def test_a_plan_needs_neither_data_nor_weights(paper, command, tmp_path):
    assert (
        command(main, paper, "--plan", "--tables", "all", "--scale", "paper", "--weights", "absent", "--out", tmp_path)[
            0
        ]
        == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["format"] == 1
    assert {cell["status"] for cell in results["cells"]} == {"quoted", "not run"}
    assert all(cell["measured"] is None and cell["reason"] for cell in results["cells"])
    final = means(results)["DA-Pro" if paper == "dapro" else "Ours (Final)"]
    assert (final["table"], final["published"]) == (1, 55.9 if paper == "dapro" else 39.0)
    assert "--data-root" in final["reason"]


@each_paper
def test_a_stand_in_is_measured_once_and_never_comparable(paper, reproduce, stand_in, monkeypatch, tmp_path):
    status, printed, results = reproduce(paper, *stand_in)
    assert status == 0
    measured = {name: cell for name, cell in means(results).items() if cell["measured"] is not None}
    assert list(measured) == OWN_ROWS[paper]
    assert all(cell["status"] == "not comparable" and "other data" in cell["reason"] for cell in measured.values())
    assert len({(tmp_path / "out" / cell["models"][0]).read_bytes() for cell in measured.values()}) == len(measured)
    assert {claim["verdict"] for claim in results["claims"] if claim["scenario"] == "C→F"} <= {
        "holds",
        "fails",
        "inconclusive",
    }
    assert "Published" in printed

    monkeypatch.setattr(Run, "train", None)
    assert reproduce(paper, *stand_in)[2]["cells"] == results["cells"]
    reproduce(paper, "--plan")
    (kept,) = (tmp_path / "out").glob("results-*.json")
    assert json.loads(kept.read_text())["cells"] == results["cells"]


def test_without_data_it_runs_a_demo_and_says_so(reproduce):
    status, printed, results = reproduce("dapro", "--steps", 3)
    assert status == 0
    assert "not a reproduction" in printed
    assert "generated data" in means(results)["DA-Pro"]["reason"]


def test_a_failed_row_and_a_missing_oracle_lose_no_other(reproduce, stand_in, shapes, monkeypatch, tmp_path):
    real = Trainer.step

    def failing(trainer, number):
        if trainer.context.stage.name == "baseline":
            raise DaodError("it diverged")
        real(trainer, number)

    monkeypatch.setattr(Trainer, "step", failing)
    status, _, results = reproduce("rpa", *stand_in, "--target", shapes["target"] / "images", "--seeds", 2)
    cells = means(results)
    assert (status, cells["Baseline"]["status"], cells["Baseline"]["reason"]) == (1, "not run", "failed: it diverged")
    assert "needs the target's labels" in cells["Oracle"]["reason"]
    assert len(cells["Ours (Final)"]["seeds"]) == 2


@pytest.mark.parametrize(("paper", "scenarios"), [("dapro", 6), ("rpa", 3)])
def test_every_scenario_runs_from_the_publishers_layouts(paper, scenarios, reproduce, tmp_path):
    root = trees.official(tmp_path / "data")
    status, printed, results = reproduce(paper, "--data-root", root, "--tables", "all", "--scale", "demo", "--steps", 2)
    assert status == 0
    assert len({cell["scenario"] for cell in results["cells"] if cell["measured"] is not None}) == scenarios
    assert results["settings"]["data"]["C→F"]["test"]["fog"] == ("0.02" if paper == "rpa" else "all")
    assert "Cityscapes (train) has 2 images in place of 2,975" in means(results)["Baseline"]["reason"]
    assert "cityscapes-dataset.com" in printed


def test_only_the_papers_own_data_and_schedule_get_a_verdict(reproduce, tmp_path, monkeypatch):
    """The official sizes and the paper's schedule are shrunk to what a test can run."""
    for name, sizes in (("sim10k", {"train": 2}), ("cityscapes", {"train": 2, "val": 2})):
        monkeypatch.setitem(OFFICIAL, name, dataclasses.replace(OFFICIAL[name], sizes=sizes))
    monkeypatch.setitem(rpa.LENGTHS, "paper", (1, 1))
    monkeypatch.setitem(rpa.VIEWS, "paper", rpa.VIEWS["demo"])
    shutil.rmtree(trees.official(tmp_path / "data") / "kitti")
    arguments = "--data-root", tmp_path / "data", "--tables", 2, 3, "--scale", "paper"
    _, printed, results = reproduce("rpa", *arguments)
    assert means(results, "S→C")["Oracle"]["status"] == "below"
    assert means(results, "S→C")["Oracle"]["departures"]
    assert "missing" in means(results, "C→K")["Oracle"]["reason"]
    assert "has no KITTI" in printed
    assert means(reproduce("rpa", *arguments, "--steps", 3)[2], "S→C")["Oracle"]["status"] == "not comparable"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--scale", "small"], "needs data"),
        (["--source", "."], "go together"),
        (["--data-root", "absent"], "absent: no such file or folder"),
        (["--data-root", "."], "has no Cityscapes"),
        (["--tables", "9"], "not 9"),
    ],
)
def test_bad_options_stop_the_run(args, cause, reproduce, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed, results = reproduce("rpa", *args)
    assert (status, results) == (1, None)
    assert cause in printed
