"""What a step must do to run well on a GPU, shown without one.

Tensors on the meta device have shapes and no values. So a step that read a value back to the host, or made a shape from
one, would raise here.
"""

import contextlib
import functools
import json
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.networks import random_convnext, saved
from daod.data import open_dataset
from daod.detector.faster_rcnn import FasterRcnn
from daod.methods import baselines, named_method
from daod.runtime.device import Machine
from daod.techniques.prototypes import Prototypes
from daod.techniques.region_store import RegionStore, StoredRegions
from daod.techniques.rpn_self_training import RpnSelfTraining
from daod.training.run import Run
from daod.training.stage import Technique, TechniqueSettings
from daod.training.trainer import Trainer
from tests.kernel_checks import needs_triton
from tests.launches import launching_through, recorded
from tests.steps import losses_of

BUDGETS = json.loads(Path(__file__).with_name("operator_budgets.json").read_text())
"""The most operator calls in a step of each stage in float32: all but views, and each Triton launch."""
STAGES = [tuple(name.split(": ")) for name in BUDGETS]
OTHER_ROWS = {
    "RPA as published": Prototypes(),
    "soft labels": Prototypes(target_labels="soft", grad_cam="soft"),
    "Grad-CAM everywhere": Prototypes(target_labels="hard", grad_cam="all"),
    "RPN self-training": RpnSelfTraining(boxes=True),
}
COMPARED = {
    "da-faster": baselines.DaFaster(),
    "swda": baselines.Swda(),
    "adaptive-teacher": baselines.AdaptiveTeacher(),
    "mic": baselines.Mic(),
    "aldi++": baselines.Aldi(),
    "pyramid-rpa": baselines.PyramidRpa(),
}
ALL_STAGES = [*STAGES, *((name, None) for name in COMPARED)]


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator.namespace not in ("prim", "profiler"):
            self.counts[str(operator)] += 1
        return operator(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    """What a CUDA graph would hold: each call, with its constants and the memory of each of its tensors."""

    def __init__(self, batch):
        super().__init__()
        self.calls = []
        self.tensors = []  # While they live, no other tensor takes their address.
        self.own_memory = {}
        self.own(batch)

    def own(self, tensors):
        """The batch, and whatever the passes make, is known by its number. Other memory is known by its address."""
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor):
                self.tensors.append(tensor)
                self.own_memory.setdefault(tensor.untyped_storage()._cdata, len(self.own_memory))

    def place(self, tensor):
        if tensor.is_cpu:
            assert tensor.dim() == 0, "a graph cannot copy from the host"
            return tensor.item()
        self.tensors.append(tensor)
        address = tensor.untyped_storage()._cdata
        return self.own_memory.get(address, address), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()

    def add(self, *call, **options):
        self.calls.append(tree_map_only(torch.Tensor, self.place, (call, options)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        on_device = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves((args, result)))
        if on_device and not operator.is_view:
            self.add(operator, *args, **kwargs or {})
            if not operator._schema.is_mutable:
                self.own(result)
        return result


@dataclass(frozen=True)
class Rising(TechniqueSettings):
    """Has a weight that a graph would not follow."""

    in_a_tensor: bool

    def build(self, context):
        return RisingWeight(context)


class RisingWeight(Technique):
    def begin(self, number):
        in_a_tensor = self.context.stage.techniques[-1].in_a_tensor
        self.weight = torch.full((), number, device="meta") if in_a_tensor else number

    def losses(self, step):
        return {"rising": self.weight * step.source.rpn.objectness.mean()}


@pytest.fixture(scope="module")
def atto_weights(tmp_path_factory):
    """As many blocks as ConvNeXt-Atto has, which is what decides the number of calls."""
    return saved(random_convnext(8, (2, 2, 6, 2)), tmp_path_factory.mktemp("atto") / "atto.safetensors")


@pytest.fixture
def stage_of(weights, atto_weights, shapes, tmp_path):
    def make(name, stage=None, batch_size=2, **changes):
        file = weights["dapro"] if "dapro" in name else weights["rpa"] if name.startswith("rpa") else atto_weights
        source = open_dataset(shapes["source"])
        method = (COMPARED.get(name) or named_method(name)).for_source(source)
        method = replace(
            method, scale="demo", steps=40, weights=file, overrides=(f"batch_size={batch_size}",), **changes
        )
        recipe = method.recipe(source.classes)
        machine = Machine(device="cpu", precision="float32")
        run = Run(recipe=recipe, source=source, target=source, seed=0, folder=tmp_path, machine=machine, weights=file)
        return run, [one.name for one in recipe.stages].index(stage) if stage else len(recipe.stages) - 1

    return make


def second_batch(run, index, *, padded):
    """The number and the batch of the stage's second step. No rare work, such as labelling, comes before that one."""
    trainer = run.trainer(run.start(), index)
    number = trainer.next_step + 1
    with trainer.context.loading([number], **trainer.domains) as batches:
        (batch,) = batches
    images = {name: getattr(batch, name) for name in ("source", "target", "plain_target")}
    return number, batch._replace(**{name: some._replace(padded=padded) for name, some in images.items() if some})


def without_stored_regions(patch, device):
    @functools.cache
    def regions(capacity):
        embeddings = torch.empty(capacity, 64, dtype=torch.float16, device=device)
        return StoredRegions(embeddings, torch.empty(capacity, dtype=torch.long, device=device))

    patch.setattr(RegionStore, "fill", lambda *args: None)
    patch.setattr(RegionStore, "get", lambda store, crop: regions(store.capacity))


@contextlib.contextmanager
def on_the_meta_device(run, index, *, padded):
    """A trainer with the Triton back end, the number of its second step, and that step's batch."""
    number, batch = second_batch(run, index, padded=padded)
    with pytest.MonkeyPatch.context() as patch:
        without_stored_regions(patch, "meta")
        optimizer = sys.modules["torch.optim.optimizer"]
        patch.setattr(optimizer, "_get_fused_kernels_supported_devices", lambda: ["meta"])
        trainer = run.trainer(FasterRcnn(run.recipe.detector, "triton").to("meta"), index)
        if labels := trainer.context.techniques.get("pseudo_labels"):
            labels.period = 100
        yield trainer, number, tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), batch)


def calls_in_a_step(run, index, *, padded=False):
    """Of a whole step, optimiser included."""
    with on_the_meta_device(run, index, padded=padded) as (trainer, number, batch), recorded() as launches:
        trainer.step(number, [batch])  # which makes the anchors and the optimiser's state
        launches.clear()
        with OperatorCalls() as calls:
            trainer.step(number, [batch])
    assert launches
    assert any("_fused_" in name for name in calls.counts)
    return calls.counts.total() + len(launches)


def recordings_of_two_steps(run, index):
    """Of an early step and of the last one. As on a GPU, one step has gone before them."""
    recordings = []

    def record(batch):
        recordings.append(recording := Recording(batch))
        with recording, launching_through(recording.add):
            return trainer._both_passes(batch)

    with on_the_meta_device(run, index, padded=True) as (trainer, number, batch):
        trainer.graphs = record
        for step in (number, number + 1, trainer.context.schedule.steps.stop - 1):
            trainer.step(step, [batch])
    return [recording.calls for recording in recordings[1:]]


@needs_triton
@pytest.mark.parametrize(("name", "stage"), STAGES)
def test_a_step_reads_nothing_back_and_keeps_to_its_budget_at_any_batch_size(name, stage, stage_of):
    few, many = (calls_in_a_step(*stage_of(name, stage, batch_size), padded=True) for batch_size in (2, 4))
    assert few == many <= BUDGETS[f"{name}: {stage}"]


@needs_triton
@pytest.mark.parametrize("row", OTHER_ROWS)
def test_the_other_rows_of_rpa_read_nothing_back(row, stage_of):
    assert calls_in_a_step(*stage_of("rpa", "alignment", alignment=OTHER_ROWS[row])) < 2000


@needs_triton
@pytest.mark.parametrize(("name", "stage"), ALL_STAGES)
def test_every_step_makes_the_same_calls_on_the_same_memory_so_a_graph_can_replay_it(name, stage, stage_of):
    early, last = recordings_of_two_steps(*stage_of(name, stage))
    assert len(early) > 50
    assert early == last


@needs_triton
@pytest.mark.parametrize("row", OTHER_ROWS)
def test_a_graph_can_replay_the_other_rows_of_rpa(row, stage_of):
    early, last = recordings_of_two_steps(*stage_of("rpa", alignment=OTHER_ROWS[row]))
    assert early == last


@needs_triton
@pytest.mark.parametrize("in_a_tensor", [False, True])
def test_the_recordings_differ_if_a_weight_is_not_updated_in_place(in_a_tensor, stage_of):
    early, last = recordings_of_two_steps(*stage_of("source-only", extra_techniques=(Rising(in_a_tensor),)))
    assert sum(first != second for first, second in zip(early, last, strict=True)) == 2  # once in each pass


def losses_and_gradients(trainer, number, batch):
    losses = losses_of(trainer, number, batch)
    trained = [parameter for parameter in trainer.objective.parameters() if parameter.requires_grad]
    return losses, torch.autograd.grad(sum(losses.values()), trained, materialize_grads=True)


@pytest.mark.parametrize(("name", "stage"), ALL_STAGES)
@pytest.mark.slow
def test_a_step_compiles_into_one_graph_with_the_same_losses_and_gradients(name, stage, stage_of):
    run, index = stage_of(name, stage)
    number, batch = second_batch(run, index, padded=True)
    trainer = run.trainer(run.start(), index)
    eager_losses, eager_gradients = losses_and_gradients(trainer, number, batch)
    torch._dynamo.reset()
    trainer.objective.compile(fullgraph=True, dynamic=False, backend="aot_eager")
    losses, gradients = losses_and_gradients(trainer, number, batch)
    torch.testing.assert_close(losses, eager_losses)
    torch.testing.assert_close(gradients, eager_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_canvas_is_compiled_once_with_or_without_padding(stage_of, monkeypatch):
    run, index = stage_of("teacher", "teacher")
    number, batch = second_batch(run, index, padded=False)
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    trainer = Trainer(run.trainer(run.start(), index).context, compiled=True)
    for same_canvas in (batch, second_batch(run, index, padded=True)[1]):
        trainer.step(number, [same_canvas])
    assert counter.frame_count == 1
