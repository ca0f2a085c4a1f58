"""What earlier releases wrote still opens. `released/VERSION` holds one tiny file of each kind from that release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import daod
from benchmarks.step_cases import random_vgg, saved
from daod.training.loop import Trainer
from daod.training.runs import Run
from reproductions.results_file import read_measured

FILES = Path(__file__).parent / "released/0.1.0"


def test_a_model_gives_the_detections_that_it_gave():
    (found,) = daod.load(FILES, device="cpu").predict((torch.arange(3 * 128 * 192).view(3, 128, 192) * 7 % 251).byte())
    for name, wanted in json.loads((FILES / "detections.json").read_text()).items():
        torch.testing.assert_close(found[name][:5], torch.tensor(wanted), atol=1e-3, rtol=0)


def test_a_run_that_was_interrupted_goes_on_with_all_its_state(shapes, tmp_path, monkeypatch):
    """The record's digests are of the files that this test makes again, whose bytes depend on the libraries."""
    (stage := tmp_path / "out/stages/alignment-0123456789ab").mkdir(parents=True)
    stored, steps, real = load_file(shutil.copy(FILES / "checkpoint.safetensors", stage)), [], Trainer.step
    record = json.loads((FILES / "run.json").read_text())
    monkeypatch.setattr(Run, "weights_digest", record["weights"])
    record |= {role: daod.data.open_dataset(shapes[role], role).fingerprint for role in ("source", "target")}
    (tmp_path / "out/run.json").write_text(json.dumps(record))

    def step(trainer, number):
        steps.append((number, {name: tensor.clone() for name, tensor in trainer.training_state().items()}))
        real(trainer, number)

    monkeypatch.setattr(Trainer, "step", step)
    options = {"method": "rpa", "scale": "demo", "steps": 60, "weights": saved(random_vgg(1), tmp_path / "weights")}
    daod.train(shapes["source"], shapes["target"], out=tmp_path / "out", **options)
    assert [number for number, _ in steps] == [58, 59]
    state = steps[0][1]
    state["techniques.Prototypes.pseudo_labels._extra_state"] = state.pop("techniques.PseudoLabels._extra_state")
    assert state.keys() == {name for name in stored if name.startswith(("techniques.", "optimizer."))}
    assert all(torch.equal(tensor.cpu(), stored[name]) for name, tensor in state.items())


def test_results_can_be_compared_with_and_newer_ones_are_refused(tmp_path):
    results = json.loads((FILES / "results.json").read_text())
    assert read_measured(FILES / "results.json", "rpa")[2, "S→C", "Oracle", "mAP"] == results["cells"][-1]["measured"]
    (tmp_path / "newer.json").write_text(json.dumps(results | {"format": 99}))
    with pytest.raises(daod.DaodError, match=r"newer\.json: has results format 99"):
        read_measured(tmp_path / "newer.json", "rpa")
