"""Kills, full disks, several processes, and long lives."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import daod
from daod.runtime import tensor_files
from daod.runtime.device import Machine
from daod.training import checkpoints, monitor
from daod.training.objective import Objective
from daod.training.trainer import Trainer
from tests import trees
from tests.steps import same_tensors

PROGRAM = Path(__file__).with_name("training_program.py")


@pytest.fixture
def options(shapes, weights):
    return lambda name, out: (
        {"source": shapes["source"], "target": shapes["target"], "out": out, "method": name}
        | {"weights": weights[name], "scale": "demo", "steps": 6, "device": "cpu", "precision": "float32"}
    )


def as_arguments(options):
    return ["train", *(str(part) for name, value in options.items() for part in (f"--{name}", value))]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_after_a_kill_in_the_middle_of_a_write_the_same_command_ends_with_the_same_bits(options, tmp_path):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, PROGRAM, "killed", *as_arguments(options("teacher", tmp_path / "a"))], env=os.environ | threads
    )
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("a/stages/teacher-*/.*.partial"))
    resumed, unbroken = (daod.train(**options("teacher", tmp_path / name)).detector.state_dict() for name in "ab")
    assert same_tensors(resumed, unbroken)
    assert not list(tmp_path.glob("a/**/.*.partial"))


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(make_run, monkeypatch):
    real, run, saves = tensor_files.save_file, make_run("teacher", adapt=False), []

    def filling(tensors, path, metadata):
        saves.append(real(tensors, path, metadata))
        if len(saves) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(tensor_files, "save_file", filling)
    with pytest.raises(daod.DaodError, match=r"checkpoint\.safetensors: cannot be written: .*No space left"):
        run.train("test")
    assert tensor_files.load(run.checkpoints[0], "checkpoint")[1]["next_step"] == 2
    assert same_tensors(
        run.train("test").state_dict(), make_run("teacher", "unbroken", adapt=False).train("test").state_dict()
    )


def test_two_processes_train_and_score_as_one_does_with_the_same_batches(options, shapes, tmp_path):
    """One program runs all three methods. In RPA's, the second process has no foreground at all."""
    names = ("rpa", "dapro", "teacher")

    def run(launcher, folder):
        commands = [
            [
                *as_arguments(options(name, tmp_path / folder / name)),
                "--batches",
                "2",
                "--test",
                str(shapes["test"]),
                "+",
            ]
            for name in names
        ]
        program = [sys.executable, *launcher, PROGRAM, "lopsided", *(word for command in commands for word in command)]
        return subprocess.check_output(program, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=600)

    alone = run([], "one")
    together = run(
        ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"], "two"
    )
    assert alone == together
    assert alone.count("AP50, all-point VOC") == 3
    paths = list((tmp_path / "one").glob("*/stages/*/checkpoint.safetensors"))
    assert {path.parents[2].name for path in paths} == set(names)
    for path in paths:
        other = load_file(tmp_path / "two" / path.relative_to(tmp_path / "one"))
        torch.testing.assert_close(other, load_file(path), atol=1e-5, rtol=1e-4)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads /proc")
@pytest.mark.slow
def test_thirty_cycles_leave_nothing_behind(options, shapes, tmp_path):
    def held():
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return len(list(Path("/proc/self/fd").iterdir())), threading.active_count(), resident

    marks = []
    for cycle in range(30):
        daod.train(**options("teacher", tmp_path / str(cycle)) | {"steps": 2, "method": "source-only"}).evaluate(
            shapes["test"]
        )
        marks += [held()] if cycle in (9, 29) else []
    assert marks[1][:2] == marks[0][:2]
    assert marks[1][2] - marks[0][2] < 40e6


@pytest.mark.parametrize("name", ["rpa", "dapro", "teacher"])
def test_bfloat16_gives_nearly_the_losses_of_float32(name, make_run, monkeypatch):
    # Around its usual first logit, an untrained RPN's anchors all tie in bfloat16, and so it proposes other boxes.
    monkeypatch.setattr("daod.detector.rpn.FIRST_QUALITY_LOGIT", 0.0)
    histories = []
    for precision in ("float32", "bfloat16"):
        run = replace(make_run(name, steps=4), machine=Machine(precision=precision))
        assert {tensor.dtype for tensor in run.train("test").parameters()} == {torch.float32}
        histories.append(torch.cat([load_file(path)["history"] for path in run.checkpoints[:2]]))
    assert not torch.equal(*histories)
    assert histories[1].isfinite().all()
    assert histories[1][0].item() == pytest.approx(histories[0][0].item(), rel=0.1)


def test_tensorboard_gets_the_run_and_a_collapse_is_told_early(make_run, monkeypatch, capsys):
    monkeypatch.setattr(monitor, "PATIENCE", 3)
    monkeypatch.setattr(monitor, "LOW_RECALL", 1.1)
    monkeypatch.setattr(monitor, "MIN_WINDOW", 1)
    losses, real = [], Objective.forward

    def forward(*args):
        result = real(*args)
        losses.append(result.losses)
        return result

    monkeypatch.setattr(Objective, "forward", forward)
    (run := make_run("teacher", steps=10)).train("test")
    said, events = capsys.readouterr().err, EventAccumulator(str(run.stage_folders[1])).Reload()
    assert (said.count("the proposals cover"), said.count("had no pseudo-label")) == (2, 1)
    names = {"learning_rate", "steps_per_second", "proposal_recall", "pseudo_labels_per_image/circle"}
    assert names | {f"loss/{name}" for name in losses[-1]} <= set(events.Tags()["scalars"])
    assert [(point.step, point.value) for point in events.Scalars("loss/class")][-1] == (9, losses[-1]["class"].item())
    assert events.Tags()["images"] == ["detections"]


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_to_the_trainer_and_its_workers_leaves_a_checkpoint(name, options, tmp_path):
    arguments = as_arguments(options("teacher", tmp_path) | {"workers": 1})
    ended = subprocess.run([sys.executable, PROGRAM, name, *arguments], start_new_session=True, stderr=subprocess.PIPE)
    assert ended.returncode == -getattr(signal, name)
    assert b"Traceback" not in ended.stderr
    (path,) = tmp_path.glob("stages/*/checkpoint.safetensors")
    assert checkpoints.checkpoint_facts(path)["next_step"] == 2


@pytest.mark.skipif(os.name != "posix", reason="needs SIGUSR2")
def test_under_submitits_handlers_sigterm_saves_and_goes_on_until_the_job_is_queued_again(make_run, monkeypatch):
    """submitit lets SIGTERM pass. On SIGUSR2 it queues the job again, and exits."""
    run, real, saved_at = make_run("teacher", steps=20), Trainer.step, []

    def note_checkpoint(number, _frame):
        saved_at.append(checkpoints.checkpoint_facts(run.checkpoints[0])["next_step"])
        if number == signal.SIGUSR2:
            sys.exit(-1)

    def step(trainer, number, batches):
        real(trainer, number, batches)
        if number in (1, 4):
            signal.raise_signal(signal.SIGTERM if number == 1 else signal.SIGUSR2)

    monkeypatch.setattr(Trainer, "step", step)
    before = {number: signal.signal(number, note_checkpoint) for number in (signal.SIGTERM, signal.SIGUSR2)}
    try:
        with pytest.raises(SystemExit):
            run.train("test")
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert saved_at == [2, 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_deleted_image_leaves_a_checkpoint_and_a_refusal_to_resume_names_it(
    workers, options, shapes, tmp_path, monkeypatch
):
    source, real = shutil.copytree(shapes["source"], tmp_path / "source"), Trainer.step
    target = shutil.copytree(shapes["target"] / "images", tmp_path / "target")
    arguments = options("teacher", tmp_path / "out") | {
        "source": source,
        "target": target,
        "steps": 16,
        "workers": workers,
    }

    def step(trainer, number, batches):
        real(trainer, number, batches)
        if number == 8:
            (target / "003.png").rename(tmp_path / "003.png")

    with monkeypatch.context() as patch, pytest.raises(daod.DaodError, match=r"^\S+003\.png: .* The run is saved"):
        patch.setattr(Trainer, "step", step)
        daod.train(**arguments)
    assert checkpoints.checkpoint_facts(next(tmp_path.glob("out/stages/teacher-*/*.safetensors")))["next_step"] > 8
    with pytest.raises(daod.DaodError, match=r"the target has other images or labels \(gone: 003\.png\)"):
        daod.train(**arguments)
    (tmp_path / "003.png").rename(target / "003.png")
    resumed, unbroken = (daod.train(**arguments | {"out": tmp_path / name}).detector for name in ("out", "unbroken"))
    assert same_tensors(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_no_checkpoint_is_mapped_while_training_goes_on_from_it(make_run, monkeypatch):
    """Windows cannot replace a file that is mapped."""
    run, real, mapped = make_run("teacher"), Trainer.step, []
    run.train("test", last_stage=0)

    def step(*args):
        mapped.append(str(run.folder) in Path("/proc/self/maps").read_text())
        real(*args)

    monkeypatch.setattr(Trainer, "step", step)
    run.train("test")
    assert mapped == [False] * 3


@pytest.mark.parametrize("name", ["teacher", "rpa", "dapro"])
def test_a_target_image_of_four_rows_trains(name, options, tmp_path):
    (tmp_path / "thin").mkdir()
    Image.new("RGB", (6000, 4), "grey").save(tmp_path / "thin/strip.png")
    model = daod.train(**options(name, tmp_path / "out") | {"target": tmp_path / "thin"})
    assert all(parameter.isfinite().all() for parameter in model.detector.parameters())


@pytest.mark.slow
def test_the_limit_on_detections_follows_the_most_crowded_image_and_is_an_option(options, tmp_path):
    objects = [("car", (left, top, left + 4, top + 4)) for left in range(0, 100, 5) for top in range(0, 44, 4)]
    source = trees.coco(tmp_path / "crowded", "a", objects)
    daod.train(**options("teacher", tmp_path / "out") | {"source": source, "steps": 2}, set={"min_score": 0})
    image = torch.rand(3, 100, 400)
    assert len(objects) == 220 < len(daod.load(tmp_path / "out").predict(image)[0]["boxes"])
    assert len(daod.load(tmp_path / "out", max_detections=7).predict(image)[0]["boxes"]) == 7


def test_a_gpu_on_which_triton_cannot_run_takes_the_pytorch_path_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(Machine, "torch_device", lambda machine: torch.device("cuda:7"))
    monkeypatch.setattr("daod_kernels.selfcheck.triton_failure", lambda *args: "there is no C compiler")
    assert Machine(precision="float32").backend() == "torch"
    assert "PyTorch path: there is no C compiler" in capsys.readouterr().err
    with pytest.raises(daod.DaodError, match="--kernels triton: there is no C compiler"):
        Machine(kernels="triton", precision="float32").backend()
