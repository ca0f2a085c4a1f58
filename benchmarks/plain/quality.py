"""The RPN's quality loss, and the scores that it gives, image by image on torchvision's operators."""

import torch
import torch.nn.functional as F
from torchvision.ops import batched_nms, box_area, box_convert, box_iou, clip_boxes_to_image, generalized_box_iou_loss

from daod.detector.losses import ANCHORS_PER_OBJECT, LEAST_OBJECTS


def best_anchors(objects, anchors):
    """The rows of the objects and of the anchors in each assigned pair."""
    if not len(objects):
        return torch.zeros(2, 0, dtype=torch.long, device=anchors.device)
    own, theirs = (box_convert(boxes, "xyxy", "cxcywh")[:, :2] for boxes in (objects, anchors))
    distances = (own[:, None] - theirs).square().sum(2) / (box_area(objects)[:, None] + 1)
    fits = box_iou(objects, anchors) / (1 + distances)
    among_best = torch.zeros_like(fits, dtype=torch.bool).scatter_(1, fits.topk(ANCHORS_PER_OBJECT).indices, True)
    return (among_best & (fits > 0) & (fits == fits.amax(0))).nonzero().T


def quality_losses(output, targets, coder, taught_objectness=None):
    objectness, deltas, anchors = output
    objectness, deltas = objectness.view(len(anchors), -1), deltas.view(len(anchors), -1, 4)
    wanted, box_losses = torch.zeros_like(objectness), []
    for image, target in enumerate(targets):
        objects, rows = best_anchors(target["boxes"], anchors[image])
        boxes = coder.decode_single(deltas[image, rows], anchors[image][rows])
        wanted[image, rows] = box_iou(boxes.detach(), target["boxes"][objects]).diagonal()
        box_losses.append(generalized_box_iou_loss(boxes, target["boxes"][objects]))
    if taught_objectness is not None:
        wanted = taught_objectness.view_as(objectness).sigmoid()
    entropies = F.binary_cross_entropy_with_logits(objectness, wanted, reduction="none")
    count = max(sum(map(len, box_losses)), LEAST_OBJECTS * ANCHORS_PER_OBJECT)
    return {
        "rpn_class": (entropies * (objectness.sigmoid() - wanted).square()).sum() / count,
        "rpn_box": torch.cat(box_losses).sum() / count,
    }


def scored_by_quality(roi, logits, deltas, proposals, qualities, sizes):
    """As `RoIHeads.postprocess_detections`, with each proposal's quality in its scores."""
    counts = [len(some) for some in proposals]
    chances, refined = logits.softmax(1).split(counts), roi.box_coder.decode(deltas, proposals).split(counts)
    found = []
    for chance, boxes, quality, size in zip(chances, refined, qualities, sizes, strict=True):
        rows, classes = (chance[:, 1:] > roi.score_thresh).nonzero().T
        labels = classes + 1
        kept_boxes = clip_boxes_to_image(boxes[rows, labels], size)
        scores = (chance[rows, labels] * quality[rows]).sqrt()
        kept = batched_nms(kept_boxes, scores, labels, roi.nms_thresh)[: roi.detections_per_img]
        found.append((kept_boxes[kept], scores[kept], labels[kept]))
    return tuple(map(list, zip(*found, strict=True)))
