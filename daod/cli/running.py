"""What every command does around its own work: parsing, errors, exit status, and printing."""

import dataclasses
import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import tyro
from tabulate import tabulate

from daod.errors import DaodError

TYRO = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)
JsonFlag = Annotated[bool, tyro.conf.arg(help="Print JSON in place of tables.")]
MEASURES = {
    "ap50": "AP50, all-point VOC",
    "ap50_voc07": "AP50, 11-point VOC",
    "ap75": "AP75, all-point VOC",
    "ap": "AP 0.50 to 0.95, all-point VOC",
    "recall": "Recall of the detections",
    "proposal_recall": "Recall of the proposals",
}

ONE_SIDED = {
    "only_in_model": "Classes of the model without a box in the data",
    "only_in_data": "Classes of the data that the model does not detect",
}


def _takes_many(annotation: Any) -> bool:
    if get_origin(annotation) in (list, Sequence):
        return True
    return any(inner is Ellipsis or _takes_many(inner) for inner in get_args(annotation))


def _options(command: type) -> Iterator[tuple[str, bool]]:
    """Each option of a dataclass and of the groups in it, and whether it takes any number of values."""
    for name, annotation in get_type_hints(command).items():
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            yield from _options(annotation)
        else:
            yield f"--{name.replace('_', '-')}", _takes_many(annotation)


def _join_repeats(args: Sequence[str], command: type) -> list[str]:
    """Turn `--source A --source B` into `--source A B`. Left to itself, the parser would keep B alone."""
    takes_many = dict(_options(command))
    groups: dict[str, list[str]] = {"": []}
    current = groups[""]
    for arg in args:
        given, equals, value = arg.partition("=")
        option = given.replace("_", "-")
        if option not in takes_many:
            current.append(arg)
        elif option in groups and not takes_many[option]:
            print(f"error: {option} is given more than once", file=sys.stderr)
            sys.exit(2)
        elif takes_many[option]:
            current = groups.setdefault(option, [option])
            current += [value] if equals else []
        else:
            current = groups[option] = [arg]
    return [arg for group in groups.values() for arg in group]


def parse(commands: Any, prog: str, args: Sequence[str] | None = None, description: str | None = None) -> Any:
    """The options on the command line. `commands` is a dataclass, or a mapping from subcommands to dataclasses.

    A repeated option that takes several values gets them all, and any other repeated option is refused.
    """
    args = list(sys.argv[1:] if args is None else args)
    try:
        if not isinstance(commands, Mapping):
            args = _join_repeats(args, commands)
            return tyro.cli(commands, prog=prog, description=description, args=args, config=TYRO)
        if args and args[0] in commands:
            args = _join_repeats(args, commands[args[0]])
        return tyro.extras.subcommand_cli_from_dict(
            dict(commands), prog=prog, description=description, args=args, config=TYRO
        )
    finally:
        sys.stdout.flush()  # `--help` exits from here, and `run` must see it if the pipe is closed


def run(command: Callable[[], None]) -> None:
    """Run a command, and turn the ways in which it can stop into an exit status without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # not every console can show every name
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes once more as it exits, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except DaodError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def check_min_score(min_score: float) -> None:
    if not 0 <= min_score <= 1:
        raise DaodError(f"--min-score must be from 0 to 1, not {min_score:g}")


def table(rows: list[list[Any]], headers: list[str], formats: str | list[str] = ".1f") -> str:
    """The first column is text, even where a class is named `007`."""
    return tabulate(rows, headers, floatfmt=formats, missingval="-", disable_numparse=[0] if rows else False)


def print_scores(scores: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
        return
    rows = [[title, scores[name]] for name, title in MEASURES.items() if name in scores]
    rows += [[f"COCO {name.upper()}", scores["coco"][name]] for name in ("ap", "ap50", "ap75")]
    print(
        table([list(pair) for pair in scores["classes"].items()], ["Class", "AP50"]),
        table(rows, ["Measure", "%"]),
        sep="\n\n",
    )
    for key, title in ONE_SIDED.items():
        if scores.get(key):
            print(f"\n{title}: {', '.join(scores[key])}")
