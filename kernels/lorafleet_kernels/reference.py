"""Every operation in plain torch."""

from lorafleet_kernels.interface import Kernels


class ReferenceKernels(Kernels):
    """What the tuned backends are compared with, and fall back to."""
