"""The plain forms that the benchmarks time compute what we compute."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.step_cases import Case, Shape
from daod.detector.faster_rcnn import Pass
from daod.training.stage import seed_torch


@pytest.fixture
def case(tiny_vgg, tiny_clip, tmp_path):
    with ThreadPoolExecutor(1) as pool:

        def make(name, regions=24, proposals=12):
            shape = Shape(
                short_side=192, batch=1 if name == "rpa" else 2, regions=regions, proposals=proposals, dropout=0
            )
            made = Case(name, tiny_vgg if name == "rpa" else tiny_clip, shape, tmp_path, pool)
            for layer in (*made.trainer.modules(), *made.plain.modules()):
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = 0
            return made

        yield make


@pytest.mark.parametrize("name", ["rpa", "dapro", "prompts"])
def test_the_losses_are_equal(name, case):
    """Both draw alike from one seed. Prompt tuning draws in another order, so there every region is taken."""
    made = case(name, *((200, 12) if name == "prompts" else ()))
    for technique in made.trainer.techniques.values():
        technique.begin(made.number)
    ours = made.trainer(made.number)
    seed_torch(0, made.number)
    plain = made.plain_losses()
    assert all(ours.values())
    found, wanted = ({term: loss.item() for term, loss in losses.items()} for losses in (ours, plain))
    assert found == pytest.approx(wanted, rel=2e-3 if name == "prompts" else 1e-4)  # stored embeddings are float16


@pytest.mark.parametrize("name", ["rpa", "dapro"])
@torch.no_grad()
def test_the_detections_are_equal(name, case):
    made = case(name)
    images = made.inputs()[0][:1]
    (found,) = Pass(made.trainer.detector.eval(), images).detections()
    (boxes,), (scores,), (labels,) = made.plain.eval().detect(images)
    assert len(scores) > 5
    torch.testing.assert_close(found.scores, scores, atol=1e-4, rtol=0)
    assert all(
        ((found.boxes - box).abs().amax(1) < 0.01)[found.labels == label - 1].any()
        for box, label in zip(boxes[:20], labels, strict=False)
    )
