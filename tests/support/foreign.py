"""A stand-in for a device that native code does not serve, such as Apple's, which any machine can test."""

import torch


class ForeignTensor(torch.Tensor):
    """Lies in the CPU's memory and denies it. What torch computes from one is another."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def data_ptr(self):
        raise AssertionError("native code was about to be given the address of a foreign tensor")


def on_foreign_device(tensor):
    return tensor.as_subclass(ForeignTensor)
