import copy
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, safe_open, save_file

from daod.data import open_dataset
from daod.errors import DaodError
from daod.techniques.distillation import Distillation
from daod.techniques.prototypes import Prototypes
from daod.techniques.pseudo_labels import PseudoLabels
from daod.techniques.true_labels import TrueLabels
from daod.training.monitor import MAX_BAD_STEPS
from daod.training.solver import Solver
from daod.training.trainer import Trainer
from tests.kernel_checks import assert_near, needs_triton, wide
from tests.steps import first_batch, losses_of, same_tensors, seen_step, take_step

FEW_REGIONS = ("test_proposals=50,3", "train_proposals=50,6", "samples=4")
ALIGNED = {"pseudo_labels": TrueLabels(), "alignment": Prototypes(start=0)}


@needs_triton
@pytest.mark.parametrize(
    ("name", "stage", "changes"),
    [
        ("rpa", 1, ALIGNED),
        ("rpa", 1, ALIGNED | {"alignment": Prototypes(start=0, fused=True)}),
        ("dapro", 1, {}),
        ("dapro", 2, {}),
        ("teacher", 1, {"distillation": Distillation(threshold=0)}),
    ],
    ids=["rpa", "rpa fused", "dapro adversarial", "dapro prompts", "teacher"],
)
def test_a_step_through_triton_gives_the_losses_and_gradients_of_pytorch(name, stage, changes, make_run):
    found = {}
    for kernels in ("torch", "triton"):
        # Both runs have one folder, so that they read the same embeddings.
        run = make_run(name, steps=3, kernels=kernels, overrides=FEW_REGIONS, **changes)
        trainer = run.trainer(run.start(), stage)
        batch, propose = first_batch(trainer), trainer.detector.rpn.propose

        def with_a_sure_match(*args, batch=batch, propose=propose):
            """An untrained RPN finds no object, which would leave the alignment without foreground."""
            proposals = propose(*args)
            proposals.boxes[:, 0] = torch.cat([batch.truth.boxes[:, 0], batch.target_truth.boxes[:, 0]])
            return proposals

        if name == "rpa":
            trainer.detector.rpn.propose = with_a_sure_match
        _, losses = seen_step(trainer, batch)
        sum(losses.values()).backward()
        assert all(loss for term, loss in losses.items() if not term.startswith("distilled"))
        gradients = {key: p.grad for key, p in trainer.objective.named_parameters() if p.grad is not None}
        found[kernels] = losses | gradients
    assert found["torch"].keys() == found["triton"].keys()
    for key, wanted in found["torch"].items():
        assert_near(found["triton"][key], wide(wanted), 1e-3)


@pytest.mark.parametrize("name", ["rpa", "dapro", "teacher"])
def test_stopping_after_every_step_changes_no_bit(name, make_run, monkeypatch):
    changes = {"pseudo_labels": PseudoLabels(refresh=0.5)} if name == "rpa" else {}
    unbroken, real, steps = make_run(name, "unbroken", **changes).train("test"), Trainer.step, []

    def interrupted(trainer, number, batches):
        real(trainer, number, batches)
        steps.append(number)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "step", interrupted)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            make_run(name, **changes).train("test")
    assert same_tensors(make_run(name, **changes).train("test").state_dict(), unbroken.state_dict())
    assert len(steps) == 6


def test_workers_change_no_bit(make_run):
    alone, helped = make_run("rpa", "alone"), make_run("rpa", "helped")
    helped = replace(helped, machine=replace(helped.machine, workers=2))
    assert same_tensors(alone.train("test").state_dict(), helped.train("test").state_dict())


def test_rows_share_stages_and_nothing_stale_is_reused(make_run, shapes):
    final = make_run("rpa").stage_folders
    baseline = make_run("rpa", alignment=None).stage_folders
    assert (baseline[0] == final[0], baseline[1] == final[1]) == (True, False)
    assert make_run("dapro").stage_folders[:2] == make_run("dapro", prompts=None).stage_folders
    assert make_run("dapro").stage_folders[0] == make_run("dapro", adapt=False).stage_folders[0]
    other = open_dataset(shapes["test"])
    changed = [
        make_run("rpa", seed=1),
        make_run("rpa", steps=7),
        make_run("rpa", source=other),
        make_run("rpa", overrides=("lr=0.5",)),
        replace(make_run("rpa"), target=other),
    ]
    assert not set(final) & {folder for run in changed for folder in run.stage_folders}


def test_a_shared_first_stage_gives_the_weights_of_a_run_alone(make_run):
    make_run("rpa", "shared", alignment=None).train("test")
    assert same_tensors(*(make_run("rpa", folder).train("test").state_dict() for folder in ("shared", "alone")))


def test_a_truncated_checkpoint_is_named(make_run):
    run = make_run("rpa", adapt=False)
    run.train("test")
    (path,) = run.checkpoints
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DaodError, match=r"checkpoint\.safetensors: is not a whole"):
        run.train("test")


def test_a_checkpoint_that_lacks_a_techniques_state_is_refused_by_key(make_run):
    run = make_run("teacher")
    run.train("test", last_stage=0)
    path = run.checkpoints[0]
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {
        name: tensor.clone() for name, tensor in load_file(path).items() if name != "techniques.ema.rule.updates"
    }
    save_file(tensors, path, metadata)
    with pytest.raises(DaodError, match=r"checkpoint\.safetensors: lacks techniques\.ema\.rule\.updates"):
        run.train("test")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(("name", "changes"), [("rpa", {"pseudo_labels": PseudoLabels(refresh=1)}), ("teacher", {})])
def test_a_bad_step_changes_nothing_and_several_stop_the_run(name, changes, optimizer, last_stage, capsys):
    trainer = last_stage(name, steps=20, overrides=(f"optimizer={optimizer}",), **changes)
    first = trainer.next_step
    take_step(trainer, first)
    before = copy.deepcopy(trainer.detector.state_dict() | trainer.training_state())
    trainer.techniques["supervised"].losses = lambda step: {"box": step.source.levels[0].sum() * torch.inf}
    for number in range(first + 1, first + MAX_BAD_STEPS):
        take_step(trainer, number)
    trainer.monitor.report()
    assert capsys.readouterr().err.count("Skipped a step") == MAX_BAD_STEPS - 1
    assert same_tensors(trainer.detector.state_dict() | trainer.training_state(), before)
    take_step(trainer, first + MAX_BAD_STEPS)
    with pytest.raises(DaodError, match=r"the loss 'box' is not finite .*source/images/\d+\.png"):
        trainer.monitor.report()


@pytest.mark.parametrize("max_norm", [0.01, 1e6])
def test_a_step_is_torchs_clipping_and_its_plain_optimiser(max_norm, last_stage):
    overrides = ("optimizer=sgd", f"max_norm={max_norm}", "warm_up=0", "decay=none", "lr=0.1", "lr_factors=[]")
    trainer, twin = (last_stage("rpa", adapt=False, overrides=overrides) for _ in range(2))
    optimizer = torch.optim.SGD(twin.detector.parameters(), 0.1, momentum=0.9, weight_decay=1e-4, foreach=False)
    for number in range(2):
        take_step(trainer, number)
        sum(losses_of(twin, number, first_batch(twin, number, target=False)).values()).backward()
        torch.nn.utils.clip_grad_norm_(twin.detector.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(trainer.detector.state_dict(), twin.detector.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_learning_rate_drops_as_in_rpa_and_warms_up_as_in_dapro():
    rpa = Solver(optimizer="sgd", lr=1, weight_decay=0, decay="step")
    dapro = Solver(optimizer="sgd", lr=1, weight_decay=0, warm_up=0.2)
    assert [rpa.schedule_factor(step, 80_000) for step in (0, 49_999, 50_000)] == [1, 1, 0.1]
    factors = [dapro.schedule_factor(step, 25_000) for step in (0, 2500, 5000, 24_999)]
    assert factors == pytest.approx([0.001, 0.5005, 1, 1])
