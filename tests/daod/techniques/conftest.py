from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def last_stage(make_run):
    """The trainer of a method's last stage, on an untrained detector."""
    with ThreadPoolExecutor(1) as pool:

        def make(name, **changes):
            run = make_run(name, **changes)
            return run.trainer(run.start(), len(run.recipe.stages) - 1, pool).train()

        yield make
