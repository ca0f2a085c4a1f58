"""Thresholds, errors and the page, on an example that is small enough to work out by hand."""

import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from daod.cli import main
from daod.data import Dataset, Kind, Sample
from daod.scoring import Matches, Results, score
from daod.scoring.evaluation_page import write_evaluation_page
from daod.scoring.thresholds import ThresholdCurves, best_thresholds
from tests import trees

MODEL = Path(__file__).parents[2] / "released/0.2.0/teacher/model.safetensors"
CLASSES = CAR, PERSON, BUS = "car", "<script>$person$</script>", "bus"
LARGE, MEDIUM, SMALL, OTHER = [0, 0, 100, 100], [200, 0, 250, 50], [0, 200, 10, 210], [100, 200, 140, 240]
CROWD, DIFFICULT, EMPTY = [200, 200, 300, 300], [200, 100, 240, 140], [280, 0, 300, 20]
TRUTH = [
    [(CAR, CROWD, Kind.CROWD), (CAR, DIFFICULT, Kind.DIFFICULT), (CAR, LARGE, Kind.OBJECT), (CAR, MEDIUM, Kind.OBJECT)],
    [(CAR, SMALL, Kind.OBJECT), (PERSON, OTHER, Kind.OBJECT), (PERSON, MEDIUM, Kind.OBJECT), (CAR, LARGE, Kind.OBJECT)],
    [],
]
DETECTIONS = [
    (0, CAR, [210, 210, 230, 230], 0.99),  # in the crowd, so it does not count
    (0, CAR, DIFFICULT, 0.98),  # nor does this
    (0, CAR, LARGE, 0.905),  # correct
    (1, PERSON, OTHER, 0.85),  # correct
    (0, CAR, [0, 0, 100, 98], 0.8),  # duplicate
    (0, CAR, MEDIUM, 0.7123),  # correct
    (1, CAR, MEDIUM, 0.7111),  # wrong class
    (1, CAR, [0, 200, 10, 230], 0.5),  # loose box, with an IoU of 1/3
    (1, PERSON, EMPTY, 0.4),  # background
    (1, BUS, LARGE, 0.35),  # a class without true boxes, on a car
    (1, CAR, EMPTY, 0.2),  # background
]


@pytest.fixture
def example(tmp_path):
    samples = [
        Sample(
            number,
            trees.image(tmp_path / f"<b>{number}.png", (300, 300)),
            300,
            300,
            boxes=np.array([box for _, box, _ in rows], float).reshape(-1, 4),
            labels=np.array([CLASSES.index(name) for name, _, _ in rows], np.int64),
            kinds=np.array([kind for _, _, kind in rows], np.uint8),
        )
        for number, rows in enumerate(TRUTH)
    ]
    images, names, boxes, scores = zip(*DETECTIONS, strict=True)
    labels = [CLASSES.index(name) for name in names]
    results = Results(np.array(images), np.array(boxes, float), np.array(labels), np.array(scores))
    return Dataset(tmp_path, "coco", samples, CLASSES), results


def page_of(truth, results, min_score=None):
    scores = score(truth, results) | {"thresholds": best_thresholds(Matches(truth, results))}
    write_evaluation_page(truth.path / "page.html", Path("run"), truth, results, scores, min_score)
    return (truth.path / "page.html").read_text(encoding="utf-8")


def table_of(page, name):
    """Each row's numbers, by its heading."""
    (table,) = re.findall(rf'<table id="{name}">(.*?)</table>', page, re.S)
    rows = re.findall(r"<tr>\s*<th>(.*?)</th>(.*?)</tr>", table, re.S)[1:]
    return {
        html.unescape(re.sub("</?i>", "", heading)): [float(number) for number in re.findall(r">([\d.]+)<", cells)]
        for heading, cells in rows
    }


def test_the_best_thresholds_match_the_worked_example(example):
    best = best_thresholds(Matches(*example))
    assert best["classes"] == {
        CAR: pytest.approx({"threshold": 0.712, "precision": 200 / 3, "recall": 50, "f1": 400 / 7}),
        PERSON: pytest.approx({"threshold": 0.85, "precision": 100, "recall": 50, "f1": 200 / 3}),
    }
    assert best["all"] == pytest.approx({"threshold": 0.712, "precision": 75, "recall": 50, "f1": 60})


def test_the_curves_are_scikit_learns_where_every_object_is_detected_and_scores_tie():
    random = np.random.default_rng(0)
    true, scores = random.random(200) < 0.4, random.random(200).round(1)
    box, one = np.array([LARGE], float), np.zeros(1, np.int64)
    samples = [Sample(0, Path(), 300, 300, *((box, one, one) if has_object else ())) for has_object in true]
    results = Results(np.arange(200), box.repeat(200, 0), one.repeat(200), scores)
    curves = ThresholdCurves(Matches(Dataset(Path(), "coco", samples, (CAR,)), results), [0])
    precision, recall, thresholds = precision_recall_curve(true, scores)
    assert curves.at(thresholds)["precision"] == pytest.approx(100 * precision[:-1])
    assert curves.at(thresholds)["recall"] == pytest.approx(100 * recall[:-1])
    assert curves.best()["f1"] == pytest.approx((200 * precision * recall / (precision + recall)).max())


def test_the_pages_tables_and_captions_match_the_worked_example(example):
    page = page_of(*example, min_score=0.3)
    assert table_of(page, "thresholds")[CAR] == [4, 41.7, 0.712, 66.7, 50, 57.1]
    assert table_of(page, "confusion") == {
        CAR: [2, 0, 1, 1],
        PERSON: [1, 1, 0, 0],
        BUS: [0, 0, 0, 0],
        "False": [2, 1, 0],
    }
    assert table_of(page, "errors") == {
        "Found": [0, 2, 1, 3],
        "Missed": [1, 1, 1, 3],
        "Duplicate": [0, 0, 1, 1],
        "Wrong class": [0, 1, 0, 1],
        "Loose box": [1, 0, 0, 1],
        "Background": [1, 0, 0, 1],
    }
    captions = re.findall(r"<figcaption>&lt;b&gt;(.*?)<", page)
    assert captions == ["1.png: 3 false, 3 missed", "0.png: 1 false, 0 missed"]
    assert table_of(page_of(*example), "confusion")["False"] == [1, 0, 0]


def test_the_page_needs_no_other_file_and_shows_names_as_text(example):
    page = page_of(*example)
    assert "<script" not in page
    assert html.escape(PERSON) in page
    assert {link[:16] for link in re.findall(r'(?:src|href)="(.*?)"', page)} == {"data:image/jpeg;"}


def test_a_model_that_finds_nothing_has_a_page_and_no_threshold(example):
    truth, results = example
    nothing = results.select(results.scores > 1)
    assert best_thresholds(Matches(truth, nothing)) == {"all": None, "classes": {CAR: None, PERSON: None}}
    assert table_of(page_of(truth, nothing), "errors")["Missed"] == [1, 3, 2, 6]


@pytest.fixture
def evaluate(command, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    shutil.copy(MODEL, "run")

    def run(*options):
        status, printed, said = command(main, "evaluate", "run", shapes["test"], "--json", *options)
        assert status == 0, said
        return json.loads(printed), said

    return run


def test_the_page_lies_beside_the_model_and_overwrites_nothing(evaluate):
    trees.write(Path("run/evaluation.html"), "the user's")
    assert f"Wrote {Path('run/evaluation-2.html')}" in evaluate()[1]
    assert Path("run/evaluation.html").read_text() == "the user's"
    evaluate("--page", "pages/own.html")
    evaluate("--no-page")
    assert sorted(path.name for path in Path().rglob("*.html")) == ["evaluation-2.html", "evaluation.html", "own.html"]


def test_the_page_goes_to_the_current_folder_if_the_models_cannot_be_written(evaluate, monkeypatch):
    touch = Path.touch

    def read_only_run(path, **options):  # permissions alone would not stop root
        if path.parts[0] == "run":
            raise PermissionError
        touch(path, **options)

    monkeypatch.setattr(Path, "touch", read_only_run)
    assert "Wrote evaluation.html" in evaluate()[1]
    assert "Confusion matrix" in Path("evaluation.html").read_text(encoding="utf-8")


def test_chosen_classes_score_as_they_do_among_all(evaluate):
    everything, _ = evaluate("--no-page")
    assert everything["ap50"] > 0
    for name in everything["classes"]:
        chosen, _ = evaluate("--classes", name.upper(), "--page", f"{name}.html")
        assert chosen["classes"] == {name: everything["classes"][name]}
        assert chosen["thresholds"]["all"] == everything["thresholds"]["classes"][name]
        assert chosen["only_in_data"] == []
