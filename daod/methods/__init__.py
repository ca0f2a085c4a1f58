"""Methods: settings that expand into a `Recipe` at each scale."""

from daod.methods.dapro import DaPro
from daod.methods.method import Method
from daod.methods.rpa import Rpa

__all__ = ["DaPro", "Method", "Rpa"]
