"""Methods: a few settings that expand into a `Recipe` at each scale."""

from daod.methods.dapro import DaPro
from daod.methods.method import Method
from daod.methods.rpa import Rpa
from daod.methods.sizes import Sizes
from daod.methods.teacher import Teacher
from daod.techniques.prompts import Prompts
from daod.techniques.prototypes import Prototypes

__all__ = ["DaPro", "Method", "Rpa", "Sizes", "Teacher", "named_method"]


def named_method(name: str, domains: tuple[str, str] | None = None) -> Method:
    """The method that `daod train --method` names. `domains` are the words for DA-Pro's prompts."""
    prototypes = Prototypes(fused=True)
    prompts = Prompts(domains=domains)
    methods = {
        "teacher": Teacher(),
        "source-only": Teacher(adapt=False),
        "rpa": Rpa(alignment=prototypes),
        "rpa-source-only": Rpa(adapt=False),
        "dapro": DaPro(prompts=prompts),
    }
    return methods[name]
