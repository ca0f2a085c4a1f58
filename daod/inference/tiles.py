"""Cuts a large image into overlapping tiles, and puts their detections together again.

An image with far more pixels than the detector's usual one may show the usual view in finer detail, or a wider view in
the usual detail. Its size does not tell which, so it is searched at both scales, and at some between them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import batched_nms

from daod.detector.settings import DetectorSettings
from daod.inference.found import Found
from daod.loading.images import input_size

SAME_SCALE = 1.5  # a detector copes with scales that differ by up to this factor
SCALE_STEP = 2.5  # the most by which two neighbouring scales differ
WHOLE_PIXELS = 2_400_000  # a resized image with more is cut
TILE_SIDE = 1024
TILE_OVERLAPS = 4  # a tile's side is at least this many times the overlap
MAX_OVERLAP = 512
EDGE = 4  # pixels; a box this near a cut is taken to go on beyond it
# How the scales of one image are weighted. These were chosen on mosaics and on enlarged frames of a training set.
CONFIDENCE_POWER = 6
SIZE_POWER = 1.25
TRUST_POWER = 0.25
LEAST_CONFIDENCE = 1e-6


class Tile(NamedTuple):
    """A window of a resized image."""

    size: tuple[int, int]  # the whole image's width and height after resizing
    window: tuple[int, int, int, int]  # corners in the resized image
    core: tuple[float, float, float, float]  # the part that lies deeper in this tile than in any other


def _sizes(width: int, height: int, settings: DetectorSettings) -> list[tuple[int, int]]:
    """The sizes at which the image is searched."""
    fitted_size = input_size(width, height, settings)
    fitted, usual = max(fitted_size) / max(width, height), settings.usual_zoom
    # Only a detector of large images may be given a piece of one, which must not be blown up to their size.
    may_be_a_piece = math.prod(fitted_size) > WHOLE_PIXELS and fitted > SAME_SCALE * usual
    if not (may_be_a_piece or usual > SAME_SCALE * fitted):
        return [fitted_size]
    fitted = min(fitted, SCALE_STEP * usual)
    steps = math.ceil(round(abs(math.log(usual / fitted, SCALE_STEP)), 6))
    zooms = np.geomspace(fitted, usual, steps + 1).tolist()
    return [(max(round(zoom * width), 1), max(round(zoom * height), 1)) for zoom in zooms]


def _spans(length: int, overlap: int) -> list[tuple[int, int, float, float]]:
    """Along one axis: where each tile starts and ends, and where its core does. All tiles have the same length."""
    longest = max(TILE_SIDE, TILE_OVERLAPS * overlap)
    count = max(math.ceil((length - overlap) / (longest - overlap)), 1)
    side = math.ceil((length + (count - 1) * overlap) / count)
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    borders = [0, *((first + side + second) / 2 for first, second in itertools.pairwise(starts)), length]
    return [(start, start + side, *core) for start, core in zip(starts, itertools.pairwise(borders), strict=True)]


def _cut(size: tuple[int, int], settings: DetectorSettings) -> list[Tile]:
    if math.prod(size) <= WHOLE_PIXELS:
        return [Tile(size, (0, 0, *size), (0, 0, *size))]
    overlap = min(round(max(settings.rpn.anchor_sizes)), MAX_OVERLAP)
    return [
        Tile(size, (left, top, right, bottom), (core_left, core_top, core_right, core_bottom))
        for top, bottom, core_top, core_bottom in _spans(size[1], overlap)
        for left, right, core_left, core_right in _spans(size[0], overlap)
    ]


def tiles_of(width: int, height: int, settings: DetectorSettings) -> list[Tile]:
    """The tiles of an image at all its scales. There are none if the detector sees it whole, and once."""
    if settings.image_size is None:
        return []
    tiles = [tile for size in _sizes(width, height, settings) for tile in _cut(size, settings)]
    return tiles if len(tiles) > 1 else []


def usual_images(pixels: float, settings: DetectorSettings) -> int:
    """How many usual images fit into this many resized pixels. Proposals and detections get as much more room."""
    assert settings.image_size
    return max(round(pixels / (math.prod(settings.image_size) * settings.usual_zoom**2)), 1)


def detection_limit(width: int, height: int, settings: DetectorSettings) -> int:
    """The most detections of an image that has tiles."""
    pixels = width * height * settings.usual_zoom**2
    room = max(usual_images(pixels, settings), round(pixels / TILE_SIDE**2))
    return settings.head.max_detections * (room if settings.head.more_for_tiles else 1)


def in_whole_image(found: Found, tile: Tile) -> Found:
    """A tile's boxes in the resized image. A box that the tile cuts is dropped if another tile shows more of it."""
    window = np.array(tile.window)
    boxes = found.boxes + np.tile(window[:2], 2)
    is_inner_edge = window != (0, 0, *tile.size)
    is_cut = ((abs(boxes - window) < EDGE) & is_inner_edge).any(1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    in_core = ((centres >= tile.core[:2]) & (centres <= tile.core[2:])).all(1)
    return found._replace(boxes=boxes).select(in_core | ~is_cut)


def _trust(parts: Sequence[Found], tiles: Sequence[Tile]) -> np.ndarray:
    """For each tile, from 0 to 1: what its scores are multiplied by, so that the scale that suits the image leads.

    That is the scale with the most confident detections for its size. Too fine a scale finds a few of them in parts of
    objects, and too coarse a one finds only the largest objects.
    """
    widths, scales = np.unique([tile.size[0] for tile in tiles], return_inverse=True)
    confidence = np.bincount(scales, [(part.scores**CONFIDENCE_POWER).sum() for part in parts])
    evidence = (confidence + LEAST_CONFIDENCE) / widths**SIZE_POWER
    return (evidence[scales] / evidence.max()) ** TRUST_POWER


def merged(parts: Sequence[Found], tiles: Sequence[Tile], iou: float, limit: int) -> Found:
    """The boxes of all tiles, which are in the image's own pixels, with each object once."""
    boxes, labels, scores = map(np.concatenate, zip(*parts, strict=True))
    trust = np.repeat(_trust(parts, tiles), [len(part.scores) for part in parts])
    scores = (trust * scores).astype(np.float32)
    kept = batched_nms(torch.from_numpy(boxes).float(), torch.from_numpy(scores), torch.from_numpy(labels), iou)
    return Found(boxes, labels, scores).select(kept[:limit].numpy())
