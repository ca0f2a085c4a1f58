"""The commands on a GPU, where they use bfloat16, Triton and loader workers."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file
from torchvision.ops import box_iou

import daod
import reproductions.cli
from daod.cli import main
from daod.training.trainer import Trainer
from reproductions.engine import verdicts
from tests.kernel_checks import needs_a_gpu

pytestmark = needs_a_gpu
ON_THE_GPU = ("--device", "cuda", "--scale", "demo", "--workers", 2)
STEPS = 24


@pytest.mark.parametrize("graphs", [(), ("--cuda-graphs",)], ids=["default", "graphs"])
@pytest.mark.parametrize("method", ["teacher", "rpa", "dapro"])
def test_an_interrupted_run_ends_in_a_model_that_a_cpu_agrees_with(
    method, graphs, command, shapes, weights, tmp_path, monkeypatch
):
    real, steps = Trainer.step, []

    def interrupted_once(trainer, number, batches):
        real(trainer, number, batches)
        steps.append(number)
        if len(steps) == STEPS - 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "step", interrupted_once)
    data = ("--source", shapes["source"], "--target", shapes["target"], "--weights", weights[method])
    train = ("train", "--method", method, *data, "--steps", STEPS, "--out", tmp_path / "run", *ON_THE_GPU, *graphs)
    assert command(main, *train)[0] == 130
    status, _, said = command(main, *train)
    assert (status, len(steps)) == (0, STEPS), said
    assert "Skipped" not in said
    assert "slow" not in said
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run/model.safetensors").values())

    image = shapes["test"] / "images/001.png"
    (wanted,) = daod.load(tmp_path / "run", device="cpu").predict(image)
    for half in (False, True):
        (found,) = daod.load(tmp_path / "run", device="cuda", half=half).predict(image)
        assert box_iou(wanted["boxes"][:5], found["boxes"]).max() > 0.9  # near ties may change places
        torch.testing.assert_close(found["scores"][:5], wanted["scores"][:5], atol=0.02, rtol=0)


@pytest.mark.parametrize("paper", ["rpa", "dapro", "compare"])
def test_a_table_is_measured_and_reported(paper, command, shapes, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "RESAMPLES", 20)
    data = [part for name, path in shapes.items() for part in (f"--{name}", path)]
    methods = ("--methods", "swda", "rpa") if paper == "compare" else ()
    options = ("--weights", weights.get(paper, weights["teacher"]), "--steps", 12, "--out", tmp_path, *ON_THE_GPU)
    status, _, said = command(reproductions.cli.main, paper, *data, *methods, *options)
    assert status == 0, said
    assert "slow" not in said
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["hardware"].startswith(torch.cuda.get_device_name())
    assert sum(cell["column"] == "mAP" and cell["measured"] is not None for cell in results["cells"]) >= 4
    assert (tmp_path / "report.html").exists()
