import csv
import re
from dataclasses import replace
from pathlib import Path

import pytest

from daod.detector import pretrained
from daod.methods import DaPro
from reproductions.engine import timing
from reproductions.engine.sweep import Sweep
from reproductions.options import Options
from reproductions.papers.compare.scenarios import SCENARIOS, full_name
from tests import trees

NAMES = ["source-only", "da-faster", "swda", "adaptive-teacher", "mic", "aldi++", "rpa", "teacher", "dapro", "oracle"]


def means(results):
    return {cell["row"]: cell for cell in results["cells"] if cell["column"] == "mAP"}


def test_every_method_runs_on_one_burn_in(compare, own_data, trained_stages, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "download", lambda repository: Path(weights["dapro"]))
    real = DaPro.recipe
    monkeypatch.setattr(
        DaPro, "recipe", lambda method, classes: real(replace(method, weights=weights["dapro"]), classes)
    )
    status, printed, results = compare(*own_data)
    assert status == 0, printed
    cells = means(results)
    assert list(cells) == NAMES
    assert len({cell["models"][0] for cell in cells.values()}) == len(NAMES)
    assert trained_stages.count("burn-in") == 2  # the oracle has its own
    assert [name for name, cell in cells.items() if cell["oracle"]] == ["oracle"]
    assert {(cell["status"], cell["published"]) for cell in cells.values()} == {("not comparable", None)}
    assert all(cells[name]["departures"] for name in NAMES[1:7])
    assert [name for name, cell in cells.items() if cell["backbone"] != cells["oracle"]["backbone"]] == ["dapro"]
    assert "initial weights" not in str(cells["dapro"]["departures"])
    assert [(claim["claim"], claim["bound"]) for claim in results["claims"]] == [
        (f"{name} beats source-only", "oracle") for name in NAMES[1:-1]
    ]
    for name in ("tables.md", "tables.tex", "report.html"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert all(word in text for word in ("minutes", "CLIP ResNet-50", "An oracle", "triangle", "Room"))
        assert not any(word in text for word in ("C→F", "Ours", "Published", "bicycle"))

    trained_stages.clear()
    assert list(means(compare(*own_data, "--methods", "default", "oracle")[2])) == ["source-only", "teacher", "oracle"]
    _, plan, _ = compare(*own_data, "--methods", "mic", "--plan")
    (line,) = (line for line in plan.split("AP by class")[0].splitlines() if line.startswith("MIC"))
    assert line.split()[1] == f"{cells['mic']['measured']:.1f}"
    assert not trained_stages


def test_the_targets_labels_change_no_method_and_only_the_room_needs_them(compare, own_data, shapes):
    labelled = compare(*own_data, "--methods", "swda")[2]
    images_alone = [shapes["target"] / "images" if word == shapes["target"] else word for word in own_data]
    status, printed, results = compare(*images_alone, "--methods", "swda")
    assert status == 0
    assert means(results)["swda"]["models"] == means(labelled)["swda"]["models"]
    assert "not run (Oracle): an oracle needs the target's labels" in printed
    assert "the room for a gain is not known" in printed


def test_cityscapes_to_bdd100k_runs_on_its_daytime_frames(compare, tmp_path):
    root = trees.official(tmp_path / "data")
    status, printed, results = compare(
        "--scenario", "C->B", "--data-root", root, "--scale", "demo", "--methods", "oracle"
    )
    assert status == 0
    data = results["settings"]["data"]["C→B"]
    assert (data["target"]["images"], data["test"]["images"], len(data["classes"])) == (2, 2, 7)
    assert list(means(results)) == ["source-only", "oracle"]
    assert all(cell["measured"] is not None for cell in results["cells"])
    assert "BDD100K by day (val) has 2 images in place of 5,258" in printed


def test_a_published_number_stays_apart_from_the_measured_one(compare, tmp_path):
    root = trees.official(tmp_path / "data")
    _, printed, results = compare("--scenario", "S→C", "--data-root", root, "--scale", "demo", "--methods", "swda")
    cell = means(results)["swda"]
    assert (cell["published"], cell["status"]) == (42.3, "not comparable")
    assert "own detector" in cell["reason"]
    assert "published (SWDA): Table 2 of the RPA paper" in printed
    with (tmp_path / "out/tables.csv").open(encoding="utf-8") as file:
        (line,) = (line for line in csv.DictReader(file) if (line["row"], line["column"]) == ("swda", "mAP"))
    assert (line["published"], float(line["measured"])) == ("42.3", cell["measured"])


def test_a_scenario_is_planned_without_data(compare):
    status, printed, results = compare("--scenario", "c2f", "--plan", "--device", "cpu")
    assert (status, results["settings"]["scale"]) == (0, "small")
    published = {name: cell["published"] for name, cell in means(results).items() if cell["published"]}
    assert published == {"da-faster": 27.6, "swda": 34.3, "adaptive-teacher": 50.9, "rpa": 39.0, "dapro": 55.9}
    assert "--scenario cityscapes-to-foggy-cityscapes" in printed


@pytest.mark.parametrize("scenario", SCENARIOS, ids=full_name)
def test_a_scenario_answers_to_its_names(scenario):
    for name in (scenario.name, scenario.name.replace("→", " -> "), full_name(scenario)):
        assert Sweep(Options("compare", scenario=name, plan=True, scale="paper")).tables[0].scenarios == [scenario]


def test_another_backbone_changes_every_row_but_dapro():
    entries = Sweep(Options("compare", set=("backbone=resnet18", "lr=0.01"))).entries
    assert {entry.row.name for entry in entries if "backbone=resnet18" not in entry.method.overrides} == {"dapro"}
    assert all("lr=0.01" in entry.method.overrides for entry in entries)


@pytest.mark.parametrize(
    ("paper", "args", "cause"),
    [
        ("compare", ["--methods", "yolo"], "'mic', 'aldi++', 'rpa', 'teacher', 'dapro', and not 'yolo'"),
        ("compare", ["--preset", "released-code"], "--preset does not apply"),
        ("compare", ["--translated", "."], "--translated does not apply"),
        ("compare", ["--settings-of", "1"], "--settings-of does not apply"),
        ("compare", ["--check"], "--check does not apply"),
        ("compare", ["--tables", "2"], "and not 2"),
        ("compare", ["--data-root", "."], "--scenario with one of"),
        ("compare", ["--scenario", "c2f"], "--scenario needs --data-root"),
        ("compare", ["--scenario", "moon", "--data-root", "."], "and not 'moon'"),
        ("compare", ["--scenario", "c2f", "--source", ".", "--target", ".", "--test", "."], "does not go with"),
        ("compare", ["--scenario", "c2b", "--data-root", ".", "--fog", "0.02"], "--fog: Foggy Cityscapes is not"),
        ("rpa", ["--methods", "mic"], "--methods does not apply"),
        ("dapro", ["--scenario", "c2f"], "--scenario does not apply"),
        ("dapro", ["--translated", "."], "--translated does not apply"),
        ("rpa", ["--data-root", ".", "--label-format", "voc"], "--label-format is an option of a stand-in"),
        ("rpa", ["--tolerance", "2"], "--tolerance needs --against"),
        ("rpa", ["--plan", "--check"], "--plan measures nothing"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(paper, args, cause, compare):
    status, printed, results = compare(*args, paper=paper)
    assert (status, results) == (1, None)
    assert cause in printed


def test_a_plan_multiplies_the_time_of_one_step_and_of_one_detection(compare, own_data, monkeypatch):
    def ten_seconds(work, device):
        work()
        return 10

    monkeypatch.setattr(timing, "least_seconds", ten_seconds)
    monkeypatch.setattr(timing, "operations_per_second", lambda device: 1e15)
    _, plan, _ = compare(*own_data, "--methods", "aldi++", "--plan")
    times = dict(re.findall(r"(\S+, \S+) +\S+ +to do +\S+ +(\S+)", plan))
    assert times["source-only, burn-in"] == "0:00:10"  # one step
    assert times["aldi++, aldi"] == "0:00:21"  # one step, to which the target's pass adds 0.7 and distillation 0.4
    assert times["aldi++, testing"] == "0:00:40"  # 4 images
