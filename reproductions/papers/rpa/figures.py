"""RPA's Figures 3 and 4 from our models: Grad-CAM, foreground attention, and a t-SNE of the RPN's features."""

from collections.abc import Iterator, Mapping, Sequence

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from daod.data import Dataset
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.heads.dense import DenseHead
from daod.detector.outputs import Depth, Outputs
from daod.detector.structures import Proposals, Targets
from daod.detector.weights import load_model
from daod.loading.batch import single, to_device
from daod.loading.examples import load_example
from daod.loading.sampler import whole_image
from daod.reporting.pages import as_jpeg
from daod.runtime import extras, tensor_files
from daod.runtime.progress import say
from daod.techniques.grad_cam import grad_cam
from daod.techniques.prototypes import by_overlap
from daod.training.run import Run
from reproductions.report.charts import chart, encoded
from reproductions.tables import Strip

PROTOTYPES = "techniques.prototypes.prototypes"
EMBEDDED_IMAGES = 5  # of each domain
POINTS = 40  # of each group
GROUPS = [(domain, kind) for domain in ("source", "target") for kind in ("foreground", "background")]


def _run_on(detector: FasterRcnn, dataset: Dataset, index: int) -> tuple[Outputs, Targets]:
    """The detector's outputs for one image, and that image's true boxes."""
    sample = dataset.samples[index]
    example = load_example(sample, whole_image(index, sample, detector.settings))
    images, truth = to_device(single(example), detector.device)
    return detector(images, Depth.PROPOSALS), truth


def _head(detector: FasterRcnn) -> DenseHead:
    assert isinstance(detector.head, DenseHead)
    return detector.head


def _overlay(outputs: Outputs, heat: Tensor) -> bytes:
    colours = Image.fromarray(matplotlib.colormaps["turbo"](heat.cpu().numpy(), bytes=True)[..., :3])
    image = to_pil_image(outputs.images.pixels[0].cpu())
    return as_jpeg(Image.blend(image, colours.resize(image.size, Image.Resampling.BILINEAR), 0.5))


def _grad_cam(detector: FasterRcnn, outputs: Outputs, truth: Targets) -> bytes:
    boxes = truth.boxes[truth.valid]
    pooled = _head(detector).pool(outputs.levels, boxes[None], None, detector.kernels)
    cams = grad_cam(_head(detector), pooled, truth.labels[truth.valid]).cpu()
    heat = torch.zeros(outputs.images.pixels.shape[2:])
    for (left, top, right, bottom), cam in zip(boxes.round().int().tolist(), cams, strict=True):
        if (inside := heat[top:bottom, left:right]).numel():
            inside.clamp_(min=F.interpolate(cam[None, None], inside.shape, mode="bilinear")[0, 0])
    return _overlay(outputs, heat)


def _attention(outputs: Outputs, prototypes: Tensor) -> bytes:
    hidden = outputs.rpn.hidden[0][0]
    _, foreground = prototypes.to(hidden.device)
    cosines = F.cosine_similarity(hidden, foreground[:, None, None], dim=0)
    return _overlay(outputs, (cosines - cosines.min()) / (cosines.max() - cosines.min() + 1e-8))


def _groups(detector: FasterRcnn, dataset: Dataset) -> Iterator[np.ndarray]:
    """Unit features (Eq. 5) of foreground and of background regions, each group reduced by spherical k-means."""
    from sklearn.cluster import KMeans

    foreground, background = [], []
    for index in range(0, len(dataset), -(-len(dataset) // EMBEDDED_IMAGES)):
        outputs, truth = _run_on(detector, dataset, index)
        boxes = torch.cat([truth.boxes, outputs.proposals.boxes[:, :POINTS]], 1)
        valid = torch.cat([truth.valid, outputs.proposals.valid[:, :POINTS]], 1)
        pooled = _head(detector).pool(outputs.levels, boxes, None, detector.kernels)
        features = F.normalize(detector.rpn.hidden(pooled).mean((2, 3)))
        groups = by_overlap(Proposals(boxes, valid), truth)
        foreground.append(features[groups.foreground[0]])
        background.append(features[groups.background[0]])
    for group in (foreground, background):
        rows = torch.cat(group).unique(dim=0).cpu().numpy()
        if len(rows) > POINTS:
            rows = KMeans(POINTS, n_init=1, random_state=0).fit(rows).cluster_centers_
        yield rows


def _embedding(detector: FasterRcnn, source: Dataset, test: Dataset) -> bytes:
    from sklearn.manifold import TSNE

    groups = [*_groups(detector, source), *_groups(detector, test)]
    figure, (axes,) = chart(1, width=4, height=4.2)
    if len(rows := np.concatenate(groups)) > 3:
        points = TSNE(perplexity=min(20, len(rows) - 1), metric="cosine", init="random", random_state=0).fit_transform(
            rows
        )
        for (domain, kind), some in zip(GROUPS, np.split(points, np.cumsum(list(map(len, groups)))[:-1]), strict=True):
            colour, marker = "C0" if domain == "source" else "C3", "o" if kind == "foreground" else "x"
            axes.scatter(some[:, 0], some[:, 1], 14, colour, marker=marker, label=f"{domain} {kind}")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.set(xticks=[], yticks=[])
    return encoded(figure, "jpeg")


def _drawn(run: Run, test: Dataset, shown: Sequence[int]) -> dict[str, bytes]:
    """One model's pictures by name. They are kept beside it, since each takes a pass through it."""
    path = run.stage_folders[-1] / f"pictures-{test.fingerprint}.safetensors"
    has_tsne = extras.is_installed("tsne")
    if not path.exists() or (has_tsne and "embedding" not in tensor_files.mapped_tensors(path)):
        detector = load_model(run.checkpoints[-1], run.machine)
        files = {"embedding": _embedding(detector, run.source, test)} if has_tsne else {}
        if (prototypes := tensor_files.load(run.checkpoints[-1], "checkpoint")[0].get(PROTOTYPES)) is not None:
            for index in shown:
                outputs, truth = _run_on(detector, test, index)
                files[f"cam{index}"] = _grad_cam(detector, outputs, truth)
                files[f"attention{index}"] = _attention(outputs, prototypes)
        tensor_files.save(
            path,
            "pictures",
            {name: torch.frombuffer(bytearray(file), dtype=torch.uint8) for name, file in files.items()},
        )
    return {name: tensor.numpy().tobytes() for name, tensor in tensor_files.load(path, "pictures")[0].items()}


@torch.no_grad()
def pictures(runs: Mapping[str, Run], test: Dataset, shown: Sequence[int]) -> list[tuple[str, list[Strip]]]:
    drawn = {name: _drawn(run, test, shown) for name, run in runs.items()}
    found: list[tuple[str, list[Strip]]] = []
    if embeddings := [(name, files["embedding"]) for name, files in drawn.items() if "embedding" in files]:
        found.append(("t-SNE of the RPN's features", [embeddings]))
    else:
        say(f"The report has no t-SNE. For that, run {extras.install_command('tsne')} and then this command again")
    for name, files in [(name, files) for name, files in drawn.items() if files.keys() - {"embedding"}][-1:]:
        kinds = {"cam": "Grad-CAM in each true box", "attention": "Likeness to the foreground prototype"}
        strips = [[(caption, files[f"{kind}{index}"]) for index in shown] for kind, caption in kinds.items()]
        found.append((f"Grad-CAM and foreground attention: {name}", strips))
    return found
