"""Argument checks. They read shapes and types alone, so none waits for a GPU."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def check(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    beside: Tensor | None = None,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """Raise unless `tensor` has this shape (a string stands for any size) and type, on the device of `beside`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be one of {', '.join(map(str, dtypes))}, not {tensor.dtype}")
    if not _fits(tensor.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {beside.device}")


def _fits(sizes: torch.Size, shape: tuple[int | str, ...]) -> bool:
    if len(sizes) != len(shape):
        return False
    for axis, wanted in enumerate(shape):  # noqa: SIM110 - a generator would double the cost of a check
        if not isinstance(wanted, str) and wanted != sizes[axis]:
            return False
    return True


def check_valid(valid: Tensor | None, rows: int, beside: Tensor) -> None:
    """Raise unless `valid` is absent, or holds one boolean for each row."""
    if valid is not None:
        check("valid", valid, (rows,), beside, (torch.bool,))


def check_temperature(temperature: float) -> None:
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, not {temperature}")
