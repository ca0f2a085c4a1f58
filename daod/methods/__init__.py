"""Methods: settings that expand into a `Recipe` at each scale."""

from typing import Any

from daod.data import Dataset
from daod.methods.dapro import DaPro
from daod.methods.method import Method
from daod.methods.rpa import Rpa
from daod.methods.sizes import Sizes
from daod.methods.teacher import Teacher
from daod.techniques.distillation import Distilled
from daod.techniques.prompts import Prompts
from daod.techniques.prototypes import Prototypes

__all__ = ["DaPro", "Method", "Rpa", "Sizes", "Teacher", "named_method"]


def named_method(name: str, source: Dataset, domains: tuple[str, str] | None, **shared: Any) -> Method:
    """The method that `daod train --method` names."""
    adapt, prototypes = not name.endswith("source-only"), Prototypes(fused=True)
    if name.endswith("dapro"):
        return DaPro(prompts=Prompts(domains=domains), distilled=Distilled() if name != "dapro" else None, **shared)
    if name.startswith("rpa"):
        return Rpa(adapt=adapt, alignment=prototypes, **shared)
    return Teacher(
        sizes=Sizes.of(source), adapt=adapt, prototypes=prototypes if name == "teacher-rpa" else None, **shared
    )
