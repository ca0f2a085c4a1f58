import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.networks import random_clip, random_convnext, random_vgg, saved
from daod.data import open_dataset
from daod.detector import matching
from daod.methods import DaPro, Rpa, Teacher
from daod.runtime.device import Machine
from daod.training.run import Run
from reproductions.demo_data import generate

pytest.register_assert_rewrite("tests.kernel_checks")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _cpu_unless_named():
    """A test checks the same thing on every machine. One that is about a GPU asks for `cuda` by name."""
    real = Machine.torch_device

    def torch_device(machine):
        return real(replace(machine, device="cpu") if machine.device == "auto" else machine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Machine, "torch_device", torch_device)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """Real data sets, which are not part of the repository."""
    folder = Path(os.environ.get("DAOD_TEST_DATA", "absent"))
    return folder if folder.is_dir() else pytest.skip("DAOD_TEST_DATA names no folder of real data")


@pytest.fixture(scope="session")
def networks():
    """Narrow forms of the published networks, with random weights."""
    return {"vgg": random_vgg(4), "clip": random_clip(4), "convnext": random_convnext(8, (1, 1, 2, 1))}


@pytest.fixture(scope="session")
def weights(tmp_path_factory, networks):
    """A file of random weights for each method."""
    folder = tmp_path_factory.mktemp("weights")
    methods = {"rpa": "vgg", "dapro": "clip", "teacher": "convnext"}
    return {method: saved(networks[network], folder / f"{method}.safetensors") for method, network in methods.items()}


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
        method = {"rpa": Rpa, "dapro": DaPro, "teacher": Teacher}[name]().for_source(source)
        method = replace(method, **{"scale": "demo", "steps": steps, "weights": weights[name]} | changes)
        return Run(
            recipe=method.recipe(source.classes),
            source=source,
            target=open_dataset(shapes["target"]),
            seed=seed,
            folder=tmp_path / folder,
            machine=Machine(kernels=kernels, device="cpu" if kernels == "auto" else DEVICE, precision="float32"),
            weights=method.weights,
        )

    return make


@pytest.fixture
def last_stage(make_run):
    """The trainer of a method's last stage, on an untrained detector."""

    def make(name, **changes):
        run = make_run(name, **changes)
        return run.trainer(run.start(), len(run.recipe.stages) - 1)

    return make


@pytest.fixture
def draws_in_order(monkeypatch):
    """Our samplers and torchvision's both take the first candidates, so that their draws can be compared."""

    def falling_keys(mask):
        return torch.linspace(0.99, 0, mask.shape[1], device=mask.device).expand(mask.shape)

    monkeypatch.setattr(matching, "random_keys", falling_keys)
    monkeypatch.setattr(torch, "randperm", torch.arange)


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


@pytest.fixture(params=["mkl", "onednn"])
def either_library(request, monkeypatch):
    """Each of the CPU's libraries for matrix products, whichever is faster here."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr("daod_kernels.products.AMD_WITH_AVX512", request.param == "onednn")
    monkeypatch.setattr("daod_kernels.products.LEAST_WORK", 1)
