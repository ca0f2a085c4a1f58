import csv
import dataclasses
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import daod
from benchmarks.networks import random_vgg, saved
from daod.data import open_dataset
from daod.data.official import OFFICIAL
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.structures import Detections, Proposals
from daod.errors import DaodError
from daod.methods import rpa
from daod.techniques import prompts, prototypes
from daod.training.run import Run
from daod.training.trainer import Trainer
from daod_kernels import prompt_loss
from reproductions.cli import main
from reproductions.engine import jobs, verdicts
from reproductions.options import Jobs
from reproductions.report import text
from reproductions.report.latex import latex
from reproductions.report.sheets import Section, Sheet, number
from tests import trees

OWN_ROWS = {
    "rpa": [
        *("Source Only", "Baseline", "Ours (RPA)", "Ours (Final)", "Final, fused"),
        *("Oracle", "Oracle: Final with true labels"),
    ],
    "dapro": [
        "Source only",
        "Baseline",
        "DA-Pro",
        "Oracle: regions drawn by true boxes",
        "Oracle: DA-Pro with true labels",
    ],
}
SPREAD = torch.tensor(
    [[x, y, x + side, y + side] for x in range(0, 80, 10) for y in (5, 25) for side in (14, 22)]
).float()
each_paper = pytest.mark.parametrize("paper", OWN_ROWS)


def by_option(words):
    """A later option replaces an earlier one, which the command itself would refuse."""
    options = {}
    for word in words:
        if str(word).startswith("--"):
            values = options[word] = []
        else:
            values.append(word)
    return options


@pytest.fixture
def reproduce(command, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "RESAMPLES", 20)

    def run(paper, *args):
        given = by_option(["--out", tmp_path / "out", "--weights", weights[paper], *args])
        status, printed, said = command(
            main, paper, *(word for option, values in given.items() for word in (option, *values))
        )
        path = tmp_path / "out/results.json"
        return status, printed + said, json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def stand_in(own_data):
    return [*own_data, "--steps", 3]


def means(results, scenario="C→F"):
    cells = reversed(results["cells"])  # so that a row's first table counts
    return dict(reversed({c["row"]: c for c in cells if (c["column"], c["scenario"]) == ("mAP", scenario)}.items()))


@each_paper
def test_a_plan_needs_neither_data_nor_weights(paper, command, tmp_path):
    options = ("--tables", "all", "--scale", "paper", "--weights", "absent", "--out", tmp_path)
    status, _, said = command(main, paper, "--plan", *options)
    assert status == 0, said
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
    assert [name for name, cell in measured.items() if cell["oracle"]] == OWN_ROWS[paper][-2:]
    assert results["claims"][0]["verdict"] == "untestable"  # after three steps, even the oracle finds nothing
    assert "no room" in results["claims"][0]["reason"]
    assert {claim["verdict"] for claim in results["claims"] if claim["claim"].endswith((" AT", " CoT"))} == {"not run"}
    assert "Published" in printed

    monkeypatch.setattr(Run, "train", None)
    assert reproduce(paper, *stand_in)[2]["cells"] == results["cells"]
    plan = reproduce(paper, "--plan", *stand_in)[1]
    assert re.findall(r"(\d+) of \d+ are left", plan) == ["0"]
    assert "to do" not in plan
    assert " done " not in reproduce(paper, "--plan", *stand_in, "--steps", 9)[1]
    assert json.loads((tmp_path / "out/results.json").read_text())["cells"] == results["cells"]
    assert reproduce(paper, *stand_in, "--rows", "Baseline")[2]["cells"] == results["cells"]
    assert not list((tmp_path / "out").glob("results-*.json"))


def test_results_of_other_settings_are_kept_beside_the_new_ones(reproduce, stand_in, tmp_path):
    _, _, first = reproduce("rpa", *stand_in, "--rows", "Oracle")
    _, said, _ = reproduce("rpa", *stand_in, "--rows", "Oracle", "--set", "lr=0.01")
    (kept,) = (tmp_path / "out").glob("results-*.json")
    assert json.loads(kept.read_text()) == first
    assert f"kept as {kept}" in said


def test_a_setting_changes_the_rows_that_have_it_and_no_others(reproduce, stand_in):
    arguments = *stand_in, "--rows", "Baseline", "Ours (Final)"
    usual, changed = (means(reproduce("rpa", *arguments, *more)[2]) for more in ([], ["--set", "prototypes.weight=1"]))
    assert [usual[row]["models"] == changed[row]["models"] for row in arguments[-2:]] == [True, False]
    assert "changed settings (prototypes.weight=1)" in changed["Ours (Final)"]["reason"]


def test_a_plan_counts_the_embeddings_of_all_three_levels_of_fog(command, tmp_path):
    """Each of 2,975 + 3 × 2,975 images is stored as it is and flipped, with 1,000 regions of 2,056 bytes."""
    _, printed, _ = command(main, "dapro", "--plan", "--scale", "paper", "--rows", "DA-Pro", "--out", tmp_path)
    assert re.search(r"C→F, DA-Pro, storing embeddings +- +to do +48\.9 ", printed)


@pytest.mark.slow
def test_a_seeded_run_learns_and_has_not_fallen(reproduce, tmp_path):
    """`learning.json` is this run's own results. The tolerance covers other processors' rounding."""
    arguments = (
        "--rows",
        "Oracle",
        "--steps",
        500,
        "--weights",
        saved(random_vgg(8), tmp_path / "wider"),
        "--tolerance",
        15,
    )
    status, _, results = reproduce("rpa", *arguments, "--against", Path(__file__).with_name("learning.json"))
    assert status == 0
    means(results)["Oracle"]["measured"] += 16
    (tmp_path / "better.json").write_text(json.dumps(results))
    status, printed, _ = reproduce("rpa", *arguments, "--against", tmp_path / "better.json")
    assert (status, "Oracle, mAP: has fallen" in printed) == (1, True)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads /proc")
@pytest.mark.slow
def test_jobs_run_side_by_side_and_go_on_after_pre_emption(reproduce, stand_in, monkeypatch, tmp_path):
    real, stopped = jobs.executor, []

    def executor(*args):
        """The first job is stopped as a scheduler would stop it, once it has begun to train."""
        made = real(*args)
        submit = made.submit

        def submit_and_stop(task):
            job = submit(task)
            while not stopped and not list((tmp_path / "out").glob("stages/*/events.*")):
                time.sleep(0.01)
            if not stopped:
                worker = Path(f"/proc/{job.job_id}/task/{job.job_id}/children").read_text()
                stopped.append(os.kill(int(worker), signal.SIGUSR2))
            return job

        made.submit = submit_and_stop
        return made

    monkeypatch.setattr(jobs, "executor", executor)
    arguments = *stand_in, "--steps", 40, "--rows", "Source Only", "Oracle"
    status, _, results = reproduce("rpa", *arguments, "--jobs", 2)
    assert status == 0
    assert any("going on from step" in log.read_text() for log in (tmp_path / "out/jobs").glob("*.err"))
    assert [name for name, cell in means(results).items() if cell["measured"] is not None] == ["Source Only", "Oracle"]


def test_translated_images_and_the_released_settings_each_train_another_model(reproduce, stand_in, shapes, tmp_path):
    for path in (shapes["source"] / "images").iterdir():
        (tmp_path / "translated").mkdir(exist_ok=True)
        Image.open(path).convert("L").resize((64, 64)).save(tmp_path / f"translated/{path.stem}_fake_B.jpg")
    arguments = *stand_in, "--rows", "Source Only", "Ours (Final)"
    usual, translated, released = (
        means(reproduce("rpa", *arguments, *more)[2])
        for more in ([], ["--translated", tmp_path / "translated"], ["--preset", "released-code"])
    )
    assert usual["Source Only"]["models"] == translated["Source Only"]["models"]
    assert len({cells["Ours (Final)"]["models"][0] for cells in (usual, translated, released)}) == 3
    assert ["histograms" in str(cells["Ours (Final)"]["departures"]) for cells in (usual, translated)] == [True, False]
    assert "margin=0.1" in released["Ours (Final)"]["settings"]
    (tmp_path / "translated/003_fake_B.jpg").unlink()
    assert "has no single translation of" in reproduce("rpa", *arguments, "--translated", tmp_path / "translated")[1]


def test_external_proposals_replace_the_rpns(reproduce, stand_in, shapes, tmp_path):
    samples = [sample for path in shapes.values() for sample in open_dataset(path).samples]
    np.savez(file := tmp_path / "true.npz", **{"/".join(s.path.parts[-3:]): s.boxes for s in samples})
    status, _, results = reproduce(
        "dapro", *stand_in, "--proposals", file, "--preset", "released-code", "--rows", "DA-Pro"
    )
    assert (status, means(results)["DA-Pro"]["proposal_recall"]) == (0, 100)
    cell = means(results)["DA-Pro"]  # the authors' code tests with soft-NMS
    assert cell["measured"] == cell["ap50_soft_nms"]
    assert "ap50_hard_nms" in cell
    np.savez(file, **{"001.png": np.array([{}])})
    assert "true.npz: is not a readable .npz" in reproduce("dapro", *stand_in, "--proposals", file)[1]


def test_names_stay_text_in_every_format(reproduce, stand_in, shapes, tmp_path):
    name = "<b>=a|b_$x$ & [c]</b>"
    test = shutil.copytree(shapes["test"], tmp_path / "test")
    (test / "images/001.png").rename(test / "images/<i>.png")
    (test / "annotations.json").write_text((test / "annotations.json").read_text().replace("001.png", "<i>.png"))
    renames = [f"{old}={name}" for old in ("circle", "square", "triangle")]
    _, _, results = reproduce("rpa", *stand_in, "--test", test, "--rows", "Ours (Final)", "--rename", *renames)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert ("<i>" in page, "&lt;i&gt;.png" in page, "not a reproduction" in page) == (False, True, True)
    assert all(title in page for title in ("t-SNE", "Grad-CAM and foreground attention", "Detections that score"))
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}

    parts = [Section((1, ""), name, [Sheet("map", "", [name, "λ"], [[name, number(1.26)], ["007", None]])], [name])]
    assert text.markdown(parts).count(r"\<b\>=a\|b\_\$x\$ \& \[c\]\</b\>") == 4
    assert latex(parts).count(r"\ensuremath{<}b\ensuremath{>}=a\textbar{}b\_\$x\$ \& {[}c{]}") == 2
    assert latex(parts).isascii()
    _, row = csv.reader(text.comma_separated([results["cells"][0] | {"row": '=1,"2"', "measured": -1}]).splitlines())
    assert row[2:6] == ['\'=1,"2"', "bus", "35.3", "-1"]


def test_the_tsne_is_drawn_once_its_extra_is_installed(reproduce, stand_in, tmp_path, monkeypatch):
    arguments, report = ("rpa", *stand_in, "--rows", "Ours (Final)"), tmp_path / "out/report.html"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "sklearn", None)
        status, printed, _ = reproduce(*arguments)
    assert status == 0
    assert "pip install 'daod-suite[tsne]'" in printed
    assert "t-SNE" not in report.read_text(encoding="utf-8")
    reproduce(*arguments)
    assert "t-SNE" in report.read_text(encoding="utf-8")


def test_without_data_it_runs_a_demo_and_says_so(reproduce):
    status, printed, results = reproduce("dapro", "--steps", 3)
    assert status == 0
    assert "not a reproduction" in printed
    assert "generated data" in means(results)["DA-Pro"]["reason"]


def test_a_failed_row_and_a_missing_oracle_lose_no_other(reproduce, stand_in, shapes, monkeypatch):
    real = Trainer.step

    def failing(trainer, number, batches):
        if trainer.context.stage.name == "baseline":
            raise DaodError("it diverged")
        real(trainer, number, batches)

    monkeypatch.setattr(Trainer, "step", failing)
    status, _, results = reproduce("rpa", *stand_in, "--target", shapes["target"] / "images", "--seeds", 2)
    cells = means(results)
    assert (status, cells["Baseline"]["status"], cells["Baseline"]["reason"]) == (1, "not run", "failed: it diverged")
    assert "needs the target's labels" in cells["Oracle"]["reason"]
    assert len(cells["Ours (Final)"]["seeds"]) == 2


@pytest.mark.parametrize(
    ("paper", "tables", "scenarios"), [pytest.param("dapro", 8, 6, marks=pytest.mark.slow), ("rpa", 5, 3)]
)
def test_every_row_of_every_table_runs_from_the_publishers_layouts(
    paper, tables, scenarios, reproduce, tmp_path, monkeypatch
):
    """Untrained networks find nothing, which leaves rows nothing to differ in. So boxes are a grid, and all count."""
    monkeypatch.setattr(prompts, "prompt_loss", lambda *args, **given: prompt_loss(*args, **given | {"threshold": 0}))
    monkeypatch.setattr(prototypes, "HIGH_IOU", 0.1)
    monkeypatch.setattr(prototypes, "LOW_IOU", 0.1)

    def propose(detector, outputs, *, for_training, multiple=1):
        boxes = SPREAD * outputs.images.sizes[:, :1, None] / 50
        return Proposals(boxes, torch.ones(boxes.shape[:2], dtype=torch.bool))

    def detections(detector, outputs):
        scores = torch.linspace(0.9, 0.1, 10)[None]
        return Detections(outputs.proposals.boxes[:, :20:2], 0 * scores.long(), scores, scores > 0)

    monkeypatch.setattr(FasterRcnn, "propose", propose)
    monkeypatch.setattr(FasterRcnn, "detections", detections)
    root = trees.official(tmp_path / "data")
    status, printed, results = reproduce(
        paper, "--data-root", root, "--tables", "all", "--scale", "demo", "--steps", 7 if paper == "dapro" else 3
    )
    assert status == 0
    cells = [cell for cell in results["cells"] if cell["column"] == "mAP" and cell["status"] != "quoted"]
    assert [cell["row"] for cell in cells if cell["measured"] is None] == ["HTCN + our proposals"] * (paper == "rpa")
    assert (len({cell["table"] for cell in cells}), len({cell["scenario"] for cell in cells})) == (tables, scenarios)
    assert results["settings"]["data"]["C→F"]["test"]["fog"] == ("0.02" if paper == "rpa" else "all")
    assert "Cityscapes (train) has 2 images in place of 2,975" in means(results)["Baseline"]["reason"]
    assert "cityscapes-dataset.com" in printed
    assert all("repeats" in cell["reason"] for cell in cells if cell["table"] == 7)

    models = {}
    for cell in filter(lambda cell: cell["measured"] is not None and cell["scenario"] == "C→F", cells):
        tensors = daod.load(tmp_path / "out" / cell["models"][0]).detector.state_dict().values()
        models.setdefault(hash(b"".join(tensor.numpy().tobytes() for tensor in tensors)), set()).add(cell["models"][0])
    assert len(models) == {"dapro": 32, "rpa": 16}[paper]
    assert all(len(paths) == 1 for paths in models.values())
    if paper == "rpa":
        with np.load(tmp_path / "out/proposals/foggy-cityscapes.npz") as proposals:
            assert [proposals[name].shape for name in proposals] == [SPREAD.shape] * 2


def test_only_the_papers_own_data_and_schedule_get_a_verdict(reproduce, tmp_path, monkeypatch):
    """The official sizes and the paper's schedule are shrunk to what a test can run."""
    for name, sizes in (("sim10k", {"train": 2}), ("cityscapes", {"train": 2, "val": 2})):
        monkeypatch.setitem(OFFICIAL, name, dataclasses.replace(OFFICIAL[name], sizes=sizes))
    monkeypatch.setitem(rpa.LENGTHS, "paper", (1, 1))
    monkeypatch.setitem(rpa.SIDES, "paper", rpa.SIDES["demo"])
    shutil.rmtree(trees.official(tmp_path / "data") / "kitti")
    arguments = "--data-root", tmp_path / "data", "--tables", 2, 3, "--scale", "paper"
    _, printed, results = reproduce("rpa", *arguments)
    assert means(results, "S→C")["Oracle"]["status"] == "below"
    assert means(results, "S→C")["Oracle"]["departures"]
    assert {claim["verdict"] for claim in results["claims"] if claim["claim"].endswith(" CoT")} == {"fails"}
    status, printed, _ = reproduce("rpa", *arguments, "--check")
    assert (status, "is below the published 60.0" in printed) == (1, True)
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
        (["--rows", "Ours"], "not 'Ours'"),
        (["--against", "absent.json"], "absent.json: "),
        (["--slurm-partition", "gpu"], "needs at least 1"),
        (["--set", "prompts.threshold=0.3"], "--set prompts.threshold: there is no such setting"),
        (["--set", "backbone=resnet18"], "has no other backbone"),
    ],
)
def test_bad_options_stop_the_run(args, cause, reproduce, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed, results = reproduce("rpa", *args)
    assert (status, results) == (1, None)
    assert cause in printed


def test_slurm_gets_a_script_for_one_gpu(tmp_path, monkeypatch):
    """Against stand-ins for Slurm's programs, which keep the script and run nothing."""
    for program in ("srun", "sbatch"):
        (tmp_path / program).write_text(f'#!/bin/sh\ncp "$1" "{tmp_path}/script"\necho Submitted batch job 7\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    executor = jobs.executor(Jobs(slurm_partition="long", slurm_minutes=90), tmp_path / "jobs", 0)
    assert executor.submit(print).job_id == "7"
    options = set(re.findall(r"#SBATCH --(\S+)", (tmp_path / "script").read_text()))
    assert {"partition=long", "gpus-per-node=1", "time=90", "signal=USR2@90"} <= options


@pytest.mark.parametrize(
    ("visible", "wanted"), [("1", "11"), ("GPU-5b8f,GPU-07aa", ["GPU-5b8f", "GPU-07aa"]), (None, "01")]
)
def test_each_local_job_gets_one_of_the_visible_gpus_by_number_or_uuid(visible, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(set(wanted)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    started = [
        jobs.executor(Jobs(jobs=2), tmp_path, slot).submit(os.getenv, "CUDA_VISIBLE_DEVICES") for slot in range(2)
    ]
    assert [job.result() for job in started] == list(wanted)


def test_one_bad_data_set_does_not_stop_the_other_tables(reproduce, tmp_path):
    root = trees.official(tmp_path / "data")
    next(root.glob("**/image_2/*.png")).write_text("cut short")
    arguments = "--data-root", root, "--tables", 2, 3, "--scale", "demo", "--steps", 2, "--rows", "Source-only"
    status, printed, results = reproduce("rpa", *arguments)
    assert (status, "is not a readable image" in printed.splitlines()[-1]) == (1, True)
    assert means(results, "S→C")["Source-only"]["measured"] is not None
    assert "cannot be used" in means(results, "C→K")["Source-only"]["reason"]
