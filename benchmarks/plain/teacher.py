"""The default method's step, with or without its teacher."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection._utils import Matcher
from torchvision.ops import FeaturePyramidNetwork, box_iou

from benchmarks.plain.detector import PlainDenseDetector, stock_copy
from benchmarks.plain.quality import quality_losses
from daod_kernels.pyramid_roi_align.reference import pyramid_roi_align


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1))


class PlainPyramidDetector(PlainDenseDetector):
    def __init__(self, stock):
        super().__init__(stock)
        self.body = stock.backbone.body
        self.pyramid = FeaturePyramidNetwork([1] * len(self.level_names), 1)
        self.pyramid.inner_blocks = nn.ModuleList(map(ChannelsLast, stock.backbone.lateral))
        self.pyramid.layer_blocks = stock.backbone.smooth

    def maps(self, x):
        return self.pyramid(dict(zip(self.level_names, self.body(x), strict=True)))

    def pool(self, levels, boxes):
        """torchvision's RoIAlign on each level in turn. Its MultiScaleRoIAlign has no `aligned`."""
        return pyramid_roi_align(levels, boxes, 7, self.settings.strides, aligned=True)


class PlainTeacher(nn.Module):
    def __init__(self, trainer):
        super().__init__()
        self.student = PlainPyramidDetector(stock_copy(trainer.detector))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.decay = trainer.techniques["ema"].rule.decay
        self.distillation = trainer.context.stage.keyed_techniques().get("distillation")
        if self.distillation:
            self.teacher.roi.score_thresh = self.distillation.threshold

    def train(self, mode=True):
        super().train(mode)
        self.teacher.eval()
        return self

    def compile_networks(self):
        self.student.compile_networks()
        self.teacher.compile_networks()

    def detect(self, images):
        return self.student.detect(images)

    @torch.no_grad()
    def stepped(self):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.student.parameters()), 1 - self.decay)

    @torch.no_grad()
    def teach(self, images):
        """The teacher's RPN outputs; and for each image its proposals, logits, deltas and pseudo-labels."""
        teacher = self.teacher
        images = teacher.batch(images)
        levels = teacher.levels(teacher.maps(images.tensors))
        proposals, output = teacher.propose(images, levels)
        logits, deltas = (part.float() for part in teacher.predict(teacher.embed(levels, proposals)))
        boxes, _, _ = teacher.detections(logits, deltas, proposals, images.image_sizes)
        counts = [len(some) for some in proposals]
        return output, proposals, logits.split(counts), deltas.split(counts), [{"boxes": some} for some in boxes]

    def draw_regions(self, proposals, targets):
        labels = []
        for boxes, target in zip(proposals, targets, strict=True):
            if len(target["boxes"]):
                labels.append((Matcher(0.5, 0.5)(box_iou(target["boxes"], boxes)) >= 0).long())
            else:
                labels.append(torch.zeros(len(boxes), dtype=torch.long, device=boxes.device))
        return self.student.roi.subsample(labels)

    def distillation_losses(self, batch):
        student = self.student
        (taught_objectness, _, _), proposals, logits, deltas, labels = self.teach(batch["plain_target"])
        images = student.batch(batch["target"])
        levels = student.levels(student.maps(images.tensors))
        temperature = self.distillation.temperature
        output = student.rpn_outputs(images, levels)
        rpn_losses = quality_losses(output, labels, student.rpn.box_coder, taught_objectness / temperature)

        rows = self.draw_regions(proposals, labels)
        boxes, logits, deltas = (
            [some[kept] for some, kept in zip(part, rows, strict=True)] for part in (proposals, logits, deltas)
        )
        own_logits, own_deltas = student.predict(student.embed(levels, boxes))
        wanted = (torch.cat(logits) / temperature).softmax(1)
        classes = wanted.argmax(1)
        objects = classes.nonzero()[:, 0]
        own, taught = (
            part.unflatten(1, (-1, 4))[objects, classes[objects]] for part in (own_deltas, torch.cat(deltas))
        )
        return {
            **{f"distilled_{name}": loss for name, loss in rpn_losses.items()},
            "distilled_class": F.cross_entropy(own_logits, wanted),
            "distilled_box": F.l1_loss(own.float(), taught, reduction="sum") / len(wanted),
        }

    def forward(self, batch):
        student = self.student
        images = student.batch(batch["source"])
        levels = student.levels(student.maps(images.tensors))
        losses = student.detection_losses(images, levels, *student.propose(images, levels), batch["truth"])
        return losses | self.distillation_losses(batch) if self.distillation else losses
