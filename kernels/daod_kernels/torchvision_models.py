"""Switches torchvision's Faster R-CNN, Mask R-CNN and Keypoint R-CNN to this package's pooling and NMS.

Each class here is the stock one with one method replaced. This module imports torchvision, so the package's
`__init__.py` does not import it.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign, clip_boxes_to_image
from torchvision.ops.poolers import _setup_scales

from daod_kernels import Backend, nms, pyramid_roi_align

ImageSizes = list[tuple[int, int]]  # (height, width) of each image, without padding
LEAST_DETECTION_SIDE = 1e-2  # torchvision drops narrower detections


def use_daod_kernels[Model: nn.Module](model: Model, *, backend: Backend = "auto") -> Model:
    """Make a stock torchvision R-CNN pool with `pyramid_roi_align`, and suppress with the batched `nms`.

    The model is changed in place and returned; no other model is affected. Its parameters, `state_dict`, losses and
    detections stay the same. A part of your own class, such as a subclass of `RoIHeads`, is left as it is.
    """
    replacements: dict[type, type[nn.Module]] = {
        MultiScaleRoIAlign: PyramidPooler,
        RegionProposalNetwork: BatchedProposalNetwork,
        RoIHeads: BatchedRoIHeads,
    }
    parts = [part for part in model.modules() if type(part) in (*replacements, *replacements.values())]
    if not parts:
        raise TypeError(
            f"model must be one of torchvision's R-CNNs, but {type(model).__name__} has none of their parts"
        )
    for part in parts:
        part.__class__ = replacements.get(type(part), type(part))
        setattr(part, "backend", backend)  # noqa: B010 - the type of `part` is known only at run time
    return model


class PyramidPooler(MultiScaleRoIAlign):
    """Pools from all levels in one call."""

    backend: Backend = "auto"
    scales: list[float] | None

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: ImageSizes) -> Tensor:
        levels = [level for name, level in x.items() if name in self.featmap_names]
        if self.scales is None:
            self.scales, self.map_levels = _setup_scales(
                levels, image_shapes, self.canonical_scale, self.canonical_level
            )
        # MobileNet's pyramid repeats its last stride, and torchvision never pools from the repeat.
        used = self.map_levels.k_max - self.map_levels.k_min + 1
        return pyramid_roi_align(
            [level.to(levels[0].dtype) for level in levels[:used]],
            boxes,
            self.output_size,
            [1 / scale for scale in self.scales[:used]],
            self.sampling_ratio,
            canonical_size=self.canonical_scale,
            canonical_level=self.canonical_level,
            backend=self.backend,
        )


class BatchedProposalNetwork(RegionProposalNetwork):
    """Suppresses the proposals of all images in one call."""

    backend: Backend = "auto"

    def filter_proposals(
        self, proposals: Tensor, objectness: Tensor, image_shapes: ImageSizes, num_anchors_per_level: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        objectness = objectness.detach().reshape(len(proposals), -1)
        best = self._get_top_n_idx(objectness, num_anchors_per_level)
        scores = objectness.gather(1, best).sigmoid()
        boxes = _clipped(proposals.take_along_dim(best[..., None], 1), image_shapes)
        counts = [min(count, self.pre_nms_top_n()) for count in num_anchors_per_level]
        levels = torch.cat([best.new_full((len(best), count), level) for level, count in enumerate(counts)], dim=1)

        eligible = _large_enough(boxes, self.min_size) & (scores >= self.score_thresh)
        masked = scores.where(eligible, -torch.inf)
        kept = nms(boxes, masked, self.nms_thresh, self.post_nms_top_n(), levels, backend=self.backend)
        kept_boxes, kept_scores = _per_image(kept, boxes, scores)
        return kept_boxes, kept_scores


class BatchedRoIHeads(RoIHeads):
    """Suppresses the detections of all images in one call."""

    backend: Backend = "auto"

    def postprocess_detections(
        self, class_logits: Tensor, box_regression: Tensor, proposals: list[Tensor], image_shapes: ImageSizes
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        counts = [len(some) for some in proposals]
        classes = class_logits.shape[1]
        # Class 0 is the background. Each other class of each proposal is a candidate.
        decoded = self.box_coder.decode(box_regression, proposals).reshape(sum(counts), classes, 4)[:, 1:]
        probabilities = class_logits.softmax(-1)[:, 1:]
        boxes = _clipped(pad_sequence(decoded.split(counts), batch_first=True).flatten(1, 2), image_shapes)
        scores = pad_sequence(list(probabilities.split(counts)), batch_first=True, padding_value=-torch.inf)
        labels = torch.arange(1, classes, device=scores.device).expand_as(scores).flatten(1)
        scores = scores.flatten(1)

        eligible = _large_enough(boxes, LEAST_DETECTION_SIDE) & (scores > self.score_thresh)
        masked = scores.where(eligible, -torch.inf)
        kept = nms(boxes, masked, self.nms_thresh, self.detections_per_img, labels, backend=self.backend)
        kept_boxes, kept_scores, kept_labels = _per_image(kept, boxes, scores, labels)
        return kept_boxes, kept_scores, kept_labels


def _clipped(boxes: Tensor, image_sizes: ImageSizes) -> Tensor:
    """`[B, N, 4]` corners, each within its own image."""
    return torch.stack([clip_boxes_to_image(some, size) for some, size in zip(boxes, image_sizes, strict=True)])


def _large_enough(boxes: Tensor, least_side: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= least_side).all(-1)


def _per_image(kept: Tensor, *tensors: Tensor) -> list[list[Tensor]]:
    """The kept rows of each `[B, N, ...]` tensor, as the lists that torchvision passes on. It waits for a GPU."""
    indices = [row[:count] for row, count in zip(kept, (kept >= 0).sum(1).tolist(), strict=True)]
    return [[rows[some] for rows, some in zip(tensor, indices, strict=True)] for tensor in tensors]
