"""What the model patches call before they build an engine."""

import os

import torch


def _set_cuda_arch() -> None:
    """Names this GPU in TORCH_CUDA_ARCH_LIST, unless that is set. Blocksieve compiles nothing, but the caller may."""
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
