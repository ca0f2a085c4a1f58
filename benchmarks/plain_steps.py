"""Both papers' steps from stock torchvision and open_clip parts. Benchmarks time them, and tests check them."""

import copy

import open_clip
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.models.detection import _utils as detection
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import (
    AnchorGenerator,
    RegionProposalNetwork,
    RPNHead,
    concat_box_prediction_layers,
)
from torchvision.ops import box_iou, clip_boxes_to_image, roi_align

from benchmarks import plain_operators
from daod.detector.conv import Conv


def stock(module):
    """A copy with torch's own convolution in place of ours."""
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, Conv):
            layer.__class__ = nn.Conv2d
    return module


def reverse(x):
    return 2 * x.detach() - x


class PlainDetector(nn.Module):
    """Class 0 is the background here, as torchvision has it."""

    def __init__(self, ours):
        super().__init__()
        self.settings, self.mean, self.std = ours.settings, ours.backbone.mean, ours.backbone.std
        rpn, head = ours.settings.rpn, ours.settings.head
        anchors = AnchorGenerator((rpn.anchor_sizes,), (rpn.anchor_ratios,))
        anchors.cell_anchors = [ours.rpn.anchors([torch.zeros(1, 1, 1, 1)])]  # centred, and not rounded
        before, after = ({"training": rpn.train_proposals[i], "testing": rpn.test_proposals[i]} for i in (0, 1))
        layers = RPNHead(ours.rpn.conv.in_channels, len(anchors.cell_anchors[0]))
        self.rpn = RegionProposalNetwork(anchors, layers, rpn.positive_iou, 0.3, 256, 0.5, before, after, rpn.nms_iou)
        own = ours.rpn.conv, ours.rpn.objectness, ours.rpn.regressor
        for layer, same in zip((layers.conv[0][0], layers.cls_logits, layers.bbox_pred), own, strict=True):
            layer.load_state_dict(same.state_dict())
        testing = head.min_score, head.nms_iou, head.detections
        self.roi = RoIHeads(None, None, None, 0.5, 0.5, head.samples, head.foreground_fraction, None, *testing)

    def batch(self, images):
        normalised = torchvision.transforms.functional.normalize(torch.stack(images) / 255, self.mean, self.std)
        return ImageList(normalised, [image.shape[1:] for image in images])

    def propose(self, images, top):
        objectness, deltas = concat_box_prediction_layers(*self.rpn.head([top]))
        anchors = self.rpn.anchor_generator(images, [top])
        boxes = self.rpn.box_coder.decode(deltas.detach(), anchors).view(len(top), -1, 4)
        proposals, _ = self.rpn.filter_proposals(boxes, objectness, images.image_sizes, [len(anchors[0])])
        return proposals, (objectness, deltas, anchors)

    def detection_losses(self, images, top, proposals, output, truth):
        targets = [{"boxes": objects.boxes, "labels": objects.labels + 1} for objects in truth]
        regions, _, labels, wanted = self.roi.select_training_samples(proposals, targets)
        labels, wanted = torch.cat(labels), torch.cat(wanted)
        logits, deltas = self.predict(self.embed(top, regions))
        rows = labels.nonzero()[:, 0]
        errors = deltas.unflatten(1, (-1, 4))[rows, labels[rows]] - wanted[rows]
        box = F.smooth_l1_loss(errors, 0 * errors.detach(), reduction="sum", beta=self.settings.head.smooth_l1_beta)
        return self.rpn_losses(images, *output, targets) | {
            "class": self.class_loss(logits, labels),
            "box": box / len(labels),
        }

    def rpn_losses(self, images, objectness, deltas, anchors, targets):
        usable = torch.ones_like(anchors[0][:, 0], dtype=torch.bool)
        if self.settings.rpn.ignore_border_anchors:
            usable = (anchors[0] == clip_boxes_to_image(anchors[0], images.image_sizes[0])).all(1)
        anchors, rows = [some[usable] for some in anchors], usable.repeat(len(anchors))
        labels, boxes = self.rpn.assign_targets_to_anchors(anchors, targets)
        wanted = torch.cat(self.rpn.box_coder.encode(boxes, anchors))
        positive, negative = (torch.cat(masks).bool() for masks in self.rpn.fg_bg_sampler(labels))
        drawn, beta = positive | negative, self.settings.rpn.smooth_l1_beta
        return {
            "rpn_class": F.binary_cross_entropy_with_logits(objectness[rows][drawn, 0], positive[drawn].float()),
            "rpn_box": F.smooth_l1_loss(deltas[rows][positive], wanted[positive], reduction="sum", beta=beta)
            / drawn.sum(),
        }

    @torch.no_grad()
    def detect(self, images):
        images = self.batch(images)
        top = self.maps(images.tensors)["top"]
        proposals, _ = self.propose(images, top)
        return self.roi.postprocess_detections(*self.predict(self.embed(top, proposals)), proposals, images.image_sizes)


class PlainRpa(PlainDetector):
    TAPS = {4: "pool1", 9: "pool2", 13: "relu3_2", 20: "relu4_2", 29: "top"}  # noqa: RUF012

    def __init__(self, trainer):
        super().__init__(ours := trainer.detector)
        width, head = ours.settings.width, ours.head
        widths = [size if size == "M" else size * width // 64 for size in torchvision.models.vgg.cfgs["D"][:-1]]
        self.features = torchvision.models.vgg.make_layers(widths)
        self.features.load_state_dict(ours.backbone.features.state_dict())
        self.mlp = TwoMLPHead(head.fc6.in_features, head.fc6.out_features)
        self.mlp.load_state_dict({name: tensor for name, tensor in head.state_dict().items() if name.startswith("fc")})
        self.predictor = FastRCNNPredictor(head.fc7.out_features, head.classifier.out_features)
        for name, tensor in head.classifier.state_dict().items():
            self.predictor.cls_score.state_dict()[name].copy_(tensor.roll(1, 0))
            self.predictor.bbox_pred.state_dict()[name][4:] = head.regressor.state_dict()[name]
        self.adversarial = trainer.techniques["Adversarial"].settings
        self.discriminators = stock(trainer.techniques["Adversarial"].networks)
        self.prototypes = copy.deepcopy(trainer.techniques["Prototypes"].prototypes)

    def maps(self, x, style=None):
        maps = {}
        for index, layer in enumerate(self.features):
            x = layer(x)
            if style and index in (4, 9):
                (deviation, mean), wanted = (
                    torch.std_mean(m.detach(), (2, 3), keepdim=True) for m in (x, style[self.TAPS[index]])
                )
                x = (x - mean) / (deviation + 1e-5) * (wanted[0] + 1e-5) + wanted[1]
            if index in self.TAPS:
                maps[self.TAPS[index]] = x
        return maps

    def dense(self, pooled):
        hidden = F.dropout(self.mlp.fc6(pooled.flatten(1)).relu(), self.settings.head.dropout, self.training)
        return F.dropout(self.mlp.fc7(hidden).relu(), self.settings.head.dropout, self.training)

    def embed(self, top, boxes):
        return self.dense(roi_align(top, boxes, 7, 1 / 16))

    def predict(self, embeddings):
        return self.predictor(embeddings)

    def class_loss(self, logits, labels):
        return F.cross_entropy(logits, labels)

    def alignment(self, top, proposals, objects):
        matches = detection.Matcher(0.7, 0.3)(box_iou(objects.boxes, proposals))
        background, foreground = (
            (mask := rows.nonzero()[:, 0])[torch.randperm(len(mask))] for rows in (matches == -1, matches >= 0)
        )
        pooled = roi_align(top, [proposals[torch.cat([foreground, background[: len(foreground)]])]], 7, 1 / 16)
        chosen = pooled[: len(foreground)].detach().requires_grad_()
        logits = self.predictor(self.dense(chosen))[0].gather(1, objects.labels[matches[foreground], None] + 1)
        cam = (torch.autograd.grad(logits.sum(), chosen)[0].mean((2, 3), keepdim=True) * chosen.detach()).sum(1).relu()
        cam = (cam - cam.amin((1, 2), keepdim=True)) / (cam.amax((1, 2), keepdim=True) + 1e-8)
        labels = (torch.arange(len(pooled), device=top.device) < len(cam)).long()
        cam = F.pad(cam, (0, 0, 0, 0, 0, len(pooled) - len(cam)))
        return 0.1 * plain_operators.prototype_loss(self.rpn.head.conv(pooled), labels, self.prototypes, cam)

    def forward(self, source, truth, target, pseudo_labels):
        images, target_images = self.batch(source), self.batch(target)
        target_maps = self.maps(target_images.tensors)
        maps = self.maps(images.tensors, target_maps)
        proposals, output = self.propose(images, maps["top"])
        losses = self.detection_losses(images, maps["top"], proposals, output, truth)
        losses |= adversarial_losses(self.adversarial, self.discriminators, maps, target_maps)
        target_proposals, _ = self.propose(target_images, target_maps["top"])
        return losses | {
            "alignment_source": self.alignment(maps["top"], proposals[0], truth[0]),
            "alignment_target": self.alignment(target_maps["top"], target_proposals[0], pseudo_labels[0]),
        }


def adversarial_losses(settings, networks, *domains):
    losses = {}
    for one in settings.discriminators:
        for label, (name, maps) in enumerate(zip(("source", "target"), domains, strict=True)):
            logits = networks[one.map](reverse(maps[one.map]))
            wanted = torch.full_like(logits, label)
            loss = (
                F.mse_loss(logits.sigmoid(), wanted)
                if "pixel" in one.design
                else F.binary_cross_entropy_with_logits(logits, wanted)
            )
            losses[f"adversarial_{one.map}_{name}"] = settings.weight * one.weight * loss
    return losses


class PlainDaPro(PlainDetector):
    def __init__(self, trainer, clip):
        """`clip` is the open_clip model whose weights the trainer's detector started from."""
        super().__init__(ours := trainer.detector)
        self.clip, self.regressor, self.text = copy.deepcopy(clip), copy.deepcopy(ours.head.regressor), ours.head.text
        trained = ("visual.layer2", "visual.layer3", "visual.layer4", "visual.attnpool")
        tuning = trainer.techniques["Prompts"] if "Prompts" in trainer.techniques else None  # noqa: SIM401
        for name, parameter in self.clip.named_parameters():
            parameter.requires_grad_(
                not tuning and name.startswith(trained) and "bn" not in name and "downsample.1" not in name
            )
        if tuning:
            self.prompts, self.tokens = tuning.settings, copy.deepcopy(tuning.tokens)
        else:
            self.adversarial = trainer.techniques["Adversarial"].settings
            self.discriminators = stock(trainer.techniques["Adversarial"].networks)

    def train(self, mode=True):
        super().train(mode)
        self.clip.eval()
        return self

    def maps(self, x):
        visual = self.clip.visual
        return {"top": visual.layer3(visual.layer2(visual.layer1(visual.stem(x))))}

    def propose(self, images, top):
        top = top - top.mean((2, 3), keepdim=True)
        return super().propose(images, top / (top.square().mean((1, 2, 3), keepdim=True) + 1e-5).sqrt())

    def embed(self, top, boxes):
        return self.clip.visual.attnpool(self.clip.visual.layer4(roi_align(top, boxes, 14, 1 / 16, aligned=True)))

    def predict(self, embeddings):
        logits = plain_operators.prompt_logits(embeddings, self.text[None])[:, 0].roll(1, 1)
        return logits, self.regressor(embeddings).repeat(1, len(self.text))

    def class_loss(self, logits, labels):
        entropy = F.cross_entropy(logits, labels, reduction="none")
        return (entropy * (1 - (-entropy).exp()).clamp_min(1e-7).sqrt() * torch.where(labels == 0, 0.2, 1)).mean()

    def forward(self, source, truth, target):
        images = self.batch(source)
        maps = self.maps(images.tensors)
        losses = self.detection_losses(images, maps["top"], *self.propose(images, maps["top"]), truth)
        return losses | adversarial_losses(
            self.adversarial, self.discriminators, maps, self.maps(self.batch(target).tensors)
        )

    def heads(self):
        """Every prompt whole, at CLIP's full context."""
        shared, own, clip, rows = self.prompts.shared_tokens, self.prompts.domain_tokens, self.clip, []
        texts = [
            f"{'x ' * (shared + own)}{name} in a {word} image."
            for word in self.prompts.domains
            for name in self.settings.classes
        ]
        ids = open_clip.tokenize(texts).to(self.tokens.device)
        for row, words in enumerate(clip.token_embedding(ids)):
            first = shared + own * (2 * row >= len(ids))
            rows.append(
                torch.cat(
                    [words[:1], self.tokens[:shared], self.tokens[first : first + own], words[1 + shared + own :]]
                )
            )
        states = clip.ln_final(
            clip.transformer(torch.stack(rows) + clip.positional_embedding, attn_mask=clip.attn_mask)
        )
        return F.pad(
            (states[range(len(ids)), ids.argmax(1)] @ clip.text_projection).unflatten(0, (2, -1)), (0, 0, 0, 1)
        )

    @torch.no_grad()
    def regions(self, images, truth=None):
        """The embeddings and labels of one domain's draw; -1 on the target."""
        images = self.batch(images)
        proposals, _ = self.propose(images, top := self.maps(images.tensors)["top"])
        if truth is None:
            boxes = [some[torch.randperm(len(some))[: self.settings.head.samples]] for some in proposals]
            return (embeddings := self.embed(top, boxes)), torch.full((len(embeddings),), -1, device=top.device)
        targets = [{"boxes": objects.boxes, "labels": objects.labels + 1} for objects in truth]
        boxes, _, labels, _ = self.roi.select_training_samples(proposals, targets)
        return self.embed(top, boxes), (torch.cat(labels) - 1) % len(self.text)

    def prompt_losses(self, source, truth, target):
        features, labels = map(torch.cat, zip(self.regions(source, truth), self.regions(target), strict=True))
        return {"prompts": plain_operators.prompt_loss(features, self.heads(), labels, self.text)}
