"""What a step must do to run well on a GPU, shown without one.

Tensors on the meta device have shapes and no values. So a step that read a value back to the host, or made a shape from
one, would raise here.
"""

import functools
import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.networks import random_convnext, saved
from daod.data import open_dataset
from daod.detector.faster_rcnn import FasterRcnn
from daod.methods import named_method
from daod.runtime.device import Machine
from daod.techniques.prototypes import Prototypes
from daod.techniques.region_store import RegionStore, StoredRegions
from daod.techniques.rpn_self_training import RpnSelfTraining
from daod.training.run import Run
from daod.training.trainer import Trainer
from tests.kernel_checks import needs_triton
from tests.launches import recorded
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


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator.namespace not in ("prim", "profiler"):
            self.counts[str(operator)] += 1
        return operator(*args, **kwargs or {})


@pytest.fixture(scope="module")
def atto_weights(tmp_path_factory):
    """As many blocks as ConvNeXt-Atto has, which is what decides the number of calls."""
    return saved(random_convnext(8, (2, 2, 6, 2)), tmp_path_factory.mktemp("atto") / "atto.safetensors")


@pytest.fixture
def stage_of(weights, atto_weights, shapes, tmp_path):
    def make(name, stage, batch_size=2, **changes):
        file = weights["dapro"] if "dapro" in name else weights["rpa"] if name.startswith("rpa") else atto_weights
        source = open_dataset(shapes["source"])
        method = named_method(name).for_source(source)
        method = replace(
            method, scale="demo", steps=40, weights=file, overrides=(f"batch_size={batch_size}",), **changes
        )
        recipe = method.recipe(source.classes)
        machine = Machine(device="cpu", precision="float32")
        run = Run(recipe=recipe, source=source, target=source, seed=0, folder=tmp_path, machine=machine, weights=file)
        return run, [one.name for one in recipe.stages].index(stage)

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


def calls_in_a_step(run, index, *, padded=False):
    """Of a whole step on the meta device, optimiser included, through the Triton back end."""
    number, batch = second_batch(run, index, padded=padded)
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), batch)
    with pytest.MonkeyPatch.context() as patch, recorded() as launches:
        without_stored_regions(patch, "meta")
        optimizer = sys.modules["torch.optim.optimizer"]
        patch.setattr(optimizer, "_get_fused_kernels_supported_devices", lambda: ["meta"])
        trainer = run.trainer(FasterRcnn(run.recipe.detector, "triton").to("meta"), index)
        if labels := trainer.context.techniques.get("pseudo_labels"):
            labels.period = 100
        trainer.step(number, [batch])  # which makes the anchors and the optimiser's state
        launches.clear()
        with OperatorCalls() as calls:
            trainer.step(number, [batch])
    assert launches
    assert any("_fused_" in name for name in calls.counts)
    return calls.counts.total() + len(launches)


@needs_triton
@pytest.mark.parametrize(("name", "stage"), STAGES)
def test_a_step_reads_nothing_back_and_keeps_to_its_budget_at_any_batch_size(name, stage, stage_of):
    few, many = (calls_in_a_step(*stage_of(name, stage, batch_size), padded=True) for batch_size in (2, 4))
    assert few == many <= BUDGETS[f"{name}: {stage}"]


@needs_triton
@pytest.mark.parametrize("row", OTHER_ROWS)
def test_the_other_rows_of_rpa_read_nothing_back(row, stage_of):
    assert calls_in_a_step(*stage_of("rpa", "alignment", alignment=OTHER_ROWS[row])) < 2000


@pytest.mark.parametrize(("name", "stage"), STAGES)
def test_the_forward_pass_and_the_losses_compile_into_one_graph(name, stage, stage_of):
    run, index = stage_of(name, stage)
    number, batch = second_batch(run, index, padded=True)
    trainer = run.trainer(run.start(), index)
    eager = losses_of(trainer, number, batch)
    torch._dynamo.reset()
    trainer.objective.compile(fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(losses_of(trainer, number, batch), eager)


def test_a_canvas_is_compiled_once_with_or_without_padding(stage_of, monkeypatch):
    run, index = stage_of("teacher", "teacher")
    number, batch = second_batch(run, index, padded=False)
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    trainer = Trainer(run.trainer(run.start(), index).context, compiled=True)
    for same_canvas in (batch, second_batch(run, index, padded=True)[1]):
        trainer.step(number, [same_canvas])
    assert counter.frame_count == 1
