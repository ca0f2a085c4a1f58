"""A batch, and how examples are padded into one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from daod.detector.outputs import ABSENT
from daod.detector.structures import ImageBatch, Proposals, Targets
from daod.loading.examples import Example


class Batch(NamedTuple):
    """What a step starts from. Both domains share one canvas. A domain that no technique needs is None."""

    source: ImageBatch = ABSENT
    truth: Targets = ABSENT
    """The source's labels."""
    target: ImageBatch = ABSENT
    """The target as the detector sees it, which techniques may augment."""
    plain_target: ImageBatch = ABSENT
    """The target as it was loaded, which is what a teacher sees."""
    target_truth: Targets = ABSENT
    """The target's labels, which only an oracle's stage is given."""

    def as_padded(self) -> "Batch":
        """The same batch, treated as padded even if every image fills the canvas. That changes no result."""
        source, target, plain_target = (
            images and images._replace(padded=True) for images in (self.source, self.target, self.plain_target)
        )
        return self._replace(source=source, target=target, plain_target=plain_target)


def to_device[Tensors](tensors: Tensors, device: torch.device) -> Tensors:
    """Tensors in any nest of tuples. From pinned memory, the host does not wait for the copies."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), tensors)


def pad_rows(arrays: Sequence[np.ndarray], capacity: int) -> Tensor:
    """`[B, capacity, ...]`: the first rows of each array, followed by zeros."""
    padded = np.zeros((len(arrays), capacity, *arrays[0].shape[1:]), arrays[0].dtype)
    for rows, array in zip(padded, arrays, strict=True):
        rows[: len(array)] = array[:capacity]
    return torch.from_numpy(padded)


def pad_boxes(boxes: Sequence[np.ndarray], capacity: int) -> Proposals:
    return Proposals(pad_rows(boxes, capacity), pad_rows([np.ones(len(some), bool) for some in boxes], capacity))


def pad_targets(examples: Sequence[Example], capacity: int) -> Targets:
    """`capacity` must hold the boxes of each example."""
    return Targets(
        boxes=pad_rows([example.boxes for example in examples], capacity),
        labels=pad_rows([np.where(example.is_object, example.labels, 0) for example in examples], capacity),
        valid=pad_rows([example.is_object for example in examples], capacity),
        ignored=pad_rows([~example.is_object for example in examples], capacity),
    )


def pad_images(examples: Sequence[Example], canvas: tuple[int, int], proposals: int) -> ImageBatch:
    """The examples on a canvas of this height and width, with room for this many given proposals.

    The padding repeats each image's last row and column, so that a blur finds there what it would at any border.
    """
    pixels = torch.empty(len(examples), 3, *canvas, dtype=torch.uint8)
    sizes = [tuple(example.pixels.shape[1:]) for example in examples]
    for place, example, (height, width) in zip(pixels.numpy(), examples, sizes, strict=True):
        place[:, :height, :width] = example.pixels.numpy()
        place[:, :height, width:] = place[:, :height, width - 1 : width]
        place[:, height:] = place[:, height - 1 : height]
    given = [example.proposals for example in examples if example.proposals is not None]
    return ImageBatch(
        pixels=pixels,
        sizes=torch.tensor(sizes),
        padded=any(size != canvas for size in sizes),
        proposals=pad_boxes(given, proposals) if given else None,
        histograms=torch.from_numpy(np.array([example.histograms for example in examples], np.float32)),
    )


def single(example: Example) -> tuple[ImageBatch, Targets]:
    """One example as a batch without padding."""
    proposals = 0 if example.proposals is None else len(example.proposals)
    _, height, width = example.pixels.shape
    images = pad_images([example], (height, width), max(proposals, 1))
    return images, pad_targets([example], max(len(example.boxes), 1))
