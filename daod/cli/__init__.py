"""The `daod` command. Each subcommand is a dataclass, which is the only definition of its options."""

from collections.abc import Sequence
from typing import Any

from daod.cli.assess import Assess
from daod.cli.evaluate import Evaluate
from daod.cli.export import Export
from daod.cli.inspect import Inspect
from daod.cli.predict import Predict
from daod.cli.running import parse, run
from daod.cli.score import Score
from daod.cli.settings import Settings
from daod.cli.train import Train

COMMANDS: dict[str, Any] = {
    "train": Train,
    "settings": Settings,
    "predict": Predict,
    "assess": Assess,
    "export": Export,
    "evaluate": Evaluate,
    "score": Score,
    "inspect": Inspect,
}


def main(args: Sequence[str] | None = None) -> None:
    run(lambda: parse(COMMANDS, "daod", args, "Domain-adaptive object detection.").run())
