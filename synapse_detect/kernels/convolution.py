"""Convolve patches at the speed of the device."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@functools.cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    """Reduced precision only where the hardware has it: emulated bfloat16 is ten times slower."""
    if device.type == "cuda":
        return torch.float16
    if hasattr(torch.cpu, "get_capabilities"):
        has_bfloat16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:  # The torch of a GPU machine may be older than ours.
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 and device.type == "cpu" else torch.float32


def convolve_grey(patches: Tensor, layer: nn.Conv2d, padding_px: int = 0) -> Tensor:
    """(m, size, size) -> (m, channels, h, w), channels last: a convolution of stride 2 over one channel.

    Convolution libraries are slow on one channel, so each two pixels of a row are viewed as two channels.
    They are also slow to pad so few channels.
    """
    weight, bias = layer.weight, layer.bias
    odd_kernel = weight.shape[3] % 2
    right_px = padding_px + odd_kernel - (patches.shape[2] + odd_kernel) % 2
    if padding_px or right_px:
        patches = F.pad(patches, (padding_px, right_px, padding_px, padding_px))
    kernel = F.pad(weight[:, 0], (0, 1)) if odd_kernel else weight[:, 0]
    pairs, kernel = (part.unflatten(2, (-1, 2)).permute(0, 3, 1, 2) for part in (patches, kernel))
    return F.conv2d(pairs, kernel, bias, (2, 1))
