"""RPA's three pairs of domains, with the method as the paper and as the released code set it for each."""

from dataclasses import replace

from daod.data import ReadOptions
from daod.data.official import KITTI_AS_CITYSCAPES, OFFICIAL
from daod.methods import Rpa
from daod.techniques.prototypes import Prototypes
from daod.techniques.pseudo_labels import PseudoLabels
from reproductions.tables import (
    Scenario,
)

RELEASED = Rpa(released=True, pseudo_labels=PseudoLabels(keep_fraction=0.7, min_score=0.1))

WEATHER = Scenario(
    name="C→F",
    source="cityscapes",
    target="foggy-cityscapes",
    test_split="val",
    classes=("bus", "bicycle", "car", "motorcycle", "person", "rider", "train", "truck"),
    read_options=ReadOptions(fog="0.02"),
    method=Rpa(),
    released=replace(RELEASED, alignment=Prototypes(margin=0.1, grad_cam="off")),
)
SYNTHETIC = Scenario(
    name="S→C",
    source="sim10k",
    target="cityscapes",
    test_split="val",
    classes=("car",),
    method=Rpa(histograms=False, adversarial_weight=0.1),
    released=replace(RELEASED, histograms=False, adversarial_weight=0.1, alignment=Prototypes(grad_cam="all")),
)
CAMERA = Scenario(
    name="C→K",
    source="cityscapes",
    target="kitti",
    test_split="train",
    classes=OFFICIAL["kitti"].classes,
    read_options=ReadOptions(rename=KITTI_AS_CITYSCAPES),
    method=Rpa(histograms=False, patch_discriminators=True),
    released=replace(
        RELEASED,
        histograms=False,
        patch_discriminators=True,
        pseudo_labels=PseudoLabels(keep_fraction=0.5, growth=0.405, min_score=0.1),
        alignment=Prototypes(lr_factor=1, start=0, grad_cam="soft"),
    ),
)
