"""The plain forms that the benchmarks time compute what we compute."""

import pytest
import torch

from benchmarks.step_cases import CASES, make_plain, make_trainer
from daod.data import open_dataset
from daod.detector.structures import full_canvas
from daod.runtime.device import Machine
from daod.training.stage import seed_torch
from tests.steps import first_batch, losses_of

SIZES = {
    "teacher": ["zooms=1", "crop=null", "channels=16", "threshold=0.2", "batch_size=2"],
    "source-only": ["zooms=1", "crop=null", "channels=16", "batch_size=2"],
    "rpa": ["anchor_sizes=32,64,96", "dropout=0"],
    "dapro": ["zooms=1"],
    "prompts": ["train_proposals=6000,12"],
}


@pytest.fixture
def case(networks, shapes, tmp_path, draws_in_order):
    """At `paper` scale, apart from the sizes."""

    def make(name):
        network = networks[CASES[name].network]
        overrides = ("short_side=192", "samples=24", "test_proposals=6000,12", *SIZES[name])
        machine = Machine(device="cpu", precision="float32")
        images = open_dataset(shapes["source"])
        trainer = make_trainer(name, network, images, tmp_path, machine, scale="paper", overrides=overrides, steps=40)
        plain = make_plain(name, trainer, network)
        for layer in (*trainer.objective.modules(), *plain.modules()):
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0
        return trainer, plain

    return make


def as_lists(batch):
    """Our batch as the plain forms take it."""
    lists = {
        name: list(images.pixels) for name in ("source", "target", "plain_target") if (images := getattr(batch, name))
    }
    for name in ("truth", "target_truth"):
        if targets := getattr(batch, name):
            rows = zip(targets.boxes, targets.labels, targets.valid, strict=True)
            lists[name] = [{"boxes": boxes[valid], "labels": labels[valid] + 1} for boxes, labels, valid in rows]
    return lists


@pytest.mark.parametrize("name", CASES)
def test_the_losses_are_equal(name, case):
    """The plain form gets the images after our augmentation, which has tests of its own."""
    trainer, plain = case(name)
    number = trainer.next_step
    batch = first_batch(trainer, target=trainer.context.stage.uses_target)
    for technique in trainer.techniques.values():
        technique.begin(number)
    if name == "teacher":  # A student that equals its teacher would have no box to correct.
        trainer.detector.head.regressor.bias.data += 0.1
        plain.student.predictor.bbox_pred.bias.data += 0.1
    ours = losses_of(trainer, number, batch)

    seed_torch(0, number)
    for technique in trainer.techniques.values():
        batch = technique.prepare(batch)
    theirs = plain(as_lists(batch))
    assert all(ours.values())
    found, wanted = ({term: loss.item() for term, loss in losses.items()} for losses in (ours, theirs))
    assert found == pytest.approx(wanted, rel=2e-3 if name == "prompts" else 1e-4)  # stored embeddings are float16


@pytest.mark.parametrize("name", ["teacher", "rpa", "dapro"])
@torch.no_grad()
def test_the_detections_are_equal(name, case):
    trainer, plain = case(name)
    pixels, detector = first_batch(trainer).source.pixels[:1], trainer.detector.eval()
    found = detector.detections(detector(full_canvas(pixels)))
    (boxes,), (scores,), (labels,) = plain.eval().detect(list(pixels))
    assert len(scores) > 5
    torch.testing.assert_close(found.scores[found.valid], scores, atol=1e-4, rtol=0)
    for box, label in zip(boxes[:20], labels, strict=False):
        assert ((found.boxes - box).abs().amax(2) < 0.01)[found.valid & (found.labels == label - 1)].any()
