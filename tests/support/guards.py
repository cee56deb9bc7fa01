"""Shows a write past a tensor's ends, where no sanitizer runs."""

import torch

from blocksieve.arrays.torch_kind import TorchKind

GUARD_BYTES = 1 << 17
GUARD_BYTE = 0xFF  # NaN in every float type


class Guards:
    """Puts tensors between guard regions: the test's own, and the results and workspaces of native calls."""

    def __init__(self, monkeypatch):
        self.buffers = []
        empty, empty_like = TorchKind.empty, TorchKind.empty_like

        def workspace(kind, like, size):
            array = self.around(like.new_zeros(size, dtype=torch.uint8))
            return array.data_ptr(), array

        monkeypatch.setattr(TorchKind, "empty", lambda *arguments: self.around(empty(*arguments).zero_()))
        monkeypatch.setattr(TorchKind, "empty_like", lambda *arguments: self.around(empty_like(*arguments).zero_()))
        monkeypatch.setattr(TorchKind, "workspace", workspace)

    def around(self, tensor):
        """A copy of a tensor whose elements leave no gaps, with the same strides."""
        self.buffers.append(tensor.new_full((tensor.nbytes + 2 * GUARD_BYTES,), GUARD_BYTE, dtype=torch.uint8))
        inside = self.buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(tensor.dtype)
        return inside.as_strided(tensor.shape, tensor.stride()).copy_(tensor).detach()

    def touched(self):
        edges = (torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]]) for buffer in self.buffers)
        return [index for index, edge in enumerate(edges) if (edge != GUARD_BYTE).any()]
