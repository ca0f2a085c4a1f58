"""Pretrained weights, and the project's own model files. Nothing loads in part, and nothing stays random in silence."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from daod import tensor_files
from daod.detector import clip, vgg
from daod.detector.faster_rcnn import NEW_LAYERS, FasterRcnn
from daod.detector.settings import CLIP_WEIGHTS, VGG16_WEIGHTS, DetectorSettings
from daod.detector.text import TextEncoder
from daod.errors import DaodError
from daod_kernels import Backend

HUB_FILES = {VGG16_WEIGHTS: "model.safetensors", CLIP_WEIGHTS: "open_clip_model.safetensors"}


def locate(weights: str) -> Path:
    """A local file as it is, or one of the two published repositories, downloaded once from huggingface.co."""
    if weights not in HUB_FILES:
        if not Path(weights).is_file():
            raise DaodError(f"{weights}: no such weights file")
        return Path(weights)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(weights, HUB_FILES[weights]), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(weights, HUB_FILES[weights]))
    except Exception as error:  # the client raises its own errors, the system's and its HTTP library's
        raise DaodError(
            f"The pretrained weights {weights} cannot be downloaded from huggingface.co: {error}\n"
            f"Get {HUB_FILES[weights]} from that repository, and name it with --weights"
        ) from error


def fill(module: nn.Module, tensors: Mapping[str, Tensor], path: Path, skip: Collection[str] = ()) -> None:
    """Load every tensor of `module`, except those whose names start with one of `skip`."""
    wanted = {name: tensor for name, tensor in module.state_dict().items() if not name.startswith(tuple(skip))}
    faults = [
        f"{name} ({list(tensors[name].shape)} in place of {list(tensor.shape)})" if name in tensors else name
        for name, tensor in wanted.items()
        if name not in tensors or tensors[name].shape != tensor.shape
    ]
    if faults:
        more = f" and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise DaodError(f"{path}: does not fit the network; it lacks {', '.join(faults[:8])}{more}")
    copies = {name: tensors[name].to(tensor.dtype, copy=True) for name, tensor in wanted.items()}
    module.load_state_dict(copies, strict=False, assign=True)


def _published(path: Path) -> dict[str, Tensor]:
    return {name.removeprefix("module."): tensor for name, tensor in tensor_files.read_tensors(path)[0].items()}


def width_of(weights: str) -> int:
    """The width of the network that these weights belong to."""
    found = {} if weights in HUB_FILES else _published(locate(weights))
    return next((len(found[name]) for name in ("features.0.weight", "visual.conv3.weight") if name in found), 64)


def pretrained_detector(settings: DetectorSettings, path: Path, kernels: Backend) -> FasterRcnn:
    detector = FasterRcnn(settings, kernels)
    rename = vgg.from_timm if settings.network == "vgg16" else clip.from_open_clip
    fill(detector, rename(_published(path)), path, skip=(*NEW_LAYERS, "head.text"))
    return detector


def pretrained_text_encoder(width: int, path: Path) -> TextEncoder:
    encoder = TextEncoder(width)
    fill(encoder.model, _published(path), path)
    return encoder


def save_model(detector: FasterRcnn, path: Path) -> None:
    tensor_files.save(path, "model", detector.state_dict(), settings=asdict(detector.settings))


def load_model(path: Path, kernels: Backend = "auto") -> FasterRcnn:
    """The detector in a model file or a checkpoint, on the CPU and in evaluation mode."""
    tensors, header = tensor_files.load(path, "model", "checkpoint")
    try:
        with torch.device("meta"):
            detector = FasterRcnn(DetectorSettings.from_json(header["settings"]), kernels)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise DaodError(f"{path}: has damaged settings: {error!r}") from error
    fill(detector, tensors, path)
    return detector.eval()
