import json
import shutil
import subprocess
import sys
from typing import get_args

import pytest
from filelock import FileLock

import daod
from daod.adaptation.options import MethodName
from daod.cli import main
from tests import trees


@pytest.fixture
def train(command, shapes, weights, tmp_path):
    def run(method="teacher", **changes):
        network = "dapro" if method == "dapro" else "rpa" if method.startswith("rpa") else "teacher"
        options = {
            "source": shapes["source"],
            "target": shapes["target"],
            "out": tmp_path / "out",
            "scale": "demo",
            "steps": 4,
        }
        options |= {"method": method, "weights": weights[network], "device": "cpu"} | changes
        return command(main, "train", *(part for name, value in options.items() for part in (f"--{name}", value)))

    return run


@pytest.mark.parametrize("method", get_args(MethodName))
def test_every_method_trains_a_model_whose_detections_score_as_evaluate_says(method, train, command, shapes, tmp_path):
    status, printed, said = train(method, test=shapes["test"])
    assert status == 0
    assert "AP50, all-point VOC" in printed
    assert (tmp_path / "out/comparison.html").exists() != method.endswith("source-only")
    assert ("Cannot tell which is better" in said) != method.endswith("source-only")  # since six images are too few
    assert ("Pseudo-labels in" in said) == (method in ("teacher", "rpa"))
    shutil.rmtree(tmp_path / "out/stages")
    file = tmp_path / "detections.json"
    evaluated = json.loads(
        command(main, "evaluate", tmp_path / "out/model.safetensors", shapes["test"], "--json", "--detections", file)[1]
    )
    scored = json.loads(command(main, "score", shapes["test"], file, "--json")[1])
    assert json.loads(file.read_text())
    assert set(evaluated["classes"]) == {"circle", "square", "triangle"}
    for name in ("ap50", "ap50_voc07", "classes", "coco", "recall"):
        assert scored[name] == pytest.approx(evaluated[name])


@pytest.mark.parametrize("method", ["rpa", "dapro", "teacher"])
def test_without_the_targets_labels_the_weights_are_bit_identical(method, train, shapes, tmp_path):
    bare = shutil.copytree(shapes["target"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.json"))
    assert train(method, out=tmp_path / "a")[0] == train(method, out=tmp_path / "b", target=bare)[0] == 0
    assert train(method, out=tmp_path / "c", target=shapes["test"])[0] == 0
    with_labels, without, other_images = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert with_labels == without != other_images


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda tmp: {"target": tmp / "absent"}, "absent: no such file or folder"),
        (lambda tmp: {"classes": "Car"}, "has no box of class 'Car'; it has circle, square, triangle"),
        (lambda tmp: {"source": trees.image(tmp / "bare/a.png").parent}, "bare: has no labelled box"),
        (lambda tmp: {"test": trees.coco(tmp / "cars")}, "cars: has no box of circle"),
        (lambda tmp: {"target": trees.write(tmp / "bad/a.jpg", "text").parent}, "a.jpg: is not a readable image"),
        (lambda tmp: {"weights": tmp / "absent"}, "absent: no such weights file"),
        (lambda tmp: {"weights": trees.write(tmp / "w.safetensors", "text")}, "w.safetensors: is not a whole"),
        (lambda tmp: {"out": trees.write(tmp / "file", "text")}, "file: cannot be used as the output folder"),
        (lambda tmp: {"steps": 0}, "--steps must be at least 1"),
        (lambda tmp: {"seed": -1}, "--seed must not be negative"),
        (lambda tmp: {"batches": 0}, "--batches must be a positive multiple"),
        (lambda tmp: {"device": "abacus"}, "--device abacus"),
    ],
)
def test_bad_input_stops_the_run_before_training(changes, cause, train, tmp_path):
    status, printed, said = train(**changes(tmp_path))
    assert (status, printed) == (1, "")
    assert cause in said
    assert not (tmp_path / "out/stages").exists()


def test_a_folder_belongs_to_one_run(train, tmp_path):
    train("source-only")
    written = (tmp_path / "out/model.safetensors").stat().st_mtime_ns
    assert "finished already" in train("source-only")[2]
    assert "burn-in.steps was 2, and is 3" in train("source-only", steps=5)[2]
    with FileLock(tmp_path / "out/.lock"):
        assert "another run is using" in train("source-only")[2]
    assert (tmp_path / "out/model.safetensors").stat().st_mtime_ns == written


def test_help_inspect_and_score_do_not_import_torch(tmp_path):
    root, detections = trees.coco(tmp_path / "set"), trees.write(tmp_path / "none.json", "[]")
    program = """
import atexit, sys; atexit.register(lambda: print("torch imported:", "torch" in sys.modules))
import daod.cli, reproductions.cli
daod.cli.main(["inspect", sys.argv[1]]); daod.cli.main(["score", *sys.argv[1:]]); reproductions.cli.main(["--help"])
"""
    printed = subprocess.check_output([sys.executable, "-c", program, root, detections], text=True)
    assert all(part in printed for part in ("coco: 2 images", "COCO AP50", "--data-root", "torch imported: False"))


def test_several_sources_and_targets_are_all_used(command, shapes, weights, tmp_path):
    cars = trees.voc(tmp_path / "cars", "ab")
    arguments = ["--source", shapes["source"], "--source", cars, "--target", shapes["target"], shapes["test"]]
    options = ["--out", tmp_path / "out", "--scale", "demo", "--steps", 2, "--weights", weights["teacher"]]
    assert command(main, "train", *arguments, *options)[0] == 0
    model = daod.load(tmp_path / "out")
    assert {"circle", "car"} <= set(model.classes)
    assert [len(model.training_images[domain]) for domain in ("source", "target")] == [10, 10]


def test_a_test_set_that_the_model_was_trained_on_says_so(train, command, shapes, tmp_path):
    train()
    said = {role: command(main, "evaluate", tmp_path / "out", path)[2] for role, path in shapes.items()}
    assert "8 of the 8 test images are in the source too" in said["source"]
    assert "6 of the 6 test images are in the target too" in said["target"]
    assert "test images are in" not in said["test"]
