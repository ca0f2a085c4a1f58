"""Overlaps between two sets of boxes. Only boxes with the same key, such as their image, are compared."""

from collections.abc import Iterator

import numpy as np

PAIRS = 2**16  # compared at once


def _pairs(keys: np.ndarray, other_keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Pair each row of `keys` with every row of `other_keys` that has the same key, about `PAIRS` at a time.

    Each chunk holds the rows that have a partner, how many partners each has, and the partners' rows, concatenated.
    """
    order = np.argsort(other_keys, kind="stable")
    distinct, firsts, sizes = np.unique(other_keys[order], return_index=True, return_counts=True)
    places = np.searchsorted(distinct, keys)
    rows = np.flatnonzero(np.append(distinct, -1)[places] == keys)
    counts = sizes[places[rows]]
    starts = firsts[places[rows]]
    cuts = np.flatnonzero(np.diff(counts.cumsum() // PAIRS)) + 1
    for some, count, start in zip(np.split(rows, cuts), np.split(counts, cuts), np.split(starts, cuts), strict=True):
        if len(some):
            yield some, count, order[np.repeat(start - (count.cumsum() - count), count) + np.arange(count.sum())]


def _overlaps(
    boxes: np.ndarray, keys: np.ndarray, others: np.ndarray, other_keys: np.ndarray, union: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Each chunk of `_pairs`, with the overlap of each of its pairs."""
    columns = np.ascontiguousarray(others.T)
    for rows, counts, paired in _pairs(keys, other_keys):
        a, b = np.repeat(boxes[rows].T, counts, 1), columns.take(paired, 1)
        intersection = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
        denominator = (a[2:] - a[:2]).prod(0) + ((b[2:] - b[:2]).prod(0) - intersection if union else 0)
        yield rows, counts, paired, intersection / np.maximum(denominator, 1e-300)


def best_overlaps(
    boxes: np.ndarray, keys: np.ndarray, others: np.ndarray, other_keys: np.ndarray, *, union: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """For each box, its greatest overlap with one of `others` that has the same key, and that one's index or -1.

    The overlap is the IoU. Without `union` it is the intersection over the box's own area, as for a crowd region.
    """
    best = np.zeros(len(boxes))
    which = np.full(len(boxes), -1)
    for rows, counts, paired, overlap in _overlaps(boxes, keys, others, other_keys, union):
        firsts = counts.cumsum() - counts
        best[rows] = np.maximum.reduceat(overlap, firsts)
        which[rows] = np.minimum.reduceat(
            np.where(overlap == np.repeat(best[rows], counts), paired, len(others)), firsts
        )
    return best, which


def close_pairs(
    boxes: np.ndarray, keys: np.ndarray, others: np.ndarray, other_keys: np.ndarray, *, least: float, union: bool
) -> tuple[np.ndarray, ...]:
    """Every pair that overlaps by `least` or more, as indices into `boxes`, indices into `others`, and overlaps."""
    chunks = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for rows, counts, paired, overlap in _overlaps(boxes, keys, others, other_keys, union):
        close = overlap >= least
        chunks.append((np.repeat(rows, counts)[close], paired[close], overlap[close]))
    return tuple(np.concatenate(column) for column in zip(*chunks, strict=True))
