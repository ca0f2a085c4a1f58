import copy

import pytest
import torch

from daod.detector.outputs import Depth
from daod.techniques.adain import adain, statistics
from daod.techniques.adversarial import Discriminator
from tests.kernel_checks import assert_near, wide
from tests.steps import first_batch, seen_step, take_step


def test_adain_gives_the_styles_statistics_and_no_gradient_to_them():
    content, style = (torch.randn(1, 3, 6, 7) * 3 + 1).requires_grad_(), torch.rand(1, 3, 4, 9, requires_grad=True)
    styled = adain(content, statistics(content, None), statistics(style, None))
    torch.testing.assert_close(torch.std_mean(styled, (2, 3)), torch.std_mean(style, (2, 3)), atol=1e-4, rtol=0)
    styled.sum().backward()
    assert style.grad is None
    torch.testing.assert_close(content.grad[..., 0, 0], style.std((2, 3)) / content.std((2, 3)), atol=1e-4, rtol=0)


def test_the_source_takes_the_targets_look_and_the_target_stays(last_stage):
    trainer = last_stage("rpa", alignment=None)
    batch = first_batch(trainer, 0)
    step, _ = seen_step(trainer, batch, 0)
    assert step.source.images.pixels.mean() == pytest.approx(batch.target.pixels.float().mean(), abs=1)
    assert_near(step.source.maps["pool2"].mean((2, 3)), wide(step.target.maps["pool2"].mean((2, 3))), 1e-4)
    assert_near(step.target.levels[0], wide(trainer.detector(batch.target, Depth.MAPS).levels[0]), 1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("rpa", {"alignment": None, "adversarial_weight": 0.03}),
        ("rpa", {"patch_discriminators": True, "adversarial_weight": 0.03}),
        ("dapro", {"prompts": None, "discriminator": Discriminator("top", "normalised pixel", 0.03)}),
    ],
)
def test_eq_1_and_3_match_float64_with_the_backbones_gradient_reversed(name, changes, last_stage):
    trainer = last_stage(name, **changes)
    technique = trainer.techniques["adversarial"].eval()  # no dropout
    step, _ = seen_step(trainer, first_batch(trainer))
    found = sum(technique.losses(step).values())

    networks = copy.deepcopy(technique.networks).double()
    wanted = 0
    for one in technique.settings.discriminators:
        source, target = (
            networks[one.map](domain.maps[one.map].double()).sigmoid() for domain in (step.source, step.target)
        )
        squared = source.square().mean() + (1 - target).square().mean()
        logarithmic = -(1 - source).log().mean() - target.log().mean()
        wanted += technique.settings.weight * one.weight * (squared if "pixel" in one.design else logarithmic)
    assert_near(found, wanted, 1e-5)
    ours = torch.autograd.grad(found, [step.target.levels[0], next(technique.parameters())])
    theirs = torch.autograd.grad(wanted, [step.target.levels[0], next(networks.parameters())])
    for grad, reference, sign in zip(ours, theirs, (-1, 1), strict=True):
        assert_near(grad / reference.norm(), sign * wide(reference) / reference.norm(), 1e-2)


def test_eq_7_the_objective_is_the_sum_of_its_weighted_terms(last_stage):
    trainer = last_stage("rpa")
    _, losses = seen_step(trainer, first_batch(trainer))
    assert {name.partition("_")[0] for name in losses} == {"rpn", "class", "box", "adversarial", "alignment"}
    take_step(trainer, trainer.next_step)
    trainer.monitor.report()
    assert trainer.monitor.history[0].item() == pytest.approx(sum(losses.values()).item())
