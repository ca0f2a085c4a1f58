import json
import sys
import threading
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.v2.functional import pil_to_tensor

import daod
from daod.cli import main
from daod.detector.backbones.pyramid import Pyramid
from daod.detector.weights import save_model
from daod.inference import batched, inputs, onnx_export, prefetching
from tests import trees


def only_message(said):
    """The one line that a command said beyond what it had read."""
    (message,) = (line for line in said.splitlines() if not line.startswith("Read "))
    return message


def share_found(wanted, boxes, labels, scores, within=0.5):
    """The share of PyTorch's detections that are among these, to so many pixels and points of score."""
    rows = np.column_stack([boxes, 99 * labels, 100 * scores])
    own = torch.column_stack([wanted["boxes"], 99 * wanted["labels"], 100 * wanted["scores"]]).numpy()
    return (np.abs(own[:, None] - rows).max(2).min(1) < within).mean()


@pytest.fixture
def model_file(make_run, tmp_path):
    """An untrained detector with opinions: its scores are spread, so that their order does not hang on rounding."""

    def make(name="teacher"):
        detector = make_run(name).start()
        for layer in (detector.rpn.objectness, *([] if name == "dapro" else [detector.head.classifier])):
            layer.weight.data *= 30
        detector.settings = replace(detector.settings, head=replace(detector.settings.head, min_score=0))
        save_model(detector, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return make


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("predict images model.safetensors --out out", "images: holds no model.safetensors; it is not the folder"),
        ("evaluate images model.safetensors --json", "images: holds no model.safetensors"),
        ("export begun --out out", "begun: holds no model.safetensors; its training has not ended"),
        ("export images/a.png --out out", "a.png: is not a whole safetensors file"),
        ("predict absent images --out out", "absent: no such model file"),
        ("predict model.safetensors begun --out out", "begun: holds no images"),
        ("predict model.safetensors images --out out --min-score 50", "--min-score must be from 0 to 1"),
        ("evaluate model.safetensors images --json", "images: has no box of circle"),
        ("evaluate model.safetensors images --classes dog", "the model has no class 'dog'; it has circle"),
        ("evaluate model.safetensors images --page images/a.png", "a.png: exists already"),
        ("evaluate model.safetensors images --no-page --page out", "--no-page does not go with --page"),
    ],
)
def test_wrong_arguments_get_one_line(arguments, cause, model_file, command, tmp_path, monkeypatch):
    monkeypatch.chdir(model_file().parent)
    trees.image(tmp_path / "images/a.png")
    (tmp_path / "begun/stages").mkdir(parents=True)
    status, printed, said = command(main, *arguments.split())
    assert (status, printed) == (1, "")
    assert cause in only_message(said)
    assert not (tmp_path / "out").exists()


def test_paths_images_and_tensors_give_the_same_upright_predictions(model_file, shapes, tmp_path):
    model, image = daod.load(model_file()), Image.open(shapes["test"] / "images/001.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(turned := tmp_path / "turned.png", exif=exif)
    pixels = pil_to_tensor(image)
    first, *others = model.predict([image, turned, str(turned), Image.open(turned), pixels, pixels / 255])
    for other in (*others, *model.predict(pixels[None])):
        torch.testing.assert_close(other, first, atol=1e-3, rtol=0)
    for bad in (pixels.float(), pixels.permute(1, 2, 0), None):
        with pytest.raises(daod.DaodError, match="An image"):
            model.predict(bad)


def test_arrays_give_the_predictions_of_files_with_the_same_values(model_file, shapes, tmp_path):
    model, file = daod.load(model_file()), shapes["test"] / "images/001.png"
    rgb, grey = (np.asarray(Image.open(file).convert(mode)) for mode in ("RGB", "L"))
    deep = grey.astype(np.uint16) * 3 + 7000  # as a thermal camera gives it
    for name, array in (("grey", grey), ("deep", deep)):
        Image.fromarray(array).save(tmp_path / f"{name}.png")
    from_opencv = np.ascontiguousarray(rgb[..., ::-1])
    cases = {
        file: [rgb, rgb / 255, from_opencv[..., ::-1], np.dstack([rgb, grey]), rgb.astype(np.uint16) * 257],
        tmp_path / "grey.png": [grey, grey[..., None]],
        tmp_path / "deep.png": [deep, deep.astype(">u2"), deep.astype(np.int16)],
    }
    for path, arrays in cases.items():
        wanted = model.predict(path)
        for array in arrays:
            torch.testing.assert_close(model.predict(array), wanted)
    torch.testing.assert_close(list(model.stream(rgb)), model.predict(file))
    torch.testing.assert_close(model.predict(np.stack([rgb, from_opencv])), model.predict([file, from_opencv]))

    def camera():
        buffer = np.empty_like(rgb)
        for frame in [rgb, from_opencv] * 3:
            buffer[:] = frame
            yield buffer

    torch.testing.assert_close(model.predict(camera()), model.predict([rgb, from_opencv] * 3))
    for bad in (rgb.transpose(2, 0, 1), rgb.astype(float), rgb.astype(int), rgb * np.nan, rgb[:0], rgb[0, 0]):
        with pytest.raises(daod.DaodError, match="An image"):
            model.predict(bad)


def test_a_stream_reads_only_a_little_ahead(model_file):
    taken = []
    next(daod.load(model_file()).stream(taken.append(n) or torch.zeros(3, 9, 9) for n in range(10**9)))
    assert len(taken) <= prefetching.AHEAD + batched.MAX_IMAGES + 1


@pytest.mark.parametrize("name", ["teacher", "rpa", pytest.param("dapro", marks=pytest.mark.slow)])
def test_onnxruntime_gives_the_same_detections_at_any_size(name, model_file, command, shapes, tmp_path):
    path, file = model_file(name), tmp_path / "model.onnx"
    status, printed, said = command(main, "export", path, "--out", file)
    assert (status, printed, "The graph cuts no tiles" in said) == (0, "", name == "teacher")
    session, model = onnxruntime.InferenceSession(file), daod.load(path, device="cpu", tiles=False)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(model.classes)
    assert file.stat().st_size < path.stat().st_size + 2e6  # so there is no text encoder
    assert b"site-packages" not in file.read_bytes()
    for size in ((192, 128), (517, 331), (75, 210), (2, 1)):
        image = Image.open(shapes["test"] / "images/001.png").resize(size)
        (wanted,), (boxes, labels, scores) = model.predict(image), session.run(None, {"image": np.asarray(image)})
        assert len(scores) == pytest.approx(len(wanted["scores"]), rel=0.1)
        if size[0] > 2:  # where resizing rounds a pixel the other way, a near tie in suppression can fall differently
            assert share_found(wanted, boxes, labels, scores) >= (1 if size == (192, 128) else 0.8)
    assert "exists already" in command(main, "export", path, "--out", file)[2]


def padded_detections(file, images):
    """For each image, what the file finds in it. The rows after those must be padding."""
    found = []
    outputs = onnxruntime.InferenceSession(file).run(None, {"images": np.stack(images)})
    for boxes, labels, scores, count in zip(*outputs, strict=True):
        assert (boxes.dtype, labels.dtype, scores.dtype) == (np.float32, np.int64, np.float32)
        assert (labels[count:] == -1).all()
        assert not boxes[count:].any() and not scores[count:].any()
        found.append((boxes[:count], labels[:count], scores[:count]))
    return found


@pytest.mark.parametrize(
    ("name", "any_size"),
    [
        ("teacher", False),
        pytest.param("rpa", True, marks=pytest.mark.slow),
        pytest.param("dapro", False, marks=pytest.mark.slow),
    ],
)
def test_a_batched_graph_takes_any_number_of_images(name, any_size, model_file, command, shapes, tmp_path):
    path, file = model_file(name), tmp_path / "model.onnx"
    options = ["--batch", "any"] + ([] if any_size else ["--size", 192, 128])
    assert command(main, "export", path, "--out", file, *options)[0] == 0
    originals = [Image.open(image) for image in sorted((shapes["test"] / "images").iterdir())]
    for count, size, least in ((4, (192, 128), 1), (1, (150, 260) if any_size else (192, 128), 0.8)):
        images = [np.asarray(image.resize(size)) for image in originals[:count]]
        for wanted, found in zip(daod.load(path).predict(images), padded_detections(file, images), strict=True):
            assert len(found[0]) == pytest.approx(len(wanted["scores"]), rel=0.1)
            assert share_found(wanted, *found) >= least


@pytest.mark.parametrize(
    ("name", "half"),
    [
        pytest.param("teacher", False, marks=pytest.mark.slow),
        ("teacher", True),
        ("rpa", True),
        pytest.param("dapro", True, marks=pytest.mark.slow),
    ],
)
def test_a_graph_with_fixed_shapes_gives_the_same_detections_in_either_precision(
    name, half, model_file, command, shapes, tmp_path
):
    path, file = model_file(name), tmp_path / "model.onnx"
    options = ["--size", 192, 128, "--batch", 2, "--max-detections", 30, *["--half"] * half]
    assert command(main, "export", path, "--out", file, *options)[0] == 0

    onnx.checker.check_model(file, full_check=True)
    graph = onnx.load(file).graph
    sizes = [[axis.dim_value for axis in end.type.tensor_type.shape.dim] for end in (*graph.input, *graph.output)]
    assert sizes == [[2, 128, 192, 3], [2, 30, 4], [2, 30], [2, 30], [2]]
    assert not {"NonZero", "Unique", "Shape", "Range", "If", "Loop"} & {node.op_type for node in graph.node}
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    filter_types = {types[node.input[1]] for node in graph.node if node.op_type == "Conv"}
    assert filter_types == {onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.FLOAT}

    images = [np.asarray(Image.open(shapes["test"] / f"images/00{number}.png")) for number in (1, 2)]
    predictions = daod.load(path, max_detections=30).predict(images)
    for wanted, found in zip(predictions, padded_detections(file, images), strict=True):
        assert share_found(wanted, *found) >= (0.8 if half else 1)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.filterwarnings("ignore")
def test_the_exported_gelu_is_torchs_and_onnxruntime_fuses_the_exact_one(approximate, tmp_path):
    layer, x = torch.nn.GELU(approximate).eval(), torch.linspace(-6, 6, 99)
    table = {torch.ops.aten.gelu.default: onnx_export._gelu}
    program = torch.onnx.export(layer, (x,), input_names=["x"], custom_translation_table=table, opset_version=18)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    assert session.run(None, {"x": x.numpy()})[0] == pytest.approx(layer(x).numpy(), abs=1e-5)
    if approximate == "none":
        assert len(onnx.load(tmp_path / "fused.onnx").graph.node) == 1


def test_a_graph_that_cannot_be_made_is_refused_with_its_cause(model_file, command, tmp_path, monkeypatch):
    export = ["export", model_file(), "--out", tmp_path / "model.onnx"]
    assert "--batch must be" in command(main, *export, "--batch", 0)[2]
    assert "--size must be" in command(main, *export, "--size", 640, 0)[2]
    monkeypatch.setattr(Pyramid, "extract", lambda self, x, restyle: 1 if x.sum() > 0 else 0)
    status, _, said = command(main, *export)
    assert (status, len(said.splitlines())) == (1, 3)
    assert "torch cannot export this model on convnext" in said
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("name", ["predict", "export", "evaluate"])
def test_wrong_and_swapped_arguments_get_one_message(name, model_file, command, shapes, tmp_path):
    good, text, empty = model_file(), trees.write(tmp_path / "text.safetensors", "text"), tmp_path / "empty"
    empty.mkdir()
    cases = [
        (tmp_path / "absent", shapes["test"]),
        (text, shapes["test"]),
        (empty, shapes["test"]),
        (shapes["test"], good),
    ]
    for model, data in cases + ([] if name == "export" else [(good, empty), (good, tmp_path / "absent")]):
        rest = {
            "predict": [data, "--out", tmp_path / "out"],
            "export": ["--out", tmp_path / "out"],
            "evaluate": [data, "--json"],
        }
        status, printed, said = command(main, name, model, *rest[name])
        assert (status, printed) == (1, "")
        assert only_message(said).startswith((f"error: {model}: ", f"error: {data}: "))
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["teacher", "rpa", "dapro"])
def test_images_of_mixed_sizes_come_back_in_order_with_the_detections_that_they_have_alone(name, model_file):
    model = daod.load(model_file(name))
    images = [torch.rand(3, *size) for size in [(60, 90), (90, 50), (60, 90), (33, 200), (90, 50)]]
    for together, image in zip(model.predict(images), images, strict=True):
        torch.testing.assert_close(together, model.predict(image)[0], atol=1e-2, rtol=0)


def test_a_stream_gives_every_image_before_one_that_cannot_be_read(model_file, tmp_path):
    model, images = daod.load(model_file()), list(torch.rand(3, 3, 20, 30))
    stream = model.stream([*images, tmp_path / "absent.png"])
    torch.testing.assert_close([next(stream) for _ in images], model.predict(images), atol=1e-2, rtol=0)
    with pytest.raises(daod.DaodError, match=r"absent\.png"):
        next(stream)


def test_half_precision_gives_nearly_the_same_best_detection(model_file, shapes):
    path, image = model_file(), shapes["test"] / "images/001.png"
    (full,), (half,) = (daod.load(path, half=half).predict(image) for half in (False, True))
    assert not torch.equal(half["scores"][:5], full["scores"][:5])
    assert half["scores"][0].item() == pytest.approx(full["scores"][0].item(), abs=0.03)


def test_large_files_are_decoded_by_one_thread_so_that_they_take_the_memory_of_one(model_file, shapes, monkeypatch):
    threads, real = set(), inputs.read_image
    monkeypatch.setattr(inputs, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(inputs, "read_image", lambda path: threads.add(threading.get_ident()) or real(path))
    assert len(daod.load(model_file()).predict(sorted((shapes["source"] / "images").iterdir()))) == 8
    assert len(threads) == 1


def test_exporting_without_its_extra_names_the_install_command(model_file, command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, said = command(main, "export", model_file(), "--out", tmp_path / "model.onnx")
    assert status == 1
    assert "pip install 'daod-suite[export]'" in said
