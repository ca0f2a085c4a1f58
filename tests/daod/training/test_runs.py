import copy
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from daod.data import open_dataset
from daod.errors import DaodError
from daod.techniques.distillation import Distilled
from daod.techniques.prototypes import Prototypes
from daod.techniques.pseudo_labels import PseudoLabels
from daod.training.loop import MAX_BAD_STEPS, Trainer
from tests.kernel_checks import assert_near, needs_triton, wide


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@needs_triton
@pytest.mark.parametrize(
    ("name", "stage", "changes"),
    [
        ("rpa", 1, {}),
        ("rpa", 1, {"alignment": Prototypes(fused=True)}),
        ("dapro", 1, {}),
        ("dapro", 2, {}),
        ("teacher", 1, {"distilled": Distilled(threshold=0)}),
    ],
    ids=["rpa", "rpa fused", "dapro adversarial", "dapro prompts", "teacher"],
)
def test_a_step_through_triton_gives_the_losses_and_gradients_of_pytorch(name, stage, changes, make_run):
    found = {}
    for kernels in ("torch", "triton"):
        run = make_run(name, steps=3, kernels=kernels, **changes)  # one folder, so that both read the same embeddings
        few = replace(run.recipe.detector.rpn, test_proposals=(50, 3)), replace(run.recipe.detector.head, samples=4)
        run = replace(run, recipe=replace(run.recipe, detector=replace(run.recipe.detector, rpn=few[0], head=few[1])))
        with ThreadPoolExecutor(1) as pool:
            trainer = run.trainer(run.start(), stage, pool).train()
            propose = trainer.detector.rpn.propose

            def with_a_sure_match(*args, trainer=trainer, propose=propose):
                """An untrained RPN finds no object, which would leave the alignment without foreground."""
                (example,) = trainer.context.source.examples(trainer.next_step, [], trainer.detector.device)[:1]
                return [torch.cat([example.objects.boxes[:1], some]) for some in propose(*args)]

            trainer.detector.rpn.propose = with_a_sure_match
            for technique in trainer.techniques.values():
                technique.begin(trainer.next_step)
            losses = trainer(trainer.next_step)
        sum(losses.values()).backward()
        assert all(loss for term, loss in losses.items() if not term.startswith("distilled"))
        found[kernels] = losses | {key: p.grad for key, p in trainer.named_parameters() if p.grad is not None}
    assert found["torch"].keys() == found["triton"].keys()
    for key, wanted in found["torch"].items():
        assert_near(found["triton"][key], wide(wanted), 1e-3)


@pytest.mark.parametrize("name", ["rpa", "dapro", "teacher"])
def test_t4_stopping_after_every_step_changes_no_bit(name, make_run, monkeypatch):
    changes = {"pseudo_labels": PseudoLabels(refresh=0.5)} if name == "rpa" else {}
    unbroken, real, steps = make_run(name, "unbroken", **changes).train("test"), Trainer.step, []

    def interrupted(trainer, number):
        real(trainer, number)
        steps.append(number)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "step", interrupted)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            make_run(name, **changes).train("test")
    assert same(make_run(name, **changes).train("test").state_dict(), unbroken.state_dict())
    assert len(steps) == 6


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
        replace(make_run("rpa"), target=other),
    ]
    assert not set(final) & {folder for run in changed for folder in run.stage_folders}


def test_a_shared_first_stage_gives_the_weights_of_a_run_alone(make_run):
    make_run("rpa", "shared", alignment=None).train("test")
    assert same(*(make_run("rpa", folder).train("test").state_dict() for folder in ("shared", "alone")))


def test_a_truncated_checkpoint_is_named(make_run):
    run = make_run("rpa", adapt=False)
    run.train("test")
    (path,) = run.checkpoints
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DaodError, match=r"checkpoint\.safetensors: is not a whole"):
        run.train("test")


@pytest.mark.parametrize(("name", "changes"), [("rpa", {"pseudo_labels": PseudoLabels(refresh=1)}), ("teacher", {})])
def test_t8_a_bad_step_changes_nothing_and_several_stop_the_run(name, changes, make_run):
    run = make_run(name, steps=20, **changes)
    with ThreadPoolExecutor(1) as pool:
        trainer = run.trainer(run.start(), 1, pool).train()
        trainer.step(first := trainer.next_step)
        before = copy.deepcopy(trainer.state_dict() | trainer.training_state())
        trainer.techniques["Supervised"].losses = lambda step: {"box": step.source.levels[0].sum() * torch.inf}
        for number in range(first + 1, first + MAX_BAD_STEPS):
            trainer.step(number)
        assert same(trainer.state_dict() | trainer.training_state(), before)
        with pytest.raises(DaodError, match=r"the loss 'box' is not finite .*source/images/\d+\.png"):
            trainer.step(first + MAX_BAD_STEPS)
