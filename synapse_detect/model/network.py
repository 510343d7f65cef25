"""What the networks share: weights that are given, and quick passes over many patches."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synapse_detect.kernels.convolution import fastest_dtype
from synapse_detect.kernels.pools import with_idle_cores
from synapse_detect.stages.orient import view_patches

# The pixels of a batch, and to how many sizes one is padded. cuDNN rounds differently for each size.
BATCHES = {"cpu": (1 << 16, 4), "cuda": (1 << 23, 1)}


def weightless[Layer: nn.Module](kind: type[Layer], *arguments: Any) -> Layer:
    """A layer on the meta device. Drawing its first weights there would import SymPy, which is slow."""
    layer = kind.__new__(kind)
    vars(layer)["reset_parameters"] = lambda: None
    kind.__init__(layer, *arguments, device="meta")
    del vars(layer)["reset_parameters"]
    return layer


class PatchNetwork(nn.Module):
    """(m, ...) patches -> (m, outputs). Layers are built `weightless`, and then get their weights."""

    _fast: nn.Module
    memory_format = torch.channels_last

    def freeze(self, weights: dict[str, Tensor]) -> Self:
        """Take `weights` for good, with a copy in the device's fastest precision for `infer`."""
        self.load_state_dict(weights, assign=True)
        device = next(self.requires_grad_(False).parameters()).device
        fast = copy.deepcopy(self.to(device)).to(fastest_dtype(device), memory_format=self.memory_format)  # type: ignore[call-overload]
        vars(self)["_fast"] = fast  # Not a submodule, so that it stays out of the state.
        return self

    def infer(self, patches: Tensor, views: Sequence[int]) -> Tensor:
        """(m, ...) -> (m, views, outputs) float32.

        Batches are padded to a few sizes, because convolution libraries compile a kernel for each new shape.
        """
        pixels, sizes = BATCHES[patches.device.type]
        step = max(1, pixels // (sizes * len(views) * math.prod(patches.shape[1:])))
        padding = -len(patches) % step if len(patches) else step
        padded = F.pad(patches.to(fastest_dtype(patches.device)), (0, 0) * (patches.ndim - 1) + (0, padding))
        batches = padded.split(step * sizes)
        outputs = with_idle_cores(lambda batch: self._fast(self.viewed(batch, views).flatten(0, 1)), batches)
        return torch.cat(outputs).unflatten(0, (-1, len(views)))[: len(patches)].float()

    def viewed(self, patches: Tensor, views: Sequence[int]) -> Tensor:
        """(m, ...) -> (m, views, ...)."""
        return view_patches(patches, views)
