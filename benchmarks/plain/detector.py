"""A Faster R-CNN on torchvision's own anchors, matcher, samplers, NMS and RoIAlign, with one of our detectors' weights.

It takes lists of images and of torchvision's target dictionaries. Class 0 is the background, as torchvision has it.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead, concat_box_prediction_layers
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import clip_boxes_to_image

from benchmarks.plain.quality import quality_losses, scored_by_quality
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.matching import TIE


def stock_copy(ours):
    """The detector on the CPU with no layer swapped for a faster one, and with the same layers frozen."""
    copy = FasterRcnn(ours.settings)
    copy.load_state_dict(ours.state_dict())
    for parameter, own in zip(copy.parameters(), ours.parameters(), strict=True):
        parameter.requires_grad_(own.requires_grad)
    for layer in copy.modules():
        layer._forward_pre_hooks.clear()
    return copy


class TieMatcher(Matcher):
    """torchvision's, except that rounding does not choose among an object's best anchors."""

    def set_low_quality_matches_(self, matches, all_matches, overlaps):
        best = overlaps.amax(1, keepdim=True)
        tied = ((overlaps >= best * (1 - TIE)) & (overlaps > 0)).any(0)
        matches[tied] = all_matches[tied]


class CentredAnchors(AnchorGenerator):
    """torchvision's, with our shapes, and with strides that are stated and not derived from the image's size."""

    def __init__(self, ours):
        super().__init__(((1,),) * len(ours.strides), ((1.0,) * ours.per_cell,) * len(ours.strides))
        self.strides = ours.strides
        self.cell_anchors = [offsets + stride / 2 for offsets, stride in zip(ours.offsets, ours.strides, strict=True)]

    def forward(self, images, levels):
        cells = [anchors.to(levels[0].device) for anchors in self.cell_anchors]
        self.cell_anchors = cells
        strides = [[stride, stride] for stride in self.strides]
        try:
            grids = self.grid_anchors([level.shape[-2:] for level in levels], strides)
        except TypeError:  # newer releases take the shapes as an argument
            grids = self.grid_anchors([level.shape[-2:] for level in levels], strides, cells)
        return [torch.cat(grids)] * len(images.image_sizes)


class PlainDetector(nn.Module):
    """Subclasses give `maps`, `embed`, `predict` and `class_loss`."""

    def __init__(self, stock):
        super().__init__()
        self.settings = stock.settings
        self.level_names = stock.backbone.levels
        self.multiple = stock.backbone.multiple
        self.register_buffer("mean", stock.backbone.mean)
        self.register_buffer("std", stock.backbone.std)
        self.padder = GeneralizedRCNNTransform(1, 1, [0], [1])

        rpn, head = stock.settings.rpn, stock.settings.head
        layers = RPNHead(1, 1)
        layers.conv[0][0], layers.cls_logits, layers.bbox_pred = (
            stock.rpn.conv,
            stock.rpn.objectness,
            stock.rpn.regressor,
        )
        before = {"training": rpn.train_proposals[0], "testing": rpn.test_proposals[0]}
        after = {"training": rpn.train_proposals[1], "testing": rpn.test_proposals[1]}
        anchors = CentredAnchors(stock.rpn.anchors)
        self.rpn = RegionProposalNetwork(anchors, layers, rpn.positive_iou, 0.3, 256, 0.5, before, after, rpn.nms_iou)
        self.rpn.proposal_matcher = TieMatcher(rpn.positive_iou, 0.3, allow_low_quality_matches=True)
        testing = head.min_score, head.nms_iou, head.max_detections
        self.roi = RoIHeads(None, None, None, 0.5, 0.5, head.samples, head.foreground_fraction, None, *testing)

    def compile_networks(self):
        """torch.compile takes the layers of fixed shape. torchvision's matching and sampling would break its graphs."""
        self.maps = torch.compile(self.maps, dynamic=False)
        self.rpn.head.compile(dynamic=False)

    def batch(self, images):
        normalised = [(image - self.mean) / self.std for image in images]
        padded = self.padder.batch_images(normalised, self.multiple).contiguous(memory_format=torch.channels_last)
        return ImageList(padded, [tuple(image.shape[1:]) for image in images])

    def levels(self, maps):
        return [maps[name] for name in self.level_names]

    def rpn_outputs(self, images, levels):
        objectness, deltas = concat_box_prediction_layers(*self.rpn.head(levels))
        return objectness.float(), deltas.float(), self.rpn.anchor_generator(images, levels)

    def propose(self, images, levels):
        """The proposals of each image, and the RPN's outputs. All levels compete in one NMS, as ours do."""
        objectness, deltas, anchors = output = self.rpn_outputs(images, levels)
        boxes = self.rpn.box_coder.decode(deltas.detach(), anchors).view(len(anchors), -1, 4)
        proposals, self.qualities = self.rpn.filter_proposals(boxes, objectness, images.image_sizes, [len(anchors[0])])
        return proposals, output

    def sample_anchors(self, images, anchors, targets):
        """Masks over all images' anchors of the drawn and of the positive ones, and each anchor's wanted deltas."""
        usable = torch.ones_like(anchors[0][:, 0], dtype=torch.bool)
        if self.settings.rpn.ignore_border_anchors:
            usable = (anchors[0] == clip_boxes_to_image(anchors[0], images.image_sizes[0])).all(1)
        inside = [some[usable] for some in anchors]
        labels, boxes = self.rpn.assign_targets_to_anchors(inside, targets)
        positive, negative = (torch.cat(masks).bool() for masks in self.rpn.fg_bg_sampler(labels))
        rows = usable.repeat(len(anchors)).nonzero()[:, 0]
        return rows[positive | negative], rows[positive], torch.cat(self.rpn.box_coder.encode(boxes, inside))[positive]

    def rpn_losses(self, images, output, targets):
        if self.settings.rpn.loss == "quality":
            return quality_losses(output, targets, self.rpn.box_coder)
        objectness, deltas, anchors = output
        drawn, positive, wanted = self.sample_anchors(images, anchors, targets)
        labels = torch.zeros_like(objectness[:, 0]).index_fill_(0, positive, 1)
        errors = F.smooth_l1_loss(deltas[positive], wanted, reduction="sum", beta=self.settings.rpn.smooth_l1_beta)
        return {
            "rpn_class": F.binary_cross_entropy_with_logits(objectness[drawn, 0], labels[drawn]),
            "rpn_box": errors / len(drawn),
        }

    def detection_losses(self, images, levels, proposals, output, targets):
        regions, _, labels, wanted = self.roi.select_training_samples(proposals, targets)
        labels, wanted = torch.cat(labels), torch.cat(wanted)
        logits, deltas = self.predict(self.embed(levels, regions))
        rows = labels.nonzero()[:, 0]
        own = deltas.float().unflatten(1, (-1, 4))[rows, labels[rows]]
        errors = F.smooth_l1_loss(own, wanted[rows], reduction="sum", beta=self.settings.head.smooth_l1_beta)
        return self.rpn_losses(images, output, targets) | {
            "class": self.class_loss(logits, labels),
            "box": errors / len(labels),
        }

    @torch.no_grad()
    def detect(self, images):
        images = self.batch(images)
        levels = self.levels(self.maps(images.tensors))
        proposals, _ = self.propose(images, levels)
        logits, deltas = self.predict(self.embed(levels, proposals))
        return self.detections(logits.float(), deltas.float(), proposals, images.image_sizes)

    def detections(self, logits, deltas, proposals, sizes):
        """For the latest proposals."""
        if self.settings.rpn.loss == "quality":
            return scored_by_quality(self.roi, logits, deltas, proposals, self.qualities, sizes)
        return self.roi.postprocess_detections(logits, deltas, proposals, sizes)


class PlainDenseDetector(PlainDetector):
    """With torchvision's head of two dense layers. Subclasses give `maps` and `pool`."""

    def __init__(self, stock):
        super().__init__(stock)
        head = stock.head
        self.mlp = TwoMLPHead(1, 1)
        self.mlp.fc6, self.mlp.fc7 = head.fc6, head.fc7
        self.predictor = FastRCNNPredictor(head.fc7.out_features, head.classifier.out_features)
        for name, tensor in head.classifier.state_dict().items():
            self.predictor.cls_score.state_dict()[name].copy_(tensor.roll(1, 0))
            self.predictor.bbox_pred.state_dict()[name][4:] = head.regressor.state_dict()[name]

    def dense(self, pooled):
        hidden = F.dropout(self.mlp.fc6(pooled.flatten(1)).relu(), self.settings.head.dropout, self.training)
        return F.dropout(self.mlp.fc7(hidden).relu(), self.settings.head.dropout, self.training)

    def embed(self, levels, boxes):
        return self.dense(self.pool([level.float() for level in levels], boxes))

    def predict(self, embeddings):
        return self.predictor(embeddings)

    def class_loss(self, logits, labels):
        return F.cross_entropy(logits, labels)
