import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from daod import tensor_files
from daod.detector import weights as weight_files
from daod.detector.faster_rcnn import Pass
from daod.detector.settings import VGG16_WEIGHTS
from daod.errors import DaodError

each_method = pytest.mark.parametrize("name", ["rpa", "dapro"])


def same_weights(a, b):
    return all(torch.equal(*pair) for pair in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


@each_method
def test_t1_a_module_prefix_loads_and_a_missing_stage_is_refused(name, make_run, weights, tmp_path):
    settings, tensors, path = make_run(name).recipe.detector, load_file(weights[name]), tmp_path / "changed.safetensors"
    save_file({f"module.{key}": tensor for key, tensor in tensors.items()}, path)
    first, second = (weight_files.pretrained_detector(settings, file, "auto") for file in (path, Path(weights[name])))
    assert same_weights(first.backbone, second.backbone)
    gone = "features.17" if name == "rpa" else "layer2.0"
    save_file({key: tensor for key, tensor in tensors.items() if gone not in key}, path)
    with pytest.raises(DaodError, match=rf"changed\.safetensors: .* lacks backbone\.{gone}"):
        weight_files.pretrained_detector(settings, path, "auto")


def test_weights_that_cannot_be_downloaded(monkeypatch):
    def refuse(*args):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(DaodError, match=r"timm/vgg16\.tv_in1k cannot be downloaded .* no route\n.*--weights"):
        weight_files.locate(VGG16_WEIGHTS)


@each_method
@torch.no_grad()
def test_t3_a_model_file_alone_gives_the_same_detections(name, make_run, tmp_path):
    detector, image = make_run(name).start().eval(), 255 * torch.rand(3, 64, 96)
    weight_files.save_model(detector, tmp_path / "model.safetensors")
    loaded = weight_files.load_model(tmp_path / "model.safetensors")
    assert loaded.settings == detector.settings
    before, after = (one.detect(Pass(one, [image]))[0] for one in (detector, loaded))
    assert len(before.scores)
    assert all(map(torch.equal, before, after))


def test_files_that_are_no_model_are_refused(tmp_path, weights):
    torch.save({"a": torch.zeros(1)}, tmp_path / "pickle.pt")
    save_file({}, tmp_path / "newer", {"daod": json.dumps({"kind": "model", "format": 99})})
    tensor_files.save(tmp_path / "other", "embeddings", {})
    causes = {
        "pickle.pt": "not a whole safetensors",
        "newer": "model format 99",
        "other": "holds embeddings",
        "absent": "no such file",
    }
    for name, cause in (causes | {weights["rpa"]: "not a daod model"}).items():
        with pytest.raises(DaodError, match=f"{name}: .*{cause}"):
            weight_files.load_model(tmp_path / name)
