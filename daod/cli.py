"""The `daod` command."""

from collections.abc import Sequence
from typing import Any

import tyro

from daod.commands.evaluate import Evaluate
from daod.commands.export import Export
from daod.commands.inspect import Inspect
from daod.commands.predict import Predict
from daod.commands.running import TYRO, run
from daod.commands.score import Score
from daod.commands.train import Train

COMMANDS: dict[str, Any] = {
    "train": Train,
    "predict": Predict,
    "export": Export,
    "evaluate": Evaluate,
    "score": Score,
    "inspect": Inspect,
}


def main(args: Sequence[str] | None = None) -> None:
    description = "Domain-adaptive object detection."
    run(
        tyro.extras.subcommand_cli_from_dict(COMMANDS, prog="daod", description=description, args=args, config=TYRO).run
    )
