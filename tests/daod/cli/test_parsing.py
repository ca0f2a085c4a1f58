from dataclasses import dataclass, field
from pathlib import Path

import pytest
from tyro.conf import Positional

from daod.cli import main
from daod.cli.running import parse
from daod.data import ReadOptions


@dataclass(frozen=True)
class Options:
    model: Positional[Path]
    source: tuple[Path, ...] = ()
    domains: tuple[str, str] | None = None
    min_score: float = 0
    read_options: ReadOptions = field(default_factory=ReadOptions)


def test_a_repeated_option_with_several_values_gets_them_all():
    args = ["--source", "a", "b", "--rename=x=y", "--min-score", "-1", "model", "--source", "c", "--rename", "p=q"]
    expected = Options(Path("model"), tuple(map(Path, "abc")), None, -1, ReadOptions(rename=("x=y", "p=q")))
    assert parse(Options, "program", args) == parse({"run": Options, "walk": Options}, "program", ["run", *args])
    assert parse(Options, "program", args) == expected


@pytest.mark.parametrize(
    ("args", "option"),
    [("--min-score 1 --min_score=2", "--min-score"), ("--domains a b --domains c d", "--domains")],
)
def test_any_other_repeated_option_is_refused_by_name(args, option, command):
    status, _, said = command(lambda args: parse(Options, "program", args), "model", *args.split())
    assert (status, said) == (2, f"error: {option} is given more than once\n")


def test_the_program_refuses_a_repeated_option(command):
    assert "--fog is given more than once" in command(main, "inspect", "data", "--fog", "all", "--fog", "0.02")[2]


@pytest.mark.parametrize("option", [["--compile"], ["--workers", "2"], ["--precision", "float32"]])
def test_a_command_that_only_detects_refuses_the_options_of_training(option, command):
    status, _, said = command(main, "predict", "run", "images", "--out", "out", *option)
    assert status == 2
    assert option[0] in said
