"""The backend for the CPU. It declines what it can before it loads Numba."""

import torch

from sparsetrain.sparsity.backends.kernel import Kernel, MaskedLayer


def bind(layer: MaskedLayer) -> Kernel | str:
    if not layer.stored.is_cpu or layer.stored.dtype != torch.float32:
        return "the CPU kernels take only float32 weights on the CPU"
    from sparsetrain.sparsity.backends import cpu_kernel, cpu_layouts

    kernel = cpu_kernel.CpuKernel(layer)
    if kernel.is_convolution:
        cpu_layouts.keep_layout_between_layers(layer)
    return kernel
