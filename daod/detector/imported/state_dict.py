"""A state dictionary of torchvision's Faster R-CNN, as the tensors and the header of a model file."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from daod.detector.settings import DetectorSettings, HeadSettings, RpnSettings
from daod.errors import DaodError

CLASSIFIER = "roi_heads.box_predictor.cls_score.weight"
NORM_EPSILON = 1e-5
# Patterns and their replacements. The published file of the first version predates two of torchvision's own names.
NAMES = (
    (r"^module\.", ""),
    (r"^(backbone\.fpn\.\w+_blocks\.\d)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(?:0\.0\.)?(weight|bias)$", r"rpn.conv.\1"),
    (r"^rpn\.head\.conv\.1\.0\.", "rpn.second_conv."),
    (r"^rpn\.head\.cls_logits\.", "rpn.objectness."),
    (r"^rpn\.head\.bbox_pred\.", "rpn.regressor."),
    (r"^roi_heads\.box_head\.", "head.layers."),
    (r"^roi_heads\.box_predictor\.cls_score\.", "head.classifier."),
    (r"^roi_heads\.box_predictor\.bbox_pred\.", "head.regressor."),
)


def is_torchvisions(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.endswith(CLASSIFIER) for name in tensors)


def _renamed(name: str) -> str:
    for pattern, replacement in NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _classes(count: int) -> tuple[str, ...]:
    """COCO's names if there are as many, and otherwise torchvision's numbers. COCO leaves ten of its numbers unused."""
    _, *coco = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    names = coco if count == len(coco) else ["N/A"] * count
    return tuple(str(number) if name == "N/A" else name for number, name in enumerate(names, 1))


def _settings(classes: tuple[str, ...], *, second_version: bool) -> DetectorSettings:
    """Detector settings that equal torchvision's defaults, which a state dictionary does not record."""
    return DetectorSettings(
        network="torchvision-v2" if second_version else "torchvision",
        strides=(4, 8, 16, 32, 64),
        short_side=800,
        long_side=1333,
        rpn=RpnSettings(
            anchor_sizes=(32, 64, 128, 256, 512),
            smooth_l1_beta=1 / 9,
            train_proposals=(2000, 2000),
            test_proposals=(1000, 1000),
        ),
        head=HeadSettings(samples=512, smooth_l1_beta=1 / 9, min_score=0.05, nms_iou=0.5),
        classes=classes,
    )


def as_model(stored: Mapping[str, Tensor], path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under this project's names, and a model file's header. `path` is only for error messages."""
    tensors = {_renamed(name): tensor.clone() for name, tensor in stored.items()}
    if "backbone.body.layer3.5.conv3.weight" not in tensors or "backbone.body.layer3.6.conv1.weight" in tensors:
        raise DaodError(f"{path}: of torchvision's detectors, only Faster R-CNN with a ResNet-50 can be imported")
    # In torchvision the background is the first class, and has box outputs. Here it is the last, and has none.
    for kind in ("weight", "bias"):
        tensors[f"head.classifier.{kind}"] = tensors[f"head.classifier.{kind}"].roll(-1, 0)
        tensors[f"head.regressor.{kind}"] = tensors[f"head.regressor.{kind}"][4:]
    classes = _classes(len(tensors["head.classifier.bias"]) - 1)
    second_version = "rpn.second_conv.weight" in tensors

    # The first version's COCO weights have frozen norms, which hold no counter and add no epsilon.
    if classes[0] == "person" and "backbone.body.bn1.num_batches_tracked" not in tensors:
        tensors |= {name: tensor - NORM_EPSILON for name, tensor in tensors.items() if name.endswith("running_var")}
    return tensors, {"settings": asdict(_settings(classes, second_version=second_version))}
