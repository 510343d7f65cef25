"""Measure how the training tissue looks, so that normalisation can make any other image look the same."""

import math
from collections.abc import Sequence

import torch

from synapse_detect.config import Settings
from synapse_detect.detection.scenes import alike_groups, read_scene
from synapse_detect.geometry.blocks import Block
from synapse_detect.io.images import Image
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.stages.chain import Stages
from synapse_detect.stages.focus import band_powers
from synapse_detect.stages.neuropil import PatchGreys
from synapse_detect.stages.polarity import ridges

SAMPLED_BLOCKS = 24


def with_appearance(
    images: Sequence[Image], blocks: Sequence[Block], settings: Settings, stages: Stages, device: torch.device
) -> Settings:
    """Fill in the ridges, the greys and the spectrum where they are unset."""

    def measure(group: Sequence[Block]) -> torch.Tensor:
        scene = read_scene(images, group, settings, stages, device)
        fine, is_tissue = scene.fine, scene.tissue.pixels
        patches = PatchGreys.of(fine, ~is_tissue)
        neuropil = patches.neuropil()
        figures = ridges(fine, is_tissue)[0], patches.levels(neuropil), band_powers(fine, patches, neuropil)
        return torch.column_stack(figures).where(patches.is_whole.flatten(1).any(1, keepdim=True), torch.nan)

    sampled = alike_groups(images, blocks[:: math.ceil(len(blocks) / SAMPLED_BLOCKS)], settings, device)
    figures = torch.cat(list(map_in_order(measure, sampled, device))).cpu().nanmedian(0).values
    seen = [round(figure, 3) for figure in figures.tolist() if math.isfinite(figure)]
    measured = {"ridges": seen[0] if seen else 0, "greys": seen[1:4], "spectrum": seen[4:]}
    unset = {name: value for name, value in measured.items() if getattr(settings.normalise, name) is None}
    return settings.changed({"normalise": unset})
