"""Any of timm's networks, cut down to the feature maps that a pyramid needs."""

import functools
import inspect
import math
from typing import Any

import torch

from daod.detector.settings import DetectorSettings
from daod.errors import DaodError

FREE_IMAGE_SIZE = {"dynamic_img_size": True, "strict_img_size": False}  # for transformers, which otherwise fix it


def published_config(name: str) -> Any:
    """timm's record of a model's weights: their repository, and the mean and deviation of its inputs."""
    import timm  # takes a second, which the papers' networks need not wait for

    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) and ":" not in name else None
    except RuntimeError as error:
        raise DaodError(f"backbone: {error}") from error
    if config is None:
        raise DaodError(f"backbone: timm has no model {name!r}; `timm.list_pretrained()` lists those that it has")
    return config


@functools.cache
def _skeleton(name: str, **arguments: Any) -> Any:
    """A network without weights, to read its structure from. Even that is slow to build, so it is kept."""
    import timm

    with torch.device("meta"):
        return timm.create_model(name, **arguments)


def _arguments(settings: DetectorSettings) -> dict[str, Any]:
    """What the network is built with, beyond its name."""
    import timm

    network = _skeleton(settings.backbone)
    accepted = inspect.signature(type(network).__init__).parameters
    arguments: dict[str, Any] = {name: value for name, value in FREE_IMAGE_SIZE.items() if name in accepted}
    if "dynamic_img_size" in arguments:
        arguments.pop("strict_img_size", None)
    if isinstance(network, timm.models.ConvNeXt) and network.stages[0].blocks[0].gamma is not None:
        arguments["conv_mlp"] = False  # dense layers, and not 1×1 convolutions, whichever the published file has
    if settings.width and settings.depths:
        arguments["dims"] = tuple(settings.width * 2**stage for stage in range(len(settings.depths)))
        arguments["depths"] = settings.depths
    return arguments


def _chosen_maps(reductions: list[int], strides: tuple[int, ...]) -> list[int]:
    """For each stride, the index of the network's map that feeds that level."""
    if len(set(reductions)) == 1:  # a plain ViT: evenly spaced blocks, up to the last
        return [math.ceil(len(reductions) * level / len(strides)) - 1 for level in range(1, len(strides) + 1)]
    deepest_first = list(enumerate(reductions))[::-1]
    return [min(deepest_first, key=lambda pair: abs(math.log2(pair[1] / stride)))[0] for stride in strides]


def feature_network(settings: DetectorSettings) -> tuple[Any, list[int]]:
    """A network that returns a list of maps, and for each of the settings' strides its map's place in that list."""
    import timm

    assert settings.backbone
    published_config(settings.backbone)
    try:
        arguments = _arguments(settings)
        whole = _skeleton(settings.backbone, features_only=True, **arguments)
        chosen = _chosen_maps([info["reduction"] for info in whole.feature_info.info], settings.strides)
        indices = sorted(set(chosen))
        network = timm.create_model(settings.backbone, features_only=True, out_indices=indices, **arguments)
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        raise DaodError(f"backbone: timm gives no feature maps for {settings.backbone!r}: {error}") from error
    return network, [indices.index(index) for index in chosen]
