"""The API as torch operators, for autograd, autocast, tracers and dispatch modes, none of which sees into ctypes.

While one of those is active, each public function hands over to its namesake here, which calls an operator. torch runs
the operator's kernel with them all suspended. Plain eager calls never come here: an operator's dispatch would double
their host time.
"""

from blocksieve._torch_ops.attending import attention
from blocksieve._torch_ops.masks import mask_from_dense, mask_from_indices, mask_to_dense, select

__all__ = ["attention", "mask_from_dense", "mask_from_indices", "mask_to_dense", "select"]
