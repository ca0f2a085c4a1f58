"""The commands on videos."""

import json
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import daod
from daod.cli import main
from daod.data import read_video
from daod.inference import batched
from daod.training.trainer import Trainer
from tests import trees
from tests.videos import lossless_video, scene, write_video

MODEL = Path(__file__).parents[2] / "released/0.2.0/teacher/model.safetensors"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DAOD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def frames(shapes):
    return [np.array(Image.open(path)) for path in sorted((shapes["target"] / "images").iterdir())]


@pytest.fixture
def predict(command):
    return lambda out, *options: command(main, "predict", MODEL, "footage", "--out", out, *options)


def rows_of(out):
    return json.loads(Path(out, "detections.json").read_text())


def test_a_frame_has_the_detections_of_the_same_picture_as_an_image(frames, predict, monkeypatch):
    monkeypatch.setattr(batched, "MAX_IMAGES", 1)
    lossless_video(Path("footage/clip.mkv"), frames, rate=4)
    Image.fromarray(frames[3]).save("footage/clip.png")
    status, _, said = predict("out", "--pictures", "--min-score", 0, "--labels", "yolo")
    assert (status, "in 1 image and 6 frames" in said, "none for the frames" in said) == (0, True, True)
    of_image = [row for row in rows_of("out") if row["file_name"] == "clip.png"]
    stamp = {"image_id": "clip.mkv#3", "file_name": "clip.mkv", "frame": 3, "time": 0.75}
    assert of_image
    assert [row for row in rows_of("out") if row.get("frame") == 3] == [row | stamp for row in of_image]

    drawn, picture = list(read_video("out/pictures/clip.mp4")), np.asarray(Image.open("out/pictures/clip.jpg"), float)
    assert [frame.time for frame in drawn] == [0, 0.25, 0.5, 0.75, 1, 1.25]
    assert np.abs(drawn[3].pixels - picture).mean() < np.abs(frames[3] - picture).mean() / 2

    found = daod.load(MODEL).predict("footage/clip.mkv")[3]
    assert (found["frame"], found["time"], found["scores"].tolist()) == (3, 0.75, [row["score"] for row in of_image])


class Model:
    """Stands in for a model, and notes the frames that it is given."""

    classes = ("car",)

    def __init__(self, stop_at=None):
        self.done = 0
        self.stop_at = stop_at

    def stream(self, frames):
        for frame in frames:
            if frame.number == self.stop_at:
                raise KeyboardInterrupt
            self.done += 1
            box = torch.tensor([[frame.pixels.mean() / 10, 1, 40, 30]])
            stamp = {"frame": frame.number, "time": frame.time}
            yield {"boxes": box, "labels": torch.tensor([0]), "scores": torch.ones(1), **stamp}


@pytest.fixture
def stand_in(monkeypatch):
    def use(**options):
        model = Model(**options)
        monkeypatch.setattr(daod, "load", lambda *args, **options: model)
        return model

    return use


@pytest.mark.parametrize("out", ["out", "footage/out"])
def test_an_interrupted_video_goes_on_at_its_next_frame(out, predict, stand_in):
    write_video(Path("footage/a.mp4"), [scene(seed) for seed in range(3)])
    lossless_video(Path("footage/b.mkv"), [scene(seed, (75, 49)) for seed in range(12)])
    stand_in()
    predict("unbroken", "--pictures")
    stand_in(stop_at=7)
    assert predict(out, "--pictures")[0] == 130
    model = stand_in()
    status, _, said = predict(out, "--pictures")
    assert (status, model.done, "Going on after the 10 frames" in said) == (0, 5, True)
    assert rows_of(out) == rows_of("unbroken")
    assert len(rows_of(out)) == 15
    assert [frame.pixels.shape for frame in read_video(f"{out}/pictures/b.mp4")] == [(50, 76, 3)] * 12


def test_a_damaged_video_is_named_and_keeps_the_frames_before_the_damage(frames, predict):
    whole = lossless_video(path := Path("footage/a.mkv"), frames, rate=1).read_bytes()
    path.write_bytes(whole[: len(whole) * 2 // 5])
    lossless_video(Path("footage/b.mkv"), frames[:1])
    trees.cut_short(write_video(Path("footage/c.mp4"), frames))
    status, _, said = predict("out", "--pictures")
    assert (status, "a.mkv: is cut short at frame 2" in said, "c.mp4: is not a readable video" in said) == (1, 1, 1)
    assert {row["image_id"] for row in rows_of("out")} == {"a.mkv#0", "a.mkv#1", "b.mkv#0"}
    assert len(list(read_video("out/pictures/a.mp4"))) == 2
    path.write_bytes(whole)
    Path("footage/c.mp4").unlink()
    assert predict("out", "--pictures")[0] == 0
    assert len({row["image_id"] for row in rows_of("out")}) == 7


def test_memory_does_not_grow_with_a_videos_length(predict, stand_in):
    stand_in()
    peaks = {}
    for length in (10, 100, 1500):  # the first only warms up
        write_video(Path("footage/a.mp4"), [scene(0, (48, 32))] * length)
        tracemalloc.start()
        assert predict(f"out-{length}", "--pictures", "--min-score", 1)[0] == 0
        peaks[length] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[1500] < peaks[100] + 100_000


def test_a_run_on_a_video_resumes_to_the_same_model_without_its_cache(frames, command, shapes, weights, monkeypatch):
    write_video(Path("clip.mp4"), [frame for frame in frames for _ in range(5)])
    train = ["train", "--source", shapes["source"], "--target", "clip.mp4", "--weights", weights["teacher"]]
    train += ["--scale", "demo", "--steps", 6, "--device", "cpu", "--precision", "float32"]
    status, _, said = command(main, *train, "--out", "unbroken")
    assert (status, "Read clip.mp4: 1 video, 6 of 30 frames kept" in said) == (0, True), said

    real, steps = Trainer.step, []

    def interrupted_once(trainer, number, batches):
        real(trainer, number, batches)
        steps.append(number)
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "step", interrupted_once)
    assert command(main, *train, "--out", "resumed")[0] == 130
    shutil.rmtree("cache")
    assert command(main, *train, "--out", "resumed")[0] == 0
    assert len(steps) == 6
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in ("resumed", "unbroken")))
