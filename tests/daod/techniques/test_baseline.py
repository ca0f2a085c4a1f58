import copy

import pytest
import torch

from daod.techniques.adversarial import Discriminator
from daod.techniques.style import adain, histogram_table, statistics
from daod.training.stage import Step
from tests.kernel_checks import assert_near, wide


def test_adain_gives_the_styles_statistics_and_no_gradient_to_them():
    content, style = (torch.randn(1, 3, 6, 7) * 3 + 1).requires_grad_(), torch.rand(1, 3, 4, 9, requires_grad=True)
    styled = adain(content, statistics(content), statistics(style))
    torch.testing.assert_close(torch.std_mean(styled, (2, 3)), torch.std_mean(style, (2, 3)), atol=1e-4, rtol=0)
    styled.sum().backward()
    assert style.grad is None
    torch.testing.assert_close(content.grad[..., 0, 0], style.std((2, 3)) / content.std((2, 3)), atol=1e-4, rtol=0)


def test_histograms_worked_example():
    image, reference = (
        torch.tensor(row, dtype=torch.uint8).expand(3, 1, -1) for row in ([200, 0, 9, 9], [120, 100, 110, 110] * 2)
    )
    assert histogram_table(image, reference)[0, [0, 9, 200]].tolist() == [100, 110, 120]


def test_the_source_takes_the_targets_look_and_the_target_stays(last_stage):
    trainer = last_stage("rpa", alignment=None)
    step, plain = Step(trainer.context, 0), Step(trainer.context, 0)
    for technique in trainer.techniques.values():
        technique.begin(0)
        technique.prepare(step)
    assert step.source.images[0].float().mean() == pytest.approx(step.target.images[0].float().mean(), abs=1)
    assert_near(step.source.maps["pool2"].mean((2, 3)), wide(step.target.maps["pool2"].mean((2, 3))), 1e-4)
    assert torch.equal(step.target.levels[0], plain.target.levels[0])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("rpa", {"alignment": None, "adversarial_weight": 0.03}),
        ("rpa", {"patch_discriminators": True, "adversarial_weight": 0.03}),
        ("dapro", {"prompts": None, "discriminator": Discriminator("top", "normalised pixel", 0.03)}),
    ],
)
def test_eq_1_and_3_in_float64_with_the_backbones_gradient_reversed(name, changes, last_stage):
    trainer = last_stage(name, **changes)
    technique, step = trainer.techniques["Adversarial"], Step(trainer.context, 3)
    technique.eval()  # no dropout
    found, wanted, maps, networks = (
        sum(technique.losses(step).values()),
        0,
        [],
        copy.deepcopy(technique.networks).double(),
    )
    for one in technique.settings.discriminators:
        maps += [step.source.maps[one.map], step.target.maps[one.map]]
        source, target = (networks[one.map](features.double()).sigmoid() for features in maps[-2:])
        squared = source.square().mean() + (1 - target).square().mean()
        wanted += (
            technique.settings.weight
            * one.weight
            * (squared if "pixel" in one.design else -(1 - source).log().mean() - target.log().mean())
        )
    assert_near(found, wanted, 1e-5)
    ours = torch.autograd.grad(found, [maps[-1], next(technique.parameters())])
    theirs = torch.autograd.grad(wanted, [maps[-1], next(networks.parameters())])
    for grad, reference, sign in zip(ours, theirs, (-1, 1), strict=True):
        assert_near(grad / reference.norm(), sign * wide(reference) / reference.norm(), 1e-2)


def test_eq_7_the_objective_is_the_sum_of_its_weighted_terms(last_stage):
    trainer = last_stage("rpa")
    number = trainer.context.stage.steps.start
    for technique in trainer.techniques.values():
        technique.begin(number)
    losses = trainer(number)
    assert {name.partition("_")[0] for name in losses} == {"rpn", "class", "box", "adversarial", "alignment"}
    trainer.step(number)
    assert trainer.monitor.history[0].item() == pytest.approx(sum(losses.values()).item())
