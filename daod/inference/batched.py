"""The one path from images to detections, which `predict`, `evaluate` and the papers' sweeps share.

Only images of the same size share a batch. None is padded, so its detections do not depend on its neighbours.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.outputs import Depth
from daod.detector.settings import DetectorSettings, HeadSettings
from daod.detector.structures import Detections, Proposals, full_canvas
from daod.detector.suppression import hard_nms
from daod.errors import DaodError
from daod.inference.found import Found
from daod.inference.inputs import Input
from daod.inference.tiles import detection_limit, merged, usual_images
from daod.loading.batch import pad_boxes, to_device
from daod_kernels import Backend

MAX_IMAGES = 16  # that are gathered at a time
CPU_PIXELS = 500_000  # in those images; on a CPU, larger batches fall out of the cache
GPU_BYTES_PER_PIXEL = 8000  # several times what the hungriest detector needs


class Variant(NamedTuple):
    """One way from an image's regions to its detections."""

    detector: FasterRcnn
    suppress: Callable[[Detections, HeadSettings, Backend], Detections] = hard_nms
    true_boxes: bool = False
    """Add the true boxes to the proposals, as RPA's Figure 1 does."""


class ImageResult(NamedTuple):
    """What was found in one image."""

    proposals: Found  # all of class 0, with scores that only give their order
    detections: list[Found]  # one for each variant
    moment: tuple[int, float] | None  # that of its `Input`


def _on_host(detections: Detections, inputs: Sequence[Input]) -> list[Found]:
    boxes, labels, scores, valid = (column.cpu().numpy() for column in detections)
    return [
        image.in_own_pixels(Found(boxes[row, kept], labels[row, kept], scores[row, kept]))
        for row, (image, kept) in enumerate(zip(inputs, valid, strict=True))
    ]


def _ranked(proposals: Proposals) -> Detections:
    ranks = torch.arange(proposals.valid.shape[1], device=proposals.valid.device).expand_as(proposals.valid)
    return Detections(proposals.boxes, torch.zeros_like(ranks), 1 / (1 + ranks), proposals.valid)


def _padded(boxes: Sequence[np.ndarray | None], device: torch.device) -> Proposals | None:
    given = [some for some in boxes if some is not None]
    return to_device(pad_boxes(given, max(1, *map(len, given))), device) if given else None


@torch.no_grad()
def _detect_batch(inputs: Sequence[Input], variants: Sequence[Variant], *, half: bool) -> list[ImageResult]:
    """The first variant's detector finds and embeds the regions for all of them."""
    first, device = variants[0].detector, variants[0].detector.device
    pixels = torch.stack([image.pixels.permute(1, 2, 0).to(device) for image in inputs]).permute(0, 3, 1, 2)
    images = full_canvas(pixels, _padded([image.proposals for image in inputs], device))
    room = usual_images(math.prod(pixels.shape[2:]), first.settings) if inputs[0].tile else 1

    with torch.autocast(device.type, torch.float16 if device.type == "cuda" else torch.bfloat16, enabled=half):
        outputs = first(images, Depth.RPN)
        outputs = replace(outputs, proposals=first.propose(outputs, for_training=False, multiple=room))
        own = outputs.proposals, first.embed(outputs, outputs.proposals.boxes)
        with_true_boxes = own
        if any(variant.true_boxes for variant in variants):
            true = _padded([image.true_boxes for image in inputs], device)
            assert true
            boxes = torch.cat([outputs.proposals.boxes, true.boxes], 1)
            both = Proposals(boxes, torch.cat([outputs.proposals.valid, true.valid], 1))
            with_true_boxes = both, torch.cat([own[1], first.embed(outputs, true.boxes)], 1)

    found = []
    for detector, suppress, true_boxes in variants:
        proposals, embeddings = with_true_boxes if true_boxes else own
        candidates = detector.candidates(detector.regions_from(proposals, embeddings.float()), images.sizes)
        head = detector.settings.head
        found.append(suppress(candidates, replace(head, max_detections=room * head.max_detections), detector.kernels))
    by_image = zip(*(_on_host(some, inputs) for some in (_ranked(outputs.proposals), *found)), strict=True)
    return [
        ImageResult(proposals, detections, image.moment)
        for image, (proposals, *detections) in zip(inputs, by_image, strict=True)
    ]


def _windows(inputs: Iterable[Input], device: torch.device) -> Iterator[list[Input]]:
    """Runs of consecutive images that fit the device together. The images before an unreadable one still come."""
    most_pixels = CPU_PIXELS
    if device.type == "cuda":
        most_pixels = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL
    window: list[Input] = []
    try:
        for image in inputs:
            pixels = sum(other.pixels[0].numel() for other in (*window, image))
            if window and (len(window) == MAX_IMAGES or pixels > most_pixels):
                yield window
                window = []
            window.append(image)
    except DaodError:
        yield window
        raise
    yield window


def _detect_each(
    inputs: Iterable[Input], variants: Sequence[Variant], *, half: bool
) -> Iterator[tuple[Input, ImageResult]]:
    for window in _windows(inputs, variants[0].detector.device):
        places_by_kind: dict[object, list[int]] = {}
        for place, image in enumerate(window):
            places_by_kind.setdefault((image.pixels.shape, image.tile is None), []).append(place)
        results: dict[int, ImageResult] = {}
        for places in places_by_kind.values():
            results |= zip(places, _detect_batch([window[place] for place in places], variants, half=half), strict=True)
        yield from ((image, results[place]) for place, image in enumerate(window))


def _from_tiles(image: Input, parts: Sequence[ImageResult], settings: DetectorSettings) -> ImageResult:
    limit = detection_limit(*image.own_size, settings)
    proposals = Found(*map(np.concatenate, zip(*(part.proposals for part in parts), strict=True)))
    detections = [
        merged(found, image.tiles, settings.head.nms_iou, limit)
        for found in zip(*(part.detections for part in parts), strict=True)
    ]
    return ImageResult(proposals.select(np.argsort(-proposals.scores, kind="stable")), detections, image.moment)


def detect(inputs: Iterable[Input], variants: Sequence[Variant], *, half: bool = False) -> Iterator[ImageResult]:
    """Each image's result, in order. The variants' detectors may differ in their class and box layers alone."""
    results = _detect_each(inputs, variants, half=half)
    for image, result in results:
        if image.tile:
            others = [other for _, other in itertools.islice(results, len(image.tiles) - 1)]
            yield _from_tiles(image, [result, *others], variants[0].detector.settings)
        else:
            yield result
