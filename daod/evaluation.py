"""Runs detectors over a data set."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from daod.data import Dataset, Sample
from daod.detector.faster_rcnn import FasterRcnn, Pass
from daod.detector.inputs import load_resized, resized
from daod.detector.settings import DetectorSettings, HeadSettings
from daod.detector.suppression import Detections, hard_nms
from daod.progress import track
from daod.scoring import Results, proposal_recall, score

Suppression = Callable[[Detections, HeadSettings], Detections]
AHEAD = 8


def _images(samples: Sequence[Sample], settings: DetectorSettings) -> Iterator[Tensor]:
    def load(sample: Sample) -> Tensor:
        return load_resized(sample.path, resized(sample.width, sample.height, settings.short_side, settings.long_side))

    with ThreadPoolExecutor(AHEAD) as pool:
        coming = [pool.submit(load, sample) for sample in samples[:AHEAD]]
        for index in range(len(samples)):
            coming += [pool.submit(load, sample) for sample in samples[index + AHEAD : index + AHEAD + 1]]
            yield coming.pop(0).result()


@torch.no_grad()
def detect(
    dataset: Dataset, variants: Sequence[tuple[FasterRcnn, Suppression]], title: str
) -> tuple[Results, list[Results]]:
    """The proposals, and each variant's detections, in the images' own pixels.

    The detectors may differ in their class and box layers alone: the first one finds and embeds the regions for all.
    """
    first = variants[0][0]
    columns: list[list[tuple[np.ndarray, ...]]] = [[] for _ in range(len(variants) + 1)]
    images = _images(dataset.samples, first.settings)
    for index, (sample, image) in enumerate(zip(track(dataset.samples, title), images, strict=True)):
        seen = Pass(first, [image.to(first.device)])
        (proposals,), (embeddings,), (size,) = seen.proposals, seen.embeddings, seen.sizes
        ranks = torch.arange(len(proposals))
        found = [Detections(proposals, torch.zeros_like(ranks), 1 / (1 + ranks))]
        found += [
            suppress(one.candidates(proposals, embeddings, size), one.settings.head) for one, suppress in variants
        ]
        scale = np.array([sample.width / size[1], sample.height / size[0]] * 2)
        for rows, detections in zip(columns, found, strict=True):
            boxes, labels, scores = (part.cpu().numpy() for part in detections)
            rows.append((np.full(len(scores), index), boxes * scale, labels, scores.astype(float)))
    proposed, *results = (Results(*map(np.concatenate, zip(*rows, strict=True))) for rows in columns)
    return proposed, results


def evaluate(detector: FasterRcnn, dataset: Dataset) -> tuple[dict[str, Any], Results]:
    """The scores that `daod evaluate` prints, and the detections. Classes match by name."""
    truth = dataset.for_testing(detector.settings.classes)
    proposals, (results,) = detect(truth, [(detector.eval(), hard_nms)], "Detecting")
    return score(truth, results) | {"proposal_recall": proposal_recall(truth, proposals)}, results
