"""The techniques of the published methods that `compare` runs: their values, and the rules of a step."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from daod.data import open_dataset
from daod.detector.losses import SampledRpnLoss
from daod.detector.structures import full_canvas
from daod.errors import DaodError
from daod.methods import Teacher, baselines
from daod.runtime.device import Machine
from daod.techniques import hard_labels
from daod.techniques.adversarial import Discriminator
from daod.techniques.strong_weak import StrongWeak
from daod.training.run import Run
from tests.daod.detector.test_padding import on_a_larger_canvas, with_more_rows
from tests.daod.training.test_gpu_step import calls_in_a_step, second_batch
from tests.kernel_checks import needs_triton
from tests.steps import first_batch, losses_of, seen_step, targets_of

METHODS = {
    "da-faster": baselines.DaFaster(),
    "swda": baselines.Swda(),
    "adaptive-teacher": baselines.AdaptiveTeacher(overrides=("threshold=0.2",)),
    "mic": baselines.Mic(overrides=("threshold=0.2",)),
    "aldi": baselines.Aldi(),
    "rpa": baselines.PyramidRpa(),
}
DESIGNS = {"stride8": "pixel", "stride16": "convolutional", "stride32": "image"}
STRONG_WEAK = StrongWeak(discriminators=tuple(Discriminator(*pair, weight=1) for pair in DESIGNS.items()))
EVERY_TECHNIQUE = baselines.Mic(extra_techniques=(hard_labels.HardLabels(), STRONG_WEAK))
DOMAINS = ("source", "target", "plain_target")


@pytest.fixture
def run_of(weights, shapes, tmp_path):
    def make(method, *overrides):
        source = open_dataset(shapes["source"])
        file = weights["teacher"]
        method = replace(
            method.for_source(source), scale="demo", steps=6, weights=file, overrides=(*method.overrides, *overrides)
        )
        return Run(
            recipe=method.recipe(source.classes),
            source=source,
            target=open_dataset(shapes["target"]),
            seed=0,
            folder=tmp_path,
            machine=Machine(device="cpu", precision="float32"),
            weights=file,
        )

    return make


@pytest.fixture
def trainer_of(run_of):
    """Without dropout, and with discriminators whose verdicts are far from one half."""

    def make(name):
        run = run_of(METHODS[name])
        trainer = run.trainer(run.start(), 1)
        for layer in trainer.objective.modules():
            layer.p = 0
        for key in {"adversarial", "image_and_instance"} & trainer.techniques.keys():
            for weight in (parameter for parameter in trainer.techniques[key].parameters() if parameter.ndim > 1):
                torch.nn.init.kaiming_normal_(weight)
        if teacher := trainer.techniques["ema"].teacher():
            teacher.head.classifier.bias[0] += 1  # so that it has pseudo-labels to give
        return trainer

    return make


def unpadded_batch(trainer):
    batch = first_batch(trainer)
    return batch._replace(**{domain: full_canvas(getattr(batch, domain).pixels[:, :, :91, :139]) for domain in DOMAINS})


def doubled(tensor):
    return tensor.detach().double().requires_grad_()


def assert_matches(found, wanted):
    scale = wanted.abs().max().item()
    assert scale > 0
    torch.testing.assert_close(found.double(), wanted, rtol=1e-3, atol=1e-3 * scale)


def test_all_share_the_burn_in_the_detector_and_the_second_stages_settings(run_of):
    plain = run_of(Teacher(adapt=False))
    runs = [run_of(method) for method in (*METHODS.values(), Teacher())]
    assert {run.stage_folders[0] for run in runs} == {plain.stage_folders[0]}
    assert len({run.stage_folders[1] for run in runs}) == len(runs)
    for stage in (run.recipe.stages[1] for run in runs):
        assert replace(stage, name="", techniques=()) == replace(plain.recipe.stages[1], name="", techniques=())
        assert {"augmentation", "supervised", "ema"} < stage.keyed_techniques().keys()
        assert not stage.is_oracle


def test_discriminators_follow_a_changed_pyramid(run_of):
    run = run_of(METHODS["rpa"], "strides=16,32")
    assert list(run.trainer(run.start(), 1).techniques["adversarial"].networks) == ["stride16", "stride32"]
    run = run_of(METHODS["swda"], "strides=32")
    with pytest.raises(DaodError, match="two of them read the map 'stride32'"):
        run.trainer(run.start(), 1)


def test_only_a_method_with_a_teacher_runs_one_and_it_sees_the_plain_target(trainer_of):
    trainer = trainer_of("da-faster")
    assert seen_step(trainer, unpadded_batch(trainer))[0].teacher is None
    trainer = trainer_of("adaptive-teacher")
    step, _ = seen_step(trainer, batch := first_batch(trainer))
    assert step.teacher.images.pixels.equal(batch.plain_target.pixels)
    assert not torch.allclose(step.target.images.pixels, batch.plain_target.pixels.float(), atol=1)


def test_swdas_losses_and_reversed_gradients_match_float64(trainer_of):
    trainer = trainer_of("swda")
    step, losses = seen_step(trainer, unpadded_batch(trainer))
    networks = copy.deepcopy(trainer.techniques["adversarial"].networks).double()
    for name, label in (("source", 0), ("target", 1)):
        maps = getattr(step, name).maps
        fine, coarse = doubled(maps["stride8"]), doubled(maps["stride32"])
        local = 0.05 * ((networks["stride8"](fine).sigmoid() - label) ** 2).mean()
        chance_of_target = networks["stride32"](coarse).sigmoid()
        right = chance_of_target if label else 1 - chance_of_target
        focal = 0.05 * (-((1 - right) ** 5) * right.log()).mean()
        for level, wanted, leaf in (("stride8", local, fine), ("stride32", focal, coarse)):
            loss = losses[f"adversarial_{level}_{name}"]
            assert_matches(loss, wanted)
            assert_matches(torch.autograd.grad(loss, maps[level])[0], -torch.autograd.grad(wanted, leaf)[0])


def test_the_focal_loss_has_a_gradient_at_any_logit(trainer_of):
    technique = trainer_of("swda").techniques["adversarial"]
    technique.settings = replace(technique.settings, gamma=0.5)
    logits = torch.tensor([-200.0, 200.0], requires_grad=True)
    assert torch.autograd.grad(technique.log_loss(logits, 1).sum(), logits)[0].tolist() == pytest.approx([-1, 0])


def test_adaptive_teachers_discriminator_matches_float64(trainer_of):
    trainer = trainer_of("adaptive-teacher")
    step, losses = seen_step(trainer, unpadded_batch(trainer))
    *hidden, last = trainer.techniques["adversarial"].networks["stride32"][::2]
    x = step.target.maps["stride32"].double()
    for layer in hidden:
        x = F.conv2d(x, layer.weight.double(), layer.bias.double(), padding=1)
        x = torch.maximum(x, 0.2 * x)
    chance = F.conv2d(x, last.weight.double(), last.bias.double(), padding=1).sigmoid()
    assert_matches(losses["adversarial_stride32_target"], -0.1 * chance.log().mean())


@pytest.mark.parametrize(
    ("name", "weights_of_terms", "to_maps", "to_regions"),
    [("da-faster", (1, 0.1, 0.1), (-0.1, 0.1), (-0.1, 0.1)), ("mic", (1, 1, 1), (-0.025, 0.0025), (-0.1, 0.01))],
)
def test_image_and_instance_terms_and_gradients_match_float64(name, weights_of_terms, to_maps, to_regions, trainer_of):
    """`to_maps` and `to_regions` scale the gradients of the adversarial term and of the consistency."""
    trainer = trainer_of(name)
    step, _ = seen_step(trainer, unpadded_batch(trainer))
    technique = trainer.techniques["image_and_instance"]
    step.target.proposals.valid[0, 5:] = False
    count = trainer.detector.settings.head.samples
    embeddings = {id(one): torch.randn(2, count, 128, requires_grad=True) for one in (step.source, step.target)}
    trainer.detector.embed = lambda outputs, boxes: embeddings[id(outputs)]
    losses = technique.losses(step)

    image_classifiers = copy.deepcopy(technique.image_classifiers).double()
    instance_classifier = copy.deepcopy(technique.instance_classifier).double()
    wanted = dict.fromkeys(("image", "instance", "consistency"), 0)
    for label, outputs in enumerate((step.source, step.target)):
        levels = [doubled(level) for level in outputs.levels]
        regions = doubled(embeddings[id(outputs)])
        cells = [classifier(level).sigmoid() for classifier, level in zip(image_classifiers, levels, strict=True)]
        places = outputs.proposals.valid[:, :count].nonzero().tolist()
        for image, region in places:
            chance = instance_classifier(regions[image, region]).sigmoid()[0]
            wanted["instance"] -= (chance if label else 1 - chance).log() / len(places) / 2
            wanted["consistency"] += sum(abs(some[image].mean() - chance) for some in cells) / 3 / len(places) / 2
        wanted["image"] -= sum((some if label else 1 - some).log().mean() for some in cells) / 3 / 2
    wanted = {term: weight * value for (term, value), weight in zip(wanted.items(), weights_of_terms, strict=True)}

    for term, value in wanted.items():
        assert_matches(losses[f"domain_{term}"], value)
    for adversarial, own, leaf, factors in (
        ("image", step.target.levels[0], levels[0], to_maps),
        ("instance", embeddings[id(step.target)], regions, to_regions),
    ):
        for term, factor in zip((adversarial, "consistency"), factors, strict=True):
            (found,) = torch.autograd.grad(losses[f"domain_{term}"], own, retain_graph=True)
            assert_matches(found, factor * torch.autograd.grad(wanted[term], leaf, retain_graph=True)[0])


@pytest.mark.usefixtures("draws_in_order")
@pytest.mark.parametrize(("name", "key"), [("adaptive-teacher", "hard_labels"), ("mic", "masked_consistency")])
def test_hard_label_losses_match_float64_when_one_image_has_no_label(name, key, trainer_of):
    trainer = trainer_of(name)
    trainer.detector.rpn_losses = SampledRpnLoss(trainer.detector.settings.rpn)
    detector, technique = trainer.detector, trainer.techniques[key]
    torch.nn.init.normal_(detector.head.classifier.weight)
    step, _ = seen_step(trainer, unpadded_batch(trainer))
    both = zip(targets_of((20, 20, 60, 70), label=2), targets_of(), strict=True)
    labels = type(step.truth)(*(torch.cat(pair) for pair in both))
    technique.student = lambda step: step.target
    losses = technique.losses(replace(step, pseudo_labels=labels))

    anchors, _ = detector.rpn_losses.sample(step.target.rpn, step.target.images.sizes, labels)
    regions = detector.sample_regions(step.target.proposals, labels, detector.settings.head.samples)
    chances = detector.head.classifier(detector.embed(step.target, regions.boxes)).double().softmax(2)
    rpn_terms, head_terms = [], []
    for image in [0] if name == "mic" else [0, 1]:
        for place in anchors.valid[image].nonzero()[:, 0]:
            chance = step.target.rpn.objectness[image, anchors.indices[image, place]].double().sigmoid()
            rpn_terms.append(-(chance if anchors.foreground[image, place] else 1 - chance).log())
        for place in regions.draw.valid[image].nonzero()[:, 0]:
            weight = chances[image, place].max() if name == "mic" else 1
            head_terms.append(-weight * chances[image, place, 2 if regions.draw.foreground[image, place] else 3].log())
    assert list(losses) == ["pseudo_rpn_class", "pseudo_class"]
    assert_matches(losses["pseudo_rpn_class"], torch.stack(rpn_terms).mean())
    assert_matches(losses["pseudo_class"], torch.stack(head_terms).mean())


def test_mic_hides_about_half_of_the_blocks_from_its_own_pass_alone(trainer_of):
    trainer = trainer_of("mic")
    step, _ = seen_step(trainer, unpadded_batch(trainer))

    def hidden_blocks(outputs):
        return F.avg_pool2d((outputs.images.pixels == 128).all(1).float(), 32).eq(1).float().mean()

    assert 0.25 < hidden_blocks(trainer.techniques["masked_consistency"].student(step)) < 0.75
    assert hidden_blocks(step.target) < 0.1


@pytest.mark.usefixtures("draws_in_order")
@pytest.mark.parametrize("name", ["swda", "adaptive-teacher", "mic"])  # MIC has all of DA-Faster's techniques
def test_padding_changes_no_loss_or_gradient(name, trainer_of, monkeypatch):
    trainer = trainer_of(name)
    for technique in trainer.techniques.values():  # augmentation draws for the whole canvas
        technique.prepare = lambda batch: batch
        if hasattr(technique, "recolour"):
            technique.recolour.forward = lambda images: images.pixels
    monkeypatch.setattr(hard_labels, "mask_blocks", lambda pixels, *_: pixels)
    bare = unpadded_batch(trainer)
    larger = {domain: on_a_larger_canvas(getattr(bare, domain).pixels, 170, 201) for domain in DOMAINS}
    trained = [parameter for parameter in trainer.objective.parameters() if parameter.requires_grad]
    losses, gradients = [], []
    for one in (bare, bare._replace(**larger, truth=with_more_rows(bare.truth))):
        losses.append(seen_step(trainer, one)[1])
        gradients.append(torch.cat([some.flatten() for some in torch.autograd.grad(sum(losses[-1].values()), trained)]))
    assert all(losses[0].values())
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-3, atol=1e-6)
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()


@needs_triton
def test_a_step_reads_nothing_back_and_has_no_loop_over_images(run_of):
    runs = (run_of(EVERY_TECHNIQUE, f"batch_size={size}", "zooms=1") for size in (2, 3))  # on the same canvas
    few, many = (calls_in_a_step(run, 1, padded=True) for run in runs)
    assert few == many


@pytest.mark.slow
def test_a_step_compiles_into_one_graph(run_of):
    run = run_of(EVERY_TECHNIQUE)
    number, batch = second_batch(run, 1, padded=True)
    trainer = run.trainer(run.start(), 1)
    eager = losses_of(trainer, number, batch)
    torch._dynamo.reset()
    trainer.objective.compile(fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(losses_of(trainer, number, batch), eager)
