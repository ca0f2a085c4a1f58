import os
from pathlib import Path

import pytest
import torch
import torchvision
from hypothesis import HealthCheck, settings
from safetensors.torch import save_file
from torch import nn

from daod.data import open_dataset
from daod.machine import Machine
from daod.methods import DaPro, Rpa
from daod.training.runs import Run
from reproductions.demo_data import generate

pytest.register_assert_rewrite("tests.kernel_checks")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """Real data sets, which are not part of the repository."""
    folder = Path(os.environ.get("DAOD_TEST_DATA", "absent"))
    return folder if folder.is_dir() else pytest.skip("DAOD_TEST_DATA names no folder of real data")


@pytest.fixture(scope="session")
def tiny_vgg():
    """VGG16 at a sixteenth of its width, under timm's names."""
    torch.manual_seed(0)
    widths = [width if width == "M" else width // 16 for width in torchvision.models.vgg.cfgs["D"]]
    dense = nn.ModuleDict({"fc1": nn.Conv2d(32, 256, 7), "fc2": nn.Conv2d(256, 256, 1)})
    model = nn.ModuleDict({"features": torchvision.models.vgg.make_layers(widths), "pre_logits": dense})
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return model


@pytest.fixture(scope="session")
def tiny_clip():
    """open_clip's RN50 at a sixteenth of its width, with batch norms that do something."""
    import open_clip

    torch.manual_seed(0)
    vision, text = {"layers": (3, 4, 6, 3), "width": 4, "image_size": 224}, {"width": 32, "heads": 1, "layers": 2}
    model = open_clip.CLIP(64, vision, text, quick_gelu=True).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.uniform_(0.8, 1.6), layer.running_var.uniform_(0.5, 1.5)
            layer.bias.normal_(0.1, 0.1), layer.running_mean.normal_(0, 0.1)
    return model


@pytest.fixture(scope="session")
def weights(tmp_path_factory, tiny_vgg, tiny_clip):
    """A file of random weights for each method."""
    paths = {name: tmp_path_factory.mktemp("weights") / f"{name}.safetensors" for name in ("rpa", "dapro")}
    for path, model in zip(paths.values(), (tiny_vgg, tiny_clip), strict=True):
        save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, path)
    return {name: str(path) for name, path in paths.items()}


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small generated source, target and test set."""
    folder = tmp_path_factory.mktemp("shapes")
    sizes = {"source": 8, "target": 6, "test": 4}
    return {name: generate(folder / name, count, foggy=name != "source", seed=count) for name, count in sizes.items()}


@pytest.fixture
def make_run(tmp_path, weights, shapes):
    """A short run of a method on the tiny networks."""

    def make(name, folder="run", steps=6, kernels="auto", source=None, seed=0, **changes):
        source = source or open_dataset(shapes["source"], "source")
        method = {"rpa": Rpa, "dapro": DaPro}[name](scale="demo", steps=steps, weights=weights[name], **changes)
        data = {"source": source, "target": open_dataset(shapes["target"], "target")}
        machine = Machine(kernels=kernels, device="cpu" if kernels == "auto" else "auto")
        return Run(recipe=method.recipe(source.classes), **data, seed=seed, folder=tmp_path / folder, machine=machine)

    return make


@pytest.fixture
def command(capsys):
    """Run a command in this process, and give its exit status, standard output and standard error."""

    def run(main, *args):
        capsys.readouterr()
        try:
            main([str(arg) for arg in args])
        except SystemExit as stopped:
            return stopped.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
