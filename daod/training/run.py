"""Runs a recipe's stages in a folder, each at most once, and goes on where an earlier run stopped."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from daod.data import Dataset
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.heads.clip import ClipHead
from daod.detector.pretrained import locate, pretrained_detector, pretrained_text_encoder
from daod.detector.transfer import detector_from
from daod.detector.weights import placed, restore
from daod.loading.sampler import CropSampler
from daod.runtime.device import Machine
from daod.runtime.progress import say
from daod.training.checkpoints import CHECKPOINT, CheckpointWriter, read_checkpoint, train_stage
from daod.training.digests import code_version, digest, file_digest, technique_digest
from daod.training.estimate import Estimate, compilations_left, steps_left
from daod.training.recipe import Recipe
from daod.training.stage import Context, seed_torch
from daod.training.trainer import Trainer


@functools.lru_cache(maxsize=8)
def _target_images(target: Dataset, *, with_labels: bool) -> Dataset:
    """In the same order with and without labels, so that an oracle sees the same crops as its method."""
    if with_labels:
        return replace(target, samples=sorted(target.samples, key=lambda sample: sample.path))
    return target.unlabelled()


@dataclass(frozen=True, kw_only=True)
class Run:
    """A recipe, on a pair of domains, with one seed."""

    recipe: Recipe
    source: Dataset
    target: Dataset
    """Its labels are dropped before any stage sees it, unless that stage is an oracle's."""
    seed: int
    folder: Path
    """Runs that share a folder share the stages that they have in common."""
    machine: Machine
    weights: str | None = None
    """A file of pretrained weights, in place of the published ones."""
    init: Path | None = None
    """A model file to start from, in place of pretrained weights and new layers."""
    batches_per_step: int = 1
    """A multiple of the number of processes."""
    owns_folder: bool = False
    """The folder is known to hold this run and no other, so its stages count whichever release wrote them."""

    @functools.cached_property
    def weights_file(self) -> Path:
        return locate(self.recipe.detector, self.weights)

    @property
    def weights_digest(self) -> str:
        return file_digest(self.init or self.weights_file)

    def identity(self, last_stage: int = -1) -> dict[str, Any]:
        """Everything that decides the detector at the end of a stage, as JSON. Two runs are the same if this is."""
        recipe = self.recipe
        stages = recipe.stages[: last_stage % len(recipe.stages) + 1]
        prefixes = ("detector.", *(f"stages.{stage.name}." for stage in stages))
        identity = {key: value for key, value in recipe.as_json().items() if key.startswith(prefixes)}
        for index, stage in enumerate(stages):
            identity[f"stages.{stage.name}.schedule"] = recipe.schedule(index).length
            for key, settings in stage.keyed_techniques().items():
                if code := technique_digest(settings):
                    identity[f"stages.{stage.name}.{key}'s code"] = code
        uses_target = any(stage.uses_target for stage in stages)
        target = _target_images(self.target, with_labels=any(stage.is_oracle for stage in stages))
        return identity | {
            "classes": list(self.source.classes),
            "seed": self.seed,
            "batches": self.batches_per_step,
            "precision": self.machine.precision,
            "weights": self.weights_digest,
            "source": self.source.fingerprint,
            "target": target.fingerprint if uses_target else None,
        }

    @functools.cached_property
    def stage_folders(self) -> list[Path]:
        """Each is named for its stage, and for a digest of the project's code and of the run's identity up to there."""
        folders = []
        for index, stage in enumerate(self.recipe.stages):
            earlier = sorted(self.folder.glob(f"stages/{stage.name}-{'?' * 12}/{CHECKPOINT}"))
            if self.owns_folder and earlier:
                folders.append(earlier[0].parent)
            else:
                folders.append(self.folder / "stages" / f"{stage.name}-{digest(code_version(), self.identity(index))}")
        return folders

    @property
    def checkpoints(self) -> list[Path]:
        return [folder / CHECKPOINT for folder in self.stage_folders]

    def start(self) -> FasterRcnn:
        """The detector before any training."""
        settings = self.recipe.detector
        seed_torch(self.seed)
        if self.init:
            detector = detector_from(self.init, settings, self.machine.backend())
        else:
            detector = pretrained_detector(settings, self.weights_file, self.machine.backend())
        if isinstance(detector.head, ClipHead):
            encoder = pretrained_text_encoder(settings, self.weights_file)
            detector.head.text.copy_(encoder.fixed_head(settings.classes))
        return placed(detector, self.machine)

    def trainer(self, detector: FasterRcnn, index: int) -> Trainer:
        """A trainer at the first step of a stage."""
        stage = self.recipe.stages[index]
        # Stages of one schedule go on with its order of images, and a new schedule draws its own.
        schedules = sum(not earlier.continues for earlier in self.recipe.stages[: index + 1])
        source = CropSampler(self.source, stage.images, detector.settings, (self.seed, schedules, 0))
        images = _target_images(self.target, with_labels=stage.is_oracle)
        target = CropSampler(images, stage.images, detector.settings, (self.seed, schedules, 1), source)
        context = Context(
            detector=detector,
            stage=stage,
            schedule=self.recipe.schedule(index),
            source=source,
            target=target,
            weights=lambda: self.weights_file,
            cache=self.stage_folders[max(index - 1, 0)] / "embeddings",
            seed=self.seed,
            batches_per_step=self.batches_per_step,
            workers=self.machine.loader_workers(),
            applied=torch.ones((), dtype=torch.bool, device=detector.device),
        )
        return Trainer(
            context,
            mixed_precision=self.machine.mixes_precision(),
            compiled=self.machine.compile,
            cuda_graphs=self.machine.cuda_graphs,
        )

    def train(self, title: str, last_stage: int = -1, *, closing_pixels: float = 0) -> FasterRcnn:
        """Train what is left up to the end of a stage, and give the detector in evaluation mode.

        `closing_pixels` are those that the caller will detect in afterwards, which count for the announced time.
        """
        stages = self.recipe.stages[: last_stage % len(self.recipe.stages) + 1]
        paths = self.checkpoints[: len(stages)]
        latest = max((index for index, path in enumerate(paths) if path.exists()), default=None)
        state: dict[str, torch.Tensor]
        if latest is None:
            state, header = {}, {"finished": True}
            detector, first = self.start(), 0
        else:
            state, header = read_checkpoint(paths[latest])
            detector = restore(state, header, paths[latest], self.machine)
            first = latest + 1 if header["finished"] else latest

        hardware = self.machine.describe() + (", in bfloat16" if self.machine.mixes_precision() else "")
        for index in range(first, len(stages)):
            stage = stages[index]
            trainer = self.trainer(detector, index)
            earlier_seconds = 0.0
            if index == latest:
                trainer.load_training_state(state, stage.keyed_techniques(), paths[index])
                trainer.next_step = header["next_step"]
                trainer.monitor.history.copy_(state.get("history", trainer.monitor.history))
                earlier_seconds = header.get("seconds", 0.0)
                say(f"{title}: going on from step {trainer.next_step} of stage {stage.name!r}")
            elif stage.continues:
                trainer.load_training_state(state, stages[index - 1].keyed_techniques(), paths[index - 1])
            estimate = None
            if index == first:
                covered = title if len(stages) == len(self.recipe.stages) else f"{title}, up to {stages[-1].name}"
                later = stages[index + 1 :]
                steps = steps_left(trainer, later, closing_pixels)
                estimate = Estimate(trainer, covered, steps, compilations_left(trainer, later))
            train_stage(CheckpointWriter(trainer, paths[index], hardware, earlier_seconds), title, estimate)
            state = trainer.training_state()
        detector.zero_grad()
        return detector.requires_grad_(False).eval()
