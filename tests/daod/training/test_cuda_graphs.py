"""A replayed step is the step that Python would have run."""

from dataclasses import dataclass, replace
from unittest.mock import Mock

import pytest
import torch

from daod.data import open_dataset
from daod.methods import DaPro, Rpa, Teacher, baselines
from daod.runtime.device import Machine
from daod.techniques.distillation import Distillation
from daod.techniques.prototypes import Prototypes
from daod.training.run import Run
from daod.training.stage import Technique, TechniqueSettings
from tests.kernel_checks import needs_a_gpu

STEPS = 24
# Each method, and the network that it trains.
METHODS = {
    "teacher": (Teacher(distillation=Distillation(threshold=0.1)), "teacher"),
    "mic": (baselines.Mic(), "teacher"),
    "adaptive teacher": (baselines.AdaptiveTeacher(), "teacher"),
    "rpa": (Rpa(), "rpa"),
    "rpa fused": (Rpa(alignment=Prototypes(fused=True)), "rpa"),
    "dapro": (DaPro(), "dapro"),
}


@dataclass(frozen=True)
class Counting(TechniqueSettings):
    def build(self, context):
        return StepNumberAsLoss(context)


class StepNumberAsLoss(Technique):
    def begin(self, number):
        self.number = number

    def losses(self, step):
        return {"number": step.source.rpn.objectness.mean() * 0 + 100 * self.number}


@dataclass(frozen=True)
class Waiting(TechniqueSettings):
    replayable = True

    def build(self, context):
        return ReadsAValue(context)


class ReadsAValue(Technique):
    def losses(self, step):
        return {"read": step.source.rpn.objectness.mean() * 0 + step.truth.valid.sum().item()}


@pytest.fixture
def losses_by_stage(weights, shapes, tmp_path):
    """Each step's total loss, and the number of graphs, in each stage of a run on the GPU."""

    def train(method, network, *, cuda_graphs, batches=1):
        source = open_dataset(shapes["source"])
        # With so low a rate, the rounding of one step does not grow in those after it.
        method = replace(method.for_source(source), scale="demo", steps=STEPS, overrides=("lr=1e-7",))
        run = Run(
            recipe=replace(method, weights=weights[network]).recipe(source.classes),
            source=source,
            target=open_dataset(shapes["target"]),
            seed=0,
            folder=tmp_path / str(cuda_graphs),
            machine=Machine(device="cuda", precision="float32", cuda_graphs=cuda_graphs, workers=1),
            weights=weights[network],
            batches_per_step=batches,
        )
        detector, stages = run.start(), []
        for index in range(len(run.recipe.stages)):
            trainer = run.trainer(detector, index)
            graphs = trainer.graphs
            trainer.monitor.record = Mock(wraps=trainer.monitor.record)
            for _ in trainer.run("test"):
                pass
            norms = torch.stack([call.args[-1] for call in trainer.monitor.record.call_args_list])
            stages.append((trainer.monitor.history, norms, len(graphs.recordings) if graphs else 0))
        return stages

    return train


def assert_same_steps(found, wanted):
    for (losses, norms, _), (wanted_losses, wanted_norms, _) in zip(found, wanted, strict=True):
        torch.testing.assert_close(losses, wanted_losses, rtol=0.01, atol=1e-3)
        torch.testing.assert_close(norms, wanted_norms, rtol=0.05, atol=1e-3)


@needs_a_gpu
@pytest.mark.parametrize(("name", "batches"), [*((name, 1) for name in METHODS), ("teacher", 2)])
def test_replayed_steps_have_the_losses_and_gradient_norms_of_plain_ones(name, batches, losses_by_stage):
    replayed, plain = (losses_by_stage(*METHODS[name], cuda_graphs=on, batches=batches) for on in (True, False))
    assert replayed[-1][2] > 0
    assert_same_steps(replayed, plain)


@needs_a_gpu
def test_the_python_of_a_users_technique_runs_in_every_step(losses_by_stage):
    *_, (losses, _, graphs) = losses_by_stage(Teacher(extra_techniques=(Counting(),)), "teacher", cuda_graphs=True)
    assert graphs == 0
    assert (losses / 100).floor().tolist() == list(range(STEPS // 2, STEPS))


@needs_a_gpu
def test_a_step_that_waits_for_the_gpu_goes_on_without_a_graph_and_says_so(losses_by_stage, capsys):
    method = Teacher(extra_techniques=(Waiting(),))
    tried, plain = (losses_by_stage(method, "teacher", cuda_graphs=on) for on in (True, False))
    assert tried[-1][2] == 0
    assert capsys.readouterr().err.count("cannot be recorded as a CUDA graph") == 1
    assert_same_steps(tried, plain)


@pytest.mark.parametrize(
    ("techniques", "cause"), [((), "they need a single GPU"), ((Counting(),), "the technique Counting is not marked")]
)
def test_a_stage_that_cannot_have_graphs_says_why(techniques, cause, make_run, capsys):
    run = replace(make_run("teacher", extra_techniques=techniques), machine=Machine(cuda_graphs=True))
    assert run.trainer(run.start(), 1).graphs is None
    assert f"Stage 'teacher' runs without CUDA graphs, since {cause}" in capsys.readouterr().err


def test_a_users_subclass_is_replayable_only_if_it_says_so():
    class Changed(Distillation):
        pass

    assert (Distillation.replayable, Changed.replayable, Waiting.replayable) == (True, False, True)
