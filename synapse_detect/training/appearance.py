"""Measure how the training tissue looks, so that normalisation can make any other image look the same."""

import math
from collections.abc import Callable, Sequence

import torch

from synapse_detect.config import Settings
from synapse_detect.geometry.blocks import Block
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.stages.focus import band_powers
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.neuropil import Patches
from synapse_detect.stages.polarity import ridges

SAMPLED_BLOCKS = 24


def with_appearance(
    settings: Settings,
    blocks: Sequence[Block],
    read: Callable[[Block, Settings], Scene],
    device: torch.device,
) -> Settings:
    """Fill in the ridges, the greys and the spectrum where they are unset."""

    def measure(block: Block) -> torch.Tensor:
        scene = read(block, settings)
        fine, is_tissue = scene.fine, scene.tissue.pixels
        patches = Patches.of(fine, ~is_tissue)
        neuropil = patches.neuropil()
        figures = ridges(fine, is_tissue)[0], patches.levels(neuropil), band_powers(fine, patches, neuropil)
        return torch.column_stack(figures).where(patches.is_whole.any(), torch.nan)

    sampled = blocks[:: math.ceil(len(blocks) / SAMPLED_BLOCKS)]
    figures = torch.cat(list(map_in_order(measure, sampled, device))).cpu().nanmedian(0).values
    seen = [round(figure, 3) for figure in figures.tolist() if math.isfinite(figure)]
    measured = {"ridges": seen[0] if seen else 0, "greys": seen[1:4], "spectrum": seen[4:]}
    unset = {name: value for name, value in measured.items() if getattr(settings.normalise, name) is None}
    return settings.changed({"normalise": unset})
