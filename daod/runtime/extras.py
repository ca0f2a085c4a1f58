"""The packages that only some users need, and that `pip install` leaves out unless their extra is named."""

import importlib.util
from typing import Literal

from daod.errors import DaodError

Extra = Literal["export", "tsne", "video"]
MODULES = {"export": ("onnx", "onnxscript"), "tsne": ("sklearn",), "video": ("av",)}
TITLES = {"export": "onnx and onnxscript", "tsne": "scikit-learn", "video": "PyAV"}


def is_installed(extra: Extra) -> bool:
    return all(importlib.util.find_spec(module) for module in MODULES[extra])


def install_command(extra: Extra) -> str:
    return f"pip install 'daod-suite[{extra}]'"


def require(extra: Extra, purpose: str) -> None:
    """Raise an error that begins with `purpose`, unless the extra is installed."""
    if not is_installed(extra):
        raise DaodError(f"{purpose} needs {TITLES[extra]}: {install_command(extra)}")
