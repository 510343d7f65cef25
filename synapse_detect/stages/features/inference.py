"""Run a network over many patches at the speed of the device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

CPU_BATCH_PIXELS = 1 << 17
GPU_BATCH_PIXELS = 1 << 24
BATCH_SIZES = 8


@functools.cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    """Reduced precision only where the hardware has it: emulated bfloat16 is ten times slower."""
    if device.type == "cuda":
        return torch.float16
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return (
        torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else torch.float32
    )


def in_batches(network: Callable[[Tensor], Tensor], patches: Tensor) -> Tensor:
    """(m, size, size) -> (m, outputs) float32.

    Batches are padded to a few sizes, because convolution libraries compile a kernel for each new shape.
    """
    pixels = CPU_BATCH_PIXELS if patches.device.type == "cpu" else GPU_BATCH_PIXELS
    step = max(1, pixels // (BATCH_SIZES * patches.shape[1] * patches.shape[2]))
    padding = -len(patches) % step if len(patches) else step
    padded = F.pad(patches.to(fastest_dtype(patches.device)), (0, 0, 0, 0, 0, padding))
    outputs = [network(as_images(batch)) for batch in padded.split(step * BATCH_SIZES)]
    return torch.cat(outputs)[: len(patches)].float()


def as_images(patches: Tensor) -> Tensor:
    """(m, size, size) -> (m, 1, size, size), with the strides that select channels-last kernels."""
    return patches[..., None].permute(0, 3, 1, 2)
