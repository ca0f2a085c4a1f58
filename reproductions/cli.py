"""The `daod-reproduce` command."""

from collections.abc import Sequence

from daod.cli.running import parse, run
from reproductions.options import Options


def main(args: Sequence[str] | None = None) -> None:
    def reproduce() -> None:
        options = parse(Options, "daod-reproduce", args)
        options.validate()
        from reproductions.engine.runner import Reproduction  # imports torch, which `--help` need not wait for

        Reproduction(options).run()

    run(reproduce)
