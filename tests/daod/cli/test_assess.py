import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from daod.assessment.label_next import worth_labelling
from daod.assessment.page import equal_thresholds
from daod.assessment.stability import Stability, more_stable, stability
from daod.cli import main
from daod.data import Dataset, Sample, open_dataset
from daod.detector.weights import save_model
from daod.inference import batched
from daod.inference.found import Found
from tests import squares
from tests.videos import write_video


def found(*rows):
    table = np.array(rows, float).reshape(-1, 6)
    return Found(table[:, :4], table[:, 4].astype(int), table[:, 5])


def test_stability_weighs_the_overlap_and_score_that_boxes_keep_in_a_worked_example():
    """The first box keeps an IoU of 0.8 and half its score in one view, and all in the other. The second is lost."""
    plain = found((0, 0, 10, 10, 0, 0.8), (50, 0, 60, 10, 0, 0.4))
    moved = found((0, 0, 10, 8, 0, 0.4), (50, 0, 60, 10, 1, 0.4))
    measured = stability([[plain, moved, found((0, 0, 10, 10, 0, 0.9))], [found(), plain, found()]], classes=2)
    first_class = 100 * 0.8**3 * (0.6 * 0.5 + 1) / 2 / (0.8**3 + 0.4**3)
    assert measured.by_class().tolist() == pytest.approx([first_class, 0])
    assert measured.score == pytest.approx(first_class / 2)


@pytest.mark.parametrize(
    ("leads", "winner"),
    [([0.1] * 20, 0), ([-0.1] * 20, 1), ([0.01] * 20, None), ([0.1] * 3, None), ([0.4, -0.3] * 10, None)],
)
def test_a_small_or_unsteady_lead_is_no_verdict(leads, winner):
    weights = np.ones((len(leads), 1))
    assert more_stable(Stability(weights, 0.5 + np.array(leads)[:, None]), Stability(weights, weights / 2)) == winner


def test_a_model_that_is_only_more_confident_is_shown_with_the_same_boxes():
    scores = np.array([0.9, 0.7, 0.6, 0.2])
    assert equal_thresholds(scores / 4, scores) == [0.15, 0.6]


def test_unstable_images_are_chosen_first_and_a_copy_of_one_last(tmp_path):
    samples = []
    for number, seed in enumerate([0, 0, 1, 2]):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16), dtype=np.uint8)).save(
            path := tmp_path / f"{number}.png"
        )
        samples.append(Sample(number, path, 16, 16))
    unstable = Stability(np.array([[8.0], [9], [1], [3]]), np.zeros((4, 1)))
    assert worth_labelling(Dataset(tmp_path, "", samples), unstable, count=9) == [1, 3, 2, 0]


@pytest.fixture
def scene(make_run, monkeypatch, tmp_path):
    """Images of squares, a model that finds them, and a `shaky` one whose boxes are off."""
    detector = make_run("teacher").start()
    save_model(detector, tmp_path / "exact.safetensors")
    detector.settings = detector.settings.with_max_detections(7)
    save_model(detector, tmp_path / "shaky.safetensors")
    random = np.random.default_rng(0)

    def detect(inputs, variants, *, half):
        results = squares.detect_batch(inputs, variants, half=half)
        for result in results if variants[0].detector.settings.head.max_detections == 7 else ():
            result.detections[0].boxes[:] += random.uniform(-4, 4, 4)
        return results

    monkeypatch.setattr(batched, "_detect_batch", detect)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images/<b> é").mkdir(parents=True)
    for number in range(10):
        squares.picture((192, 128), [(10 * number, 20, 10 * number + 40, 60)]).save(f"images/<b> é/{number}.png")
    squares.picture((192, 128), []).save("images/empty.png")


@pytest.mark.usefixtures("scene")
def test_the_steadier_model_wins_from_either_side_and_a_model_does_not_beat_itself(command, tmp_path):
    pairs = [("exact", "shaky", "exact.safetensors"), ("shaky", "exact", "exact.safetensors"), ("exact", "exact", None)]
    for model, other, better in pairs:
        arguments = (f"{model}.safetensors", "images", "--against", f"{other}.safetensors", "--out", model + other)
        results = json.loads(command(main, "assess", *arguments, "--json")[1])
        assert results == json.loads((tmp_path / (model + other) / "assessment.json").read_text())
        assert (results["better"], results["verdict"].startswith("Cannot tell")) == (better, better is None)
    assert results["classes"]["circle"] > 90
    assert "not an accuracy" in (tmp_path / "exactshaky/comparison.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("scene")
def test_the_images_to_label_come_with_the_models_boxes_in_both_formats(command, tmp_path):
    assert command(main, "assess", "exact.safetensors", "images", "--out", "images/out", "--label-next", 3)[0] == 0
    names = json.loads((tmp_path / "images/out/assessment.json").read_text())["label_next"]
    folder = tmp_path / "images/out/model-labelled-next"
    coco, tasks = COCO(folder / "labels.json"), json.loads((folder / "label-studio-tasks.json").read_text())
    assert [image["file_name"] for image in coco.imgs.values()] == names
    assert "model-labelled" in coco.dataset["info"]["description"]
    for name, annotation, task in zip(names, coco.anns.values(), tasks, strict=True):
        box = [10 * int(name[-5]), 20, 40, 40]
        value = task["predictions"][0]["result"][0]["value"]
        assert (folder / "data" / name).read_bytes() == (tmp_path / "images" / name).read_bytes()
        assert annotation["bbox"] == pytest.approx(box, abs=1)
        assert [1.92 * value["x"], 1.28 * value["y"], 1.92 * value["width"], 1.28 * value["height"]] == pytest.approx(
            box, abs=1
        )
    assert len(open_dataset(tmp_path / "images", "target")) == 11  # the copies are not read as more of the target
    assert open_dataset(folder, "source").counts()["circle"] == 3


@pytest.mark.usefixtures("scene")
def test_a_videos_frames_can_be_chosen(command, tmp_path, monkeypatch):
    monkeypatch.setenv("DAOD_CACHE", str(tmp_path / "cache"))
    frames = [np.array(squares.picture((192, 128), [(left, 0, left + 90, 128)])) for left in (0, 100)]
    write_video(tmp_path / "clip.mp4", frames)
    results = json.loads(command(main, "assess", "exact.safetensors", "clip.mp4", "--out", "out", "--json")[1])
    assert sorted(results["label_next"]) == ["video-1/clip-00000000.jpg", "video-1/clip-00000001.jpg"]


@pytest.mark.usefixtures("scene")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--out taken", "assessment.json: exists already"),
        ("--out out --label-next 0", "--label-next must be at least 1"),
        ("--out out --against absent", "absent: no such model file"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, cause, command, tmp_path):
    (tmp_path / "taken").mkdir()
    shutil.copy("images/empty.png", "taken/assessment.json")
    status, _, said = command(main, "assess", "exact.safetensors", "images", *arguments.split())
    assert (status, cause in said, (tmp_path / "out").exists()) == (1, True, False)
