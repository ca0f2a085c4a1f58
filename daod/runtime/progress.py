"""Messages and progress bars. They go to standard error, so that standard output holds results alone."""

import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_SECONDS = 30
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
console.quiet = os.environ.get("RANK", "0") != "0"  # of the processes that torchrun starts, the first speaks


def say(message: str) -> None:
    console.print(message)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def track[Item](items: Iterable[Item], title: str, note: Callable[[], str] = str, total: int = 0) -> Iterator[Item]:
    """Yield `items` under a bar with the time left; where the output is no terminal, under a line now and then.

    `total` estimates the number of items that have no length.
    """
    total = operator.length_hint(items, total)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    started = logged = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total or None, note="")
        for done, item in enumerate(items, 1):
            yield item
            if console.is_terminal:
                bar.update(task, completed=done, note=note())
            elif (now := time.monotonic()) - logged > LOG_SECONDS:
                logged, left = now, (now - started) / done * max(total - done, 0)
                say(f"{title}: {done}/{max(total, done)}, {duration(left)} left {note()}".rstrip())
