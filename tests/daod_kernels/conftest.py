import pytest
import torch


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    """In this mode torch fills new tensors with NaN, so that an element that no kernel writes shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
