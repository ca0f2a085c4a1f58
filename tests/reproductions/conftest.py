import json

import pytest

from daod.training.run import Run
from reproductions.cli import main
from reproductions.engine import timing, verdicts
from reproductions.engine.plan import PlannedRun


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "TIMING_SECONDS", 0)
    monkeypatch.setattr(timing, "LONGEST_TIMED", 1)


@pytest.fixture
def compare(command, weights, tmp_path, monkeypatch):
    """Runs a few steps of `compare`, or of a paper, on tiny networks, with a report that has no figures."""
    from reproductions.report import figures

    monkeypatch.setattr(verdicts, "RESAMPLES", 20)
    monkeypatch.setattr(figures, "figures", lambda *args: figures.Figures({}, []))

    def run(*args, paper="compare"):
        file = weights.get(paper, weights["teacher"])
        status, printed, said = command(main, paper, "--out", tmp_path / "out", "--weights", file, "--steps", 2, *args)
        path = tmp_path / "out/results.json"
        return status, printed + said, json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def own_data(shapes):
    return [
        *(part for name, path in shapes.items() for part in (f"--{name}", path)),
        "--scale",
        "demo",
        "--device",
        "cpu",
    ]


@pytest.fixture
def trained_stages(monkeypatch):
    """The names of the stages that this process trains."""
    names = []
    real = Run.trainer

    def trainer(run, detector, index):
        if not isinstance(run, PlannedRun):  # which only times a step
            names.append(run.recipe.stages[index].name)
        return real(run, detector, index)

    monkeypatch.setattr(Run, "trainer", trainer)
    return names
