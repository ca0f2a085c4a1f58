"""Fused operators for object detection, each as Triton kernels and as a PyTorch path.

Every operator has a folder: `__init__.py` holds the public function, `triton_path.py` the kernels and their launchers,
and `torch_path.py` the same two functions, `forward` and `backward`, in PyTorch.
"""

from daod_kernels.dispatch import Backend
from daod_kernels.prompt_logits import prompt_logits
from daod_kernels.prompt_loss import PromptTerms, prompt_loss
from daod_kernels.prototype_loss import prototype_loss
from daod_kernels.roi_align import roi_align
from daod_kernels.roi_prototype_loss import roi_prototype_loss

__all__ = [
    "Backend",
    "PromptTerms",
    "prompt_logits",
    "prompt_loss",
    "prototype_loss",
    "roi_align",
    "roi_prototype_loss",
]
