"""Loading in threads, a bounded distance ahead of use."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from daod.errors import DaodError

THREADS = min(os.cpu_count() or 1, 16)
AHEAD = 2 * THREADS


def prefetched[Item, Loaded](load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
    """`map(load, items)`. Unlike a `DataLoader`, it takes any iterable, such as images that are already in memory.

    If `items` itself fails, as a damaged video does, the items before that still come.
    """
    coming: deque[Future[Loaded]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for future in _submitted(pool, load, items):
            coming.append(future)
            if len(coming) > AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def _submitted[Item, Loaded](
    pool: Executor, load: Callable[[Item], Loaded], items: Iterable[Item]
) -> Iterator[Future[Loaded]]:
    try:
        for item in items:
            yield pool.submit(load, item)
    except DaodError as error:
        failed: Future[Loaded] = Future()
        failed.set_exception(error)
        yield failed
