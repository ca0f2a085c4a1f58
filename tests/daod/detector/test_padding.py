"""Padding changes no loss, no gradient and no detection."""

import pytest
import torch
import torch.nn.functional as F

from daod.detector.structures import ImageBatch, Targets, full_canvas
from daod.techniques import prototypes
from daod.techniques.adversarial import Discriminator
from daod.techniques.distillation import Distillation
from daod.techniques.prototypes import Prototypes
from daod.techniques.true_labels import TrueLabels
from tests.steps import first_batch, seen_step

ALIGNED = {"pseudo_labels": TrueLabels(), "overrides": ("anchor_sizes=40,50",)}
STAGES = {
    "teacher": ("teacher", {"distillation": Distillation(threshold=0.2)}),
    "rpa": ("rpa", ALIGNED | {"alignment": Prototypes(start=0)}),
    "rpa, fused": ("rpa", ALIGNED | {"alignment": Prototypes(start=0, fused=True), "patch_discriminators": True}),
    "dapro": ("dapro", {"prompts": None}),
    "dapro as released": ("dapro", {"prompts": None, "discriminator": Discriminator("top", "averaged", 10.0)}),
}


def on_a_larger_canvas(pixels, height, width):
    """The padding is noise, so that any of it that is read shows."""
    canvas = 255 * torch.rand(len(pixels), 3, height, width)
    canvas[:, :, : pixels.shape[2], : pixels.shape[3]] = pixels
    return ImageBatch(canvas, full_canvas(pixels).sizes, padded=True)


def with_more_rows(targets):
    return targets and Targets(*(F.pad(column, (0, 0) * (column.ndim - 2) + (0, 7)) for column in targets))


@pytest.mark.usefixtures("draws_in_order")
@pytest.mark.parametrize("stage", STAGES)
def test_a_larger_canvas_and_more_rows_change_no_loss_or_gradient(stage, last_stage, monkeypatch):
    name, changes = STAGES[stage]
    trainer = last_stage(name, **changes)
    monkeypatch.setattr(prototypes, "HIGH_IOU", prototypes.LOW_IOU)  # so that an untrained RPN has foreground
    for layer in (trainer.detector.rpn.objectness, trainer.detector.rpn.regressor, trainer.detector.head.regressor):
        layer.bias.data += 0.01  # so that the student differs from its teacher
    if name == "teacher":
        trainer.techniques["ema"].teacher().head.classifier.bias[0] += 1
    for layer in trainer.objective.modules():
        layer.p = 0  # of dropout
    for technique in trainer.techniques.values():
        technique.prepare = lambda batch: batch  # augmentation draws for the whole canvas
    batch = first_batch(trainer)
    pixels = {domain: getattr(batch, domain).pixels[:, :, :91, :139] for domain in ("source", "target", "plain_target")}
    bare = batch._replace(**{domain: full_canvas(some) for domain, some in pixels.items()})
    padded = batch._replace(
        **{domain: on_a_larger_canvas(some, 170, 201) for domain, some in pixels.items()},
        truth=with_more_rows(batch.truth),
        target_truth=with_more_rows(batch.target_truth),
    )
    results = []
    for one in (bare, padded):
        _, losses = seen_step(trainer, one)
        trained = {key: parameter for key, parameter in trainer.objective.named_parameters() if parameter.requires_grad}
        gradients = torch.autograd.grad(sum(losses.values()), list(trained.values()))
        results.append((losses, torch.cat([gradient.flatten() for gradient in gradients])))
    (losses, gradient), (padded_losses, padded_gradient) = results
    assert all(losses.values())
    torch.testing.assert_close(padded_losses, losses, rtol=1e-4, atol=1e-6)
    assert (padded_gradient - gradient).norm() < 1e-3 * gradient.norm()


@pytest.mark.parametrize("name", ["teacher", "rpa", "dapro"])
@torch.no_grad()
def test_a_landscape_and_a_portrait_image_in_one_batch_are_detected_as_alone(name, make_run):
    detector = make_run(name, overrides=("head.min_score=0",)).start().eval()
    detector.rpn.objectness.weight *= 30  # spreads the scores, so that their order does not hang on rounding
    images = [255 * torch.rand(1, 3, 75, 133), 255 * torch.rand(1, 3, 141, 58)]
    padded = [on_a_larger_canvas(image, 141, 133) for image in images]
    together = ImageBatch(*(torch.cat([some[column] for some in padded]) for column in range(2)), padded=True)
    outputs = detector(together)
    for row, image in enumerate(images):
        alone = detector(full_canvas(image))
        assert alone.regions.valid.sum() > 5
        for found, wanted in zip(outputs.regions, alone.regions, strict=True):
            if wanted is not None:
                torch.testing.assert_close(found[row], wanted[0], rtol=1e-3, atol=1e-3)
        own, wanted = detector.detections(outputs), detector.detections(alone)
        torch.testing.assert_close(own.scores[row, own.valid[row]], wanted.scores[wanted.valid], rtol=0, atol=1e-4)
