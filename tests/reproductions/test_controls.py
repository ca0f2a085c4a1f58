"""Positive controls: generated data on which a paper's mechanism must help, and must stop helping without its loss.

A method that fails here is wrongly implemented. One that passes may still gain nothing on real data.
"""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from benchmarks.networks import random_clip, random_vgg, saved
from daod.data import Dataset, Sample
from daod.detector.structures import Proposals, full_canvas
from daod.inference.evaluation import detect_at, evaluate
from daod.methods import DaPro, Rpa
from daod.runtime.device import Machine
from daod.scoring import Matches
from daod.techniques.prompts import Prompts
from daod.techniques.prototypes import Prototypes
from daod.training.run import Run

SIDE = 32
WHOLE_IMAGE = np.array([[0, 0, SIDE, SIDE]], np.float32)
GREY = 128
SOURCE_RED, TARGET_RED, TINT = 90, 45, 70


def dataset(folder, classes, images, boxes, labels, proposals=None):
    folder.mkdir()
    samples = []
    for number, (pixels, own_boxes, own_labels) in enumerate(zip(images, boxes, labels, strict=True)):
        path = folder / f"{number:03}.png"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
        kinds = np.zeros(len(own_labels), np.uint8)
        size = pixels.shape[1::-1]
        samples.append(
            Sample(
                number, path, *size, own_boxes.astype(float), own_labels, kinds, digest=str(path), proposals=proposals
            )
        )
    return Dataset(folder, "generated", samples, classes)


def trained(method, source, target, folder, seed):
    machine = Machine(device="cpu", precision="float32")
    recipe = method.recipe(source.classes)
    run = Run(
        recipe=recipe, source=source, target=target, seed=seed, folder=folder, machine=machine, weights=method.weights
    )
    return run.train("control")


def nearly_linear_clip():
    """A narrow random CLIP whose embedding follows an image's colour, since its ReLUs are nearly always open."""
    clip = random_clip(4)
    for name, layer in clip.visual.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            ends_a_residual_branch = name.endswith(".bn3")
            layer.weight.fill_(0 if ends_a_residual_branch else 1)
            layer.bias.fill_(0 if ends_a_residual_branch else 8)
            layer.momentum = 1.0
    clip.visual.attnpool.q_proj.weight.zero_()  # which makes the attention a plain mean
    visual = clip.visual.train()
    colours = (4 * torch.rand(64, 3, 1, 1) - 2).expand(-1, -1, 64, 64)
    visual.layer4(visual.layer3(visual.layer2(visual.layer1(visual.stem(colours)))))  # sets the norms' statistics
    return clip.eval()


def patches(folder, count, seed, *, red=SOURCE_RED, red_share=1.0, tint=(0, 0, 0)):
    """Each image is one plain object. Its class adds or takes red in a share of them, and the tint in all."""
    random = np.random.default_rng(seed)
    labels = np.arange(count)[:, None] % 2
    shows_red = random.random((count, 1)) < red_share
    colours = GREY + (2 * labels - 1) * (shows_red * (red, 0, 0) + tint) + random.normal(0, 2, (count, 3))
    images = np.broadcast_to(colours[:, None, None], (count, SIDE, SIDE, 3))
    return dataset(folder, ("circle", "square"), images, [WHOLE_IMAGE] * count, labels, proposals=WHOLE_IMAGE)


@torch.no_grad()
def tint_unseen_by(detector):
    """The mix of green and blue that moves the detector's logits least."""
    angles = torch.linspace(0, torch.pi, 90)
    tints = TINT * torch.stack([0 * angles, angles.cos(), angles.sin()], 1)
    pixels = (GREY + torch.cat([tints, -tints]))[..., None, None].expand(-1, -1, SIDE, SIDE)
    whole = Proposals(
        torch.from_numpy(WHOLE_IMAGE).expand(len(pixels), 1, 4), torch.ones(len(pixels), 1, dtype=torch.bool)
    )
    logits = detector(full_canvas(pixels, whole)).regions.logits[:, 0]
    with_tint, against_tint = (logits[:, 0] - logits[:, 1]).chunk(2)
    return tints[(with_tint - against_tint).abs().argmin()].numpy()


def dapro_scores(seed, tmp_path):
    """The mAP of the Baseline, of DA-Pro, and of DA-Pro without the target's loss, for each sign of the tint."""
    tmp_path.mkdir()
    torch.manual_seed(0)
    overrides = (
        *(
            f"short_side={SIDE}",
            "channels=8",
            "samples=1",
            "foreground_fraction=1",
            "batch_size=8",
            "test_proposals=1,1",
        ),
        *("stages.source-only.steps=100", "stages.source-only.solver.lr=0.003", "stages.adversarial.steps=0"),
        "stages.source-only.solver.lr_factors=[[head.attnpool.c_proj., 1], ['', 0]]",
    )
    baseline = DaPro(
        scale="demo", weights=saved(nearly_linear_clip(), tmp_path / "clip"), prompts=None, overrides=overrides
    )
    source = patches(tmp_path / "source", 24, seed=0)
    tint = tint_unseen_by(trained(baseline, source, source, tmp_path, seed))
    overrides += ("stages.prompts.steps=200", "stages.prompts.solver.lr=0.02")
    full = replace(baseline, prompts=Prompts(threshold=0.85, target_weight=5), overrides=overrides)
    without_loss = replace(full, prompts=replace(full.prompts, target_weight=0))

    # A prompt that starts at random sees the tint one way or the other by luck, so both ways are averaged.
    scores = []
    for sign in (1, -1):
        look = {"red": TARGET_RED, "red_share": 0.3, "tint": sign * tint}
        target, test = (patches(tmp_path / f"{name}{sign}", 48, len(name), **look) for name in ("target", "test"))
        models = (trained(method, source, target, tmp_path, seed) for method in (baseline, full, without_loss))
        scores.append([evaluate(model, test)[0]["ap50"] for model in models])
    return scores


def test_dapro_learns_a_cue_that_only_the_target_has_from_its_confident_pseudo_labels(tmp_path):
    """In the source, red tells the classes apart. In the target, only some objects show it, but all have a tint.

    The fixed prompt cannot see that tint, so it labels the red objects rightly and is unsure of the others. From those
    labels the target's prompt can learn the tint, which tells all objects apart.
    """
    baseline, full, without_loss = np.mean([dapro_scores(seed, tmp_path / str(seed)) for seed in range(2)], (0, 1))
    assert full > max(baseline, without_loss) + 3
    assert without_loss < baseline + 3


CELL, CELLS = 16, 6
RED, GREEN, YELLOW = (255, 0, 0), (0, 255, 0), (255, 255, 0)


def colour_passing_vgg():
    """A narrow VGG whose map holds each cell's colour, and whose `fc6` reads the red channel alone."""
    vgg = random_vgg(4).requires_grad_(False)
    for layer in vgg.features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.dirac_(layer.weight)
            layer.bias.zero_()
    fc6 = vgg.pre_logits.fc1.weight
    fc6[:, 1:] = 0
    fc6 *= 5
    return vgg


def cells(folder, count, seed, *, colour, decoys):
    """Each image has one cell of this colour, which is its object, and some green cells, which are none."""
    random = np.random.default_rng(seed)
    images, boxes = [], []
    for _ in range(count):
        grid = np.zeros((CELLS, CELLS, 3))
        rows, columns = np.divmod(random.permutation(CELLS**2)[: 1 + decoys], CELLS)
        grid[rows, columns] = [colour, *[GREEN] * decoys]
        images.append(grid.repeat(CELL, 0).repeat(CELL, 1))
        boxes.append(CELL * np.array([[columns[0], rows[0], columns[0] + 1, rows[0] + 1]]))
    return dataset(folder, ("cell",), images, boxes, np.zeros((count, 1), int))


def rpa_scores(seed, tmp_path):
    """The AP of the Baseline, of RPA, and of RPA without its loss, when each image gets two proposals."""
    tmp_path.mkdir()
    torch.manual_seed(0)
    source = cells(tmp_path / "source", 24, 0, colour=YELLOW, decoys=0)
    target, test = (cells(tmp_path / name, 24, len(name), colour=RED, decoys=6) for name in ("target", "test"))
    overrides = (
        f"short_side={CELL * CELLS}",
        f"anchor_sizes={CELL}",
        "anchor_ratios=1",
        "train_proposals=36,12",
        "test_proposals=36,36",
        "lr=0.03",
        "batch_size=2",
        "lr_factors=[[backbone., 0], [head.fc, 0]]",
    )
    weights = saved(colour_passing_vgg(), tmp_path / "vgg")
    baseline = Rpa(scale="demo", steps=120, weights=weights, histograms=False, alignment=None, overrides=overrides)
    methods = (baseline, *(replace(baseline, alignment=Prototypes(weight=weight)) for weight in (1, 0)))
    scores = []
    for model in (trained(method, source, target, tmp_path, seed) for method in methods):
        few = replace(model.settings, rpn=replace(model.settings.rpn, test_proposals=(36, 2)))
        scores.append(Matches(test, detect_at(model, few, test)).mean_ap())
    return scores


def test_rpa_teaches_the_rpn_to_pass_over_decoys_that_the_region_head_rejects(tmp_path):
    """The source's objects are yellow, so the RPN learns to look for red and for green alike.

    In the target they are red, and green decoys take up the few proposals. The region head cannot see green, so its
    pseudo-labels are right. Aligning by them draws the decoys' features to the background's prototype.
    """
    baseline, full, without_loss = np.mean([rpa_scores(seed, tmp_path / str(seed)) for seed in range(2)], 0)
    assert full > max(baseline, without_loss) + 20
    assert without_loss < baseline + 10
