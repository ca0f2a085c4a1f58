"""Domain-adaptive object detection. Importing this does not import torch."""

from daod.api import load, train
from daod.errors import DaodError

__all__ = ["DaodError", "load", "train"]
