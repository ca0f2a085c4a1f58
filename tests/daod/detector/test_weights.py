import json
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import daod
from daod.detector import pretrained
from daod.detector import weights as weight_files
from daod.detector.structures import full_canvas
from daod.errors import DaodError
from daod.runtime import tensor_files

each_method = pytest.mark.parametrize("name", ["rpa", "dapro", "teacher"])


def same_weights(a, b):
    return all(torch.equal(*pair) for pair in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def started(settings, path):
    torch.manual_seed(0)
    return pretrained.pretrained_detector(settings, path, "auto")


def test_a_regionclip_checkpoint_loads_and_runs_no_code(make_run, networks, weights, tmp_path):
    tensors = {
        name.replace("visual.", "backbone.") if name.startswith("visual.") else f"lang_encoder.{name}": tensor
        for name, tensor in networks["clip"].state_dict().items()
        if "num_batches" not in name
    }
    tensors["teacher_backbone.conv1.weight"] = tensors["offline_backbone.conv1.weight"] = torch.zeros(1)
    torch.save({"model": tensors, "iteration": 9}, path := tmp_path / "regionclip.pth")
    settings, usual = make_run("dapro").recipe.detector, Path(weights["dapro"])
    assert pretrained.sized_for(replace(settings, width=None), str(path)) == settings
    assert same_weights(started(settings, path), started(settings, usual))
    assert same_weights(*(pretrained.pretrained_text_encoder(settings, file) for file in (path, usual)))

    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"model": tensors, "trainer": Touches()}, path)
    with pytest.raises(DaodError, match=r"regionclip\.pth: is not a PyTorch checkpoint that holds tensors alone"):
        started(settings, path)
    assert not (tmp_path / "touched").exists()


@each_method
def test_a_module_prefix_loads_and_a_missing_stage_is_refused(name, make_run, weights, tmp_path):
    settings, tensors, path = make_run(name).recipe.detector, load_file(weights[name]), tmp_path / "changed.safetensors"
    save_file({f"module.{key}": tensor for key, tensor in tensors.items()}, path)
    first, second = (started(settings, file) for file in (path, Path(weights[name])))
    assert same_weights(first, second)
    gone = {"rpa": "features.17", "dapro": "layer2.0", "teacher": "stages.3"}[name]
    save_file({key: tensor for key, tensor in tensors.items() if gone not in key}, path)
    with pytest.raises(DaodError, match=rf"changed\.safetensors: .* lacks backbone\.(body\.)?{gone}"):
        pretrained.pretrained_detector(settings, path, "auto")


def test_a_failed_download_names_its_cause_and_the_option_for_a_local_file(monkeypatch):
    def refuse(*args):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(DaodError, match=r"timm/vgg16\.tv_in1k cannot be downloaded .* no route\n.*--weights"):
        pretrained.download(pretrained.VGG16_WEIGHTS)


@each_method
@torch.no_grad()
def test_a_model_file_alone_gives_the_same_detections(name, make_run, tmp_path):
    detector, image = make_run(name).start().eval(), 255 * torch.rand(1, 3, 64, 96)
    weight_files.save_model(detector, tmp_path / "model.safetensors")
    loaded = daod.load(tmp_path, device="cpu").detector
    assert loaded.settings == detector.settings
    before, after = (one.detections(one(full_canvas(image))) for one in (detector, loaded))
    assert before.valid.any()
    assert all(map(torch.equal, before, after))


def test_files_that_are_no_model_are_refused(tmp_path, weights):
    torch.save({"a": torch.zeros(1)}, tmp_path / "pickle.pt")
    save_file({}, tmp_path / "newer", {"daod": json.dumps({"kind": "model", "format": 99})})
    tensor_files.save(tmp_path / "other", "embeddings", {})
    causes = {
        "pickle.pt": "not the state dictionary of torchvision",
        "newer": "model format 99",
        "other": "holds embeddings",
        "absent": "no such model file",
    }
    for name, cause in (causes | {weights["rpa"]: "not a daod model"}).items():
        with pytest.raises(DaodError, match=f"{name}: .*{cause}"):
            daod.load(tmp_path / name)
