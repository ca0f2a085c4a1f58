"""Each stage of each method of `daod train` against release 0.2.0, turn by turn, with both sides' default settings."""

import io
import os
import subprocess
import sys
import tarfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import measuring
from benchmarks.networks import saved
from benchmarks.step_timing import GPU, SCALE, STEPS_PER_ROUND, a_round_of, network, scenes, warmed_up
from daod.data import open_dataset
from daod.methods import named_method
from daod.runtime.device import Machine
from daod.training.run import Run

ROOT = Path(__file__).parents[1]
RELEASE = "f99f18e"
ROUNDS = 8
# Each method, its network, and the stages that are timed.
METHODS = {
    "teacher": ("convnext", (1, 0)),
    "rpa": ("vgg", (1, 0)),
    "rpa-source-only": ("vgg", (0,)),
    "dapro": ("clip", (1, 2, 0)),
}
AS_TIMED = ("refresh=0", "start=0", "stored_crops=8")  # see released_steps.py


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's code: from the archive that `.ci/gpu wheels` leaves, or else from git's history."""
    archive = ROOT / "wheels/release.tar"
    if archive.exists():
        content = archive.read_bytes()
    else:
        content = subprocess.run(["git", "archive", RELEASE, "daod", "kernels"], cwd=ROOT, capture_output=True).stdout
    if not content:
        pytest.skip("this copy has no history that holds release 0.2.0")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(content)) as files:
        files.extractall(folder, filter="data")
    return folder


def our_trainer(name, index, images, weights, folder):
    source = open_dataset(images)
    method = replace(named_method(name).for_source(source), scale=SCALE, weights=weights)
    keys = {key.rpartition(".")[2] for key in method.recipe(source.classes).settings()}
    method = replace(method, overrides=tuple(one for one in AS_TIMED if one.partition("=")[0] in keys))
    recipe = method.recipe(source.classes)
    run = Run(recipe=recipe, source=source, target=source, seed=0, folder=folder, machine=Machine(), weights=weights)
    return run.trainer(run.start(), index)


@pytest.mark.parametrize(
    ("name", "index"), [(name, index) for name, (_, stages) in METHODS.items() for index in stages]
)
def test_step_against_the_release(benchmark, name, index, release, tmp_path, tmp_path_factory):
    images = scenes(tmp_path_factory.getbasetemp())
    weights = saved(network(METHODS[name][0]), tmp_path / "weights.safetensors")
    program = [sys.executable, "-P", Path(__file__).with_name("released_steps.py")]
    arguments = [name, index, SCALE, images, weights, tmp_path / "release", STEPS_PER_ROUND]
    paths = os.pathsep.join([str(release), str(release / "kernels"), os.environ.get("PYTHONPATH", "")])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*program, *map(str, arguments)], env=os.environ | {"PYTHONPATH": paths}, **pipes
    ) as released:

        def their_round():
            print(file=released.stdin, flush=True)
            assert released.stdout.readline() == "done\n"

        trainer = our_trainer(name, index, images, weights, tmp_path / "ours")
        with closing(trainer.run(name)) as steps:
            measuring.race(benchmark, warmed_up(a_round_of(steps)), {"0.2.0": warmed_up(their_round)}, rounds=ROUNDS)
    record = benchmark.extra_info
    record.update({key: record[key] / STEPS_PER_ROUND for key in ("seconds", "peer_seconds")})
    target = 3 if GPU else 1.5 if name == "teacher" else 1
    record.update(work="against 0.2.0", case=f"{name}, {trainer.context.stage.name}", target=target)
