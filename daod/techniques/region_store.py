"""Region embeddings of a frozen detector. Each crop's are computed once, and serve every run that tunes prompts."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.detector.backbones.clip import embedding_width
from daod.detector.layers import PUBLISHED_WIDTH
from daod.detector.outputs import Depth
from daod.detector.settings import DetectorSettings
from daod.inference.prefetching import prefetched
from daod.loading.batch import single, to_device
from daod.loading.examples import Example, load_example
from daod.loading.sampler import Crop, CropSampler
from daod.runtime import processes, tensor_files
from daod.runtime.progress import say, track
from daod.training.stage import Context, seed_torch

DISK_SHARE = 0.8  # of the free space
DEVICE_SHARE = 0.4  # of a GPU's free memory, for each of the two domains
HOST_BYTES = 2**30  # on a CPU, for each domain; beyond that, the files are read in each step
NO_REGION = -1  # the label of padding


class StoredRegions(NamedTuple):
    """The regions of `[..., R]` crops."""

    embeddings: Tensor  # [..., R, D] in float16
    labels: Tensor  # [..., R]: a class, the background after the last class, or NO_REGION


def crop_bytes(settings: DetectorSettings, regions: int | None) -> int:
    """The size of one stored crop, which has float16 embeddings and int64 labels."""
    width = embedding_width(settings.width or PUBLISHED_WIDTH)
    return (regions or settings.rpn.train_proposals[1]) * (2 * width + 8)


def _room_on(device: torch.device) -> float:
    return DEVICE_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_BYTES


class RegionStore:
    """One domain's regions: in a file for each crop as far as the disk has room, and on the device as far as it has.

    Stored or not, embeddings are rounded to float16, so results do not depend on where they were kept.
    """

    def __init__(self, context: Context, sampler: CropSampler, regions: int | None) -> None:
        """A crop keeps a balanced draw of `regions`, or without that number all its proposals and true boxes."""
        self.context = context
        self.dataset = sampler.dataset
        self.regions = regions
        most_boxes = max(len(sample.boxes) for sample in self.dataset.samples)
        self.capacity = regions or context.detector.settings.rpn.train_proposals[1] + most_boxes
        self._on_device: dict[Crop, StoredRegions] = {}

    def _path(self, crop: Crop) -> Path:
        """The wording of the key is part of the stored format."""
        view = f"View(sample={crop.sample}, flipped={crop.flipped}, size={crop.size}, window={crop.window})"
        key = f"({self.dataset.fingerprint!r}, {view}, {self.regions})"
        return self.context.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.safetensors"

    def _load(self, crop: Crop) -> Example:
        return load_example(self.dataset.samples[crop.sample], crop)

    @torch.no_grad()
    def _compute(self, crop: Crop, example: Example) -> dict[str, Tensor]:
        detector = self.context.detector.eval()
        images, targets = to_device(single(example), detector.device)
        outputs = detector(images, Depth.RPN)
        proposals = detector.propose(outputs, for_training=True)
        with torch.random.fork_rng([detector.device] if detector.device.type == "cuda" else []):
            seed_torch(crop.sample, crop.flipped, *crop.window)
            # A target crop has no objects, so its regions are a uniform draw from the proposals.
            regions = detector.sample_regions(proposals, targets, self.regions)
        valid = regions.draw.valid
        return {"embeddings": detector.embed(outputs, regions.boxes)[valid].half(), "labels": regions.labels[valid]}

    def fill(self, crops: Sequence[Crop], title: str) -> None:
        """Store these crops' regions. Those for which there is no room are computed whenever they are needed."""
        size = crop_bytes(self.context.detector.settings, self.capacity)
        missing = [crop for crop in crops if not self._path(crop).exists()]
        if processes.in_any(bool(missing)):
            self.context.cache.mkdir(parents=True, exist_ok=True)
            fitting = missing[: int(DISK_SHARE * shutil.disk_usage(self.context.cache).free / size)]
            left_over = len(missing) - len(fitting)
            rest = f"; the disk has no room for {left_over:,} more" if left_over else ""
            say(f"{title}: storing {len(fitting):,} crops, about {len(fitting) * size / 1e6:,.0f} MB{rest}")
            own = processes.share(fitting)
            for crop, example in zip(track(own, title), prefetched(self._load, own), strict=True):
                tensor_files.save(self._path(crop), "embeddings", self._compute(crop, example))
            processes.wait()
        resident = crops[: int(_room_on(self.context.detector.device) / size)]
        self._on_device = {crop: self.get(crop) for crop in track(resident, f"{title}, loading")}

    def get(self, crop: Crop) -> StoredRegions:
        """One crop's regions on the detector's device, padded to `capacity`."""
        if crop in self._on_device:
            return self._on_device[crop]
        path, device = self._path(crop), self.context.detector.device
        found = tensor_files.load(path, "embeddings")[0] if path.exists() else self._compute(crop, self._load(crop))
        padding = self.capacity - len(found["labels"])
        embeddings = F.pad(found["embeddings"], (0, 0, 0, padding))
        labels = F.pad(found["labels"], (0, padding), value=NO_REGION)
        if embeddings.is_cpu and device.type == "cuda":
            embeddings, labels = embeddings.pin_memory(), labels.pin_memory()
        return to_device(StoredRegions(embeddings, labels), device)
