"""A detector as ONNX. The graph is traced from the detector's own code; only the resizing is written again."""

import contextlib
import json
import logging
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch
from onnxscript import opset18 as op
from torch import Tensor, nn

from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.layers import SkipInit
from daod.detector.structures import Detections, full_canvas
from daod.errors import DaodError
from daod.inference.onnx_resizing import resizing_model
from daod.inference.tiles import tiles_of
from daod.loading.images import input_size
from daod.runtime.files import replacing
from daod.runtime.progress import say

FORMAT = 1  # of the file's inputs, outputs and metadata
OPSET = 18
TRACED_BATCH, TRACED_SIZE = 3, (643, 481)  # stand for any, so they are unlike every size that the network has


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """The options of `daod export`."""

    batch: int | Literal["any"] | None = None
    size: tuple[int, int] | None = None
    half: bool = False

    def __post_init__(self) -> None:
        if self.batch not in (None, "any") and not _is_count(self.batch):
            raise DaodError(f"--batch must be `any` or a number from 1 up, not {self.batch!r}")
        if self.size is not None and (np.shape(self.size) != (2,) or not all(map(_is_count, self.size))):
            raise DaodError(f"--size must be a width and a height in pixels, not {self.size!r}")

    @property
    def batched(self) -> bool:
        return self.batch is not None or self.size is not None

    def input_shape(self) -> list[int | str]:
        width, height = self.size or ("width", "height")
        batch = "batch" if self.batch == "any" else self.batch or 1
        return [batch, height, width, 3] if self.batched else [height, width, 3]


class _Detecting(nn.Module):
    """The graph of one image, whose outputs have a row for each detection."""

    outputs: tuple[str, ...] = ("boxes", "labels", "scores")

    def __init__(self, detector: FasterRcnn) -> None:
        super().__init__()
        self.detector = detector

    def detections(self, pixels: Tensor) -> Detections:
        return self.detector.detections(self.detector(full_canvas(pixels)))

    def forward(self, pixels: Tensor, zoom: Tensor) -> tuple[Tensor, ...]:
        boxes, labels, scores, valid = self.detections(pixels)
        return boxes[valid] * zoom, labels[valid], scores[valid]


class _DetectingPadded(_Detecting):
    """The graph of a batch, whose outputs have as many rows as an image can have detections."""

    outputs = ("boxes", "labels", "scores", "counts")

    def forward(self, pixels: Tensor, zoom: Tensor) -> tuple[Tensor, ...]:
        boxes, labels, scores, valid = self.detections(pixels)
        return (boxes * zoom).where(valid[..., None], 0), labels.where(valid, -1), scores.where(valid, 0), valid.sum(1)


def _stock_copy(detector: FasterRcnn) -> FasterRcnn:
    """The detector on the CPU, without the layers that were swapped in for speed."""
    with SkipInit():
        copy = FasterRcnn(detector.settings, "torch")
    copy.load_state_dict(detector.state_dict())
    return copy.requires_grad_(False).eval()


def _halve_precision(detector: FasterRcnn) -> None:
    """Put the layers in float16. Anchors and boxes stay in float32, since float16 cannot hold a coordinate."""
    for parameter in detector.parameters():
        parameter.data = parameter.data.half()
    for layer in detector.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.half()
        elif isinstance(layer, nn.Conv2d | nn.Linear | nn.LayerNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    if not all(tensor.isfinite().all() for tensor in detector.state_dict().values()):
        raise DaodError("--half: this model has weights that are too large for float16")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's warnings and its dumps of a failed graph are about its own workings."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(None):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """GELU in the order that onnxruntime fuses into one pass over the map. The exporter's own order takes five."""

    def number(value: float) -> Any:
        return op.CastLike(op.Constant(value_float=value), x)

    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, number(3.0)), number(0.044715)))
        gate = op.Tanh(op.Mul(cubic, number(math.sqrt(2 / math.pi))))
    else:
        gate = op.Erf(op.Div(x, number(math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(gate, number(1.0))), number(0.5))


def _traced(detector: FasterRcnn, options: GraphOptions) -> onnx.ModelProto:
    """The graph from resized `pixels`, and the `zoom` that leads back to the images' own, to the detections."""
    settings = detector.settings
    width, height = input_size(*options.size, settings) if options.size else TRACED_SIZE
    batch = TRACED_BATCH if options.batch == "any" else options.batch or 1
    free_axes = {} if options.size else {2: "rows", 3: "columns"}
    if options.batch == "any":
        free_axes[0] = "batch"
    module = _DetectingPadded(detector) if options.batched else _Detecting(detector)
    with _quiet():
        program = torch.onnx.export(
            module.eval(),
            (torch.empty(batch, 3, height, width), torch.ones(4)),
            input_names=["pixels", "zoom"],
            output_names=module.outputs,
            dynamic_shapes=(free_axes, None) if free_axes else None,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.gelu.default: _gelu},
            verbose=False,
        )
    assert program
    model = program.model_proto
    axes = model.graph.input[0].type.tensor_type.shape.dim
    if any(axes[axis].dim_param != name for axis, name in free_axes.items()):  # the exporter fixes them in silence
        raise torch.onnx.OnnxExporterError("its layers depend on the size of their input")
    return model


def _refusal(detector: FasterRcnn, options: GraphOptions, error: BaseException) -> DaodError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    has_free_axes = options.size is None or options.batch == "any"
    advice = "\nIt may export with fixed shapes: give --size WIDTH HEIGHT, and a number if you give --batch."
    network = detector.settings.backbone or detector.settings.network
    return DaodError(f"torch cannot export this model on {network} to ONNX: {cause}" + advice * has_free_axes)


def _tidy(model: onnx.ModelProto, class_count: int) -> None:
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
        if node.op_type == "Unique":
            # NMS lists the labels that occur. They are all the classes, and a constant has a fixed shape.
            labels = onnx.numpy_helper.from_array(np.arange(class_count, dtype=np.int64))
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output[:1], node.name, value=labels))


def export_onnx(detector: FasterRcnn, path: Path, options: GraphOptions) -> None:
    settings = detector.settings
    say("Exporting, which takes up to a minute")
    stock = _stock_copy(detector)
    if options.half:
        _halve_precision(stock)
    try:
        detecting = _traced(stock, options)
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(detector, options, error) from error
    _tidy(detecting, len(settings.classes))
    with _quiet():
        resizing = resizing_model(detecting, settings, options.input_shape())
    whole = onnx.compose.merge_models(resizing, detecting, [("pixels", "pixels"), ("zoom", "zoom")])
    onnx.helper.set_model_props(whole, {"format": str(FORMAT), "classes": json.dumps(settings.classes)})
    with replacing(path) as partial:
        partial.write_bytes(whole.SerializeToString())
    if settings.image_size and (options.size is None or tiles_of(*options.size, settings)):
        width, height = settings.image_size
        say(f"The graph cuts no tiles. It suits images of about {width}×{height}, and shrinks larger ones as a whole")
