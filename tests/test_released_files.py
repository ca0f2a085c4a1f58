"""What each release wrote still opens. `released/VERSION` holds tiny files of each kind from that release."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import daod
from benchmarks import summary
from benchmarks.networks import random_clip, random_convnext, random_vgg, saved
from daod.adaptation import record as run_record
from daod.data import open_dataset
from daod.inference.journal import open_journal
from daod.methods import teacher
from daod.runtime import tensor_files
from daod.training.run import Run
from daod.training.trainer import Trainer
from reproductions.engine.measuring import stored_results
from reproductions.engine.results_file import read_measured
from reproductions.papers.rpa.figures import pictures

RELEASED = Path(__file__).parent / "released"
IMAGE = (torch.arange(3 * 128 * 192).view(3, 128, 192) * 7 % 251).byte()
# Each interrupted run's folder, the stage that it was in, and the steps that this stage has left.
INTERRUPTED = {
    "0.1.0": ("alignment", [58, 59]),
    "0.2.0/teacher": ("teacher", [38, 39]),
    "0.2.0/source-only": ("source-only", [38, 39]),
    "0.2.0/rpa": ("alignment", [58, 59]),
    "0.2.0/rpa-source-only": ("source-only", [58, 59]),
    "0.2.0/dapro": ("prompts", [18, 19]),
    "0.3.0/teacher": ("teacher", [38, 39]),
    "0.3.0/rpa": ("alignment", [58, 59]),
    "0.3.0/dapro": ("prompts", [18, 19]),
}
OF_METHODS_THAT_ARE_GONE = ("0.2.0/teacher-rpa", "0.2.0/teacher-dapro")


@pytest.mark.parametrize("folder", [*INTERRUPTED, *OF_METHODS_THAT_ARE_GONE])
def test_a_model_gives_the_detections_that_it_gave(folder):
    stored = json.loads((RELEASED / folder / "detections.json").read_text())
    found = daod.load(RELEASED / folder, device="cpu").predict([IMAGE, IMAGE[:, :101, :77].flip(1)])
    for prediction, wanted in zip(found, stored if isinstance(stored, list) else [stored], strict=False):
        assert wanted["scores"]
        for name, values in wanted.items():
            torch.testing.assert_close(prediction[name][:5], torch.tensor(values), atol=2e-3, rtol=0)


@pytest.mark.parametrize("folder", OF_METHODS_THAT_ARE_GONE)
def test_a_run_of_a_method_that_is_gone_is_kept_and_can_start_another(folder, shapes, weights, tmp_path):
    old = shutil.copytree(RELEASED / folder, tmp_path / "old")
    options = {"method": "teacher", "scale": "demo", "steps": 3, "init": old / "checkpoint.safetensors"}
    if "dapro" in folder:
        options |= {"method": "dapro", "weights": saved(random_clip(4), tmp_path / "weights")}
    with pytest.raises(daod.DaodError, match=f'method was "{Path(folder).name}"'):
        daod.train(shapes["source"], shapes["target"], out=old, **options)
    assert daod.train(shapes["source"], shapes["target"], out=tmp_path / "new", **options).predict(IMAGE)


@pytest.fixture
def interrupted(shapes, tmp_path, monkeypatch):
    """Lays a run out as it was left, and gives the arguments of `daod.train` that go on with it.

    The record's digests are of files that are made again here, whose bytes depend on the libraries.
    """

    def lay_out(folder):
        stage = tmp_path / f"out/stages/{INTERRUPTED[folder][0]}-0123456789ab"
        stage.mkdir(parents=True)
        shutil.copy(RELEASED / folder / "checkpoint.safetensors", stage)
        record = json.loads((RELEASED / folder / "run.json").read_text())
        identity = record.get("identity", record)  # Format 1 has all its keys at the top.
        monkeypatch.setattr(Run, "weights_digest", identity["weights"])
        for role in ("source", "target"):
            identity[role] = identity[role] and open_dataset(shapes[role], role).fingerprint
        (tmp_path / "out/run.json").write_text(json.dumps(record))
        given = identity | record.get("options", {})
        method = given["method"]
        if "dapro" in method:
            network = random_clip(4)
        else:
            network = random_vgg(1) if method.startswith("rpa") else random_convnext(4, (1, 1, 2, 1))
        options = {name: given[name] for name in ("method", "scale", "steps", "precision", "set") if name in given}
        data = {"source": shapes["source"], "target": shapes["target"]}
        return options | data | {"out": tmp_path / "out", "weights": saved(network, tmp_path / "weights")}

    return lay_out


def contents(tensors):
    """The tensors' values, whatever their names."""
    return {tensor.cpu().contiguous().numpy().tobytes() for tensor in tensors}


@pytest.mark.parametrize("folder", INTERRUPTED)
def test_an_interrupted_run_goes_on_with_all_its_state(folder, interrupted, monkeypatch):
    stage, steps_left = INTERRUPTED[folder]
    steps, states, real = [], [], Trainer.step

    def step(trainer, number, batches):
        if trainer.context.stage.name == stage:
            steps.append(number)
            states.append({name: tensor.clone() for name, tensor in trainer.training_state().items()})
            states[-1] |= {name: tensor.clone() for name, tensor in trainer.detector.state_dict().items()}
        real(trainer, number, batches)

    monkeypatch.setattr(Trainer, "step", step)
    options = interrupted(folder)
    model = daod.train(**options)
    assert steps == steps_left
    stored = load_file(RELEASED / folder / "checkpoint.safetensors")
    stored.pop("history", None)
    assert contents(stored.values()) <= contents(states[0].values())
    migrated, _ = tensor_files.load(RELEASED / folder / "checkpoint.safetensors", "checkpoint")
    assert all(torch.equal(states[0][name].cpu(), tensor) for name, tensor in migrated.items() if name != "history")
    assert model.predict(IMAGE)[0]["scores"].isfinite().all()
    assert daod.train(**options).classes == model.classes  # it is finished, and its own


def test_a_resumed_teacher_does_not_take_up_what_the_method_has_gained_since(interrupted, monkeypatch):
    stages, real = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: stages.append(args[0].context.stage) or real(*args))
    settings = daod.train(**interrupted("0.2.0/teacher")).detector.settings
    assert (settings.rpn.loss, settings.image_size) == ("sampled", None)
    assert stages[0].images.class_balance == stages[0].keyed_techniques()["augmentation"].invert == 0


def test_an_earlier_releases_folder_still_refuses_another_run(interrupted):
    options = interrupted("0.2.0/teacher")
    for change, cause in (({"seed": 1}, "seed was 0, and is 1"), ({"steps": 50}, "steps was 40, and is 50")):
        with pytest.raises(daod.DaodError, match=cause):
            daod.train(**options | change)


def test_a_run_keeps_its_settings_when_a_later_release_changes_the_defaults(shapes, weights, tmp_path, monkeypatch):
    options = {"out": tmp_path, "method": "source-only", "scale": "demo", "steps": 4, "weights": weights["teacher"]}
    daod.train(shapes["source"], **options)
    (tmp_path / "model.safetensors").unlink()
    shutil.rmtree(next(tmp_path.glob("stages/source-only-*")))
    monkeypatch.setitem(teacher.BUDGETS, "demo", replace(teacher.DEMO, batch_size=5))
    with pytest.raises(daod.DaodError, match="batch_size was 2, and is 5"):
        daod.train(shapes["source"], **options)

    sizes, real = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: sizes.append(len(args[2][0].source.pixels)) or real(*args))
    monkeypatch.setattr(run_record, "code_version", lambda: "a later release")
    with pytest.raises(daod.DaodError, match=r'set was \[\], and is \["lr=1"\]'):
        daod.train(shapes["source"], **options, set="lr=1")
    daod.train(shapes["source"], **options)
    assert sizes == [2, 2]


def test_stored_embeddings_are_found_under_their_name_and_read(last_stage, monkeypatch):
    (file,) = (RELEASED / "0.2.0/dapro/embeddings").iterdir()
    record = json.loads((RELEASED / "0.2.0/dapro/run.json").read_text())
    found = []
    for (sampler, store), role in zip(
        last_stage("dapro").techniques["prompts"].stores, ("source", "target"), strict=True
    ):
        monkeypatch.setitem(vars(store.dataset), "fingerprint", record[role])
        crops = [sampler.crop(0)._replace(sample=index, flipped=flip) for index in range(8) for flip in (False, True)]
        found += [(store, crop) for crop in crops if store._path(crop).name == file.name]
    ((store, crop),) = found
    shutil.copy(file, store._path(crop))
    store._on_device.clear()
    stored = load_file(file)["embeddings"]
    assert torch.equal(store.get(crop).embeddings[: len(stored)], stored)


@pytest.mark.parametrize("folder", ["0.1.0", "0.2.0/sweep", "0.3.0/sweep"])
def test_results_can_be_compared_with(folder):
    path = RELEASED / folder / "results.json"
    cells = json.loads(path.read_text())["cells"]
    wanted = {cell["row"]: cell["measured"] for cell in cells if cell["measured"] is not None}
    assert {row: value for (_, _, row, _), value in read_measured(path, "rpa").items()} == wanted


def test_results_of_a_newer_format_are_refused(tmp_path):
    results = json.loads((RELEASED / "0.3.0/sweep/results.json").read_text())
    (tmp_path / "newer.json").write_text(json.dumps(results | {"format": 99}))
    with pytest.raises(daod.DaodError, match=r"newer\.json: has results format 99"):
        read_measured(tmp_path / "newer.json", "rpa")


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_sweeps_detections_and_pictures_are_read_whole(release, shapes, tmp_path):
    test = open_dataset(shapes["test"], "test")
    for kind in ("detections", "pictures"):
        stored = RELEASED / release / f"sweep/{kind}.safetensors"
        shutil.copy(stored, tmp_path / f"{kind}-{test.fingerprint}.safetensors")
    run = SimpleNamespace(stage_folders=[tmp_path], machine=SimpleNamespace(half=False))

    read = {
        f"{variant}.{name}": torch.from_numpy(column)
        for variant, results in stored_results(run, test).items()
        for name, column in results._asdict().items()
    }
    torch.testing.assert_close(read, load_file(RELEASED / release / "sweep/detections.safetensors"), rtol=0, atol=0)

    stored = load_file(RELEASED / release / "sweep/pictures.safetensors")
    shown = [int(name.removeprefix("cam")) for name in stored if name.startswith("cam")]
    files = [file for _, strips in pictures({"row": run}, test, shown) for strip in strips for _, file in strip]
    assert [Image.open(io.BytesIO(file)).format for file in files] == ["JPEG"] * len(stored)


def test_an_unfinished_prediction_gives_back_its_images_and_frames(tmp_path):
    with open_journal(Path(shutil.copy(RELEASED / "0.3.0/unfinished.jsonl", tmp_path)), {"MODEL": "0123"}) as journal:
        assert [column.tolist() for column in journal["ab12 first.png"]] == [[[1.5, 2, 30, 40]], [2], [0.75]]
        assert [frame.time for frame in journal.frames("cd34 drive.mp4")] == [0, 0.04]
        assert "cd34 drive.mp4" not in journal


def test_saved_ratios_can_be_compared_with():
    saved_run = json.loads((RELEASED / "0.2.0/ratios.json").read_text())
    slower = [record | {"ratio": 0.5} for record in saved_run["records"]]
    assert summary.fallen(slower, saved_run) == ["prompt_logits 2048x1024 9 classes float32: 1.34x fell to 0.50x"]
