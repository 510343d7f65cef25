"""What `--within` and `--exclude` mean for one block."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.detection.linking import link_reach
from synapse_detect.geometry.blocks import SEAM_NM, Block
from synapse_detect.geometry.coordinates import corner_nm_to_table_px, px_to_index, rescale_px
from synapse_detect.io.images import Image
from synapse_detect.kernels.devices import to_device
from synapse_detect.stages.select import TISSUE_WITHIN_NM, layer_step

# The count per volume looks this many layers back, to bridge a lost section.
MIN_LAYER_REACH = 2
# Binning spreads hidden pixels by up to this many at the working scale.
RIM_PX = 2


class Restriction(NamedTuple):
    """Boolean masks of a block's stored pixels, with its margin."""

    block: Block
    pixel_size_nm: float
    within: np.ndarray
    excluded: np.ndarray

    def are_outside(self, corner_nm: np.ndarray) -> np.ndarray:
        """(m, 2) points of the image -> (m,) whether each lies on a pixel that does not count."""
        origin = self.block.rows.start, self.block.columns.start
        pixels = px_to_index(corner_nm_to_table_px(corner_nm.astype(float), self.pixel_size_nm)) - origin
        at = tuple(pixels.clip(0, np.subtract(self.block.shape, 1)).T)
        return self.excluded[at] | ~self.within[at]

    def searched(self, tissue: np.ndarray, nm_per_px: float) -> np.ndarray:
        """The block's mask of tissue at the working scale -> that of its core in stored pixels."""
        for axis, core in enumerate(self.block.core):
            at = px_to_index(rescale_px(np.arange(core.start, core.stop), nm_per_px, self.pixel_size_nm))
            tissue = tissue.take(at, axis, mode="clip")
        if self.excluded.any():
            # Give the rim back, or a small remainder would lose several per cent.
            reach = np.ones((2 * math.ceil(RIM_PX * nm_per_px / self.pixel_size_nm) + 1,) * 2, np.uint8)
            near_tissue, near_excluded = (
                cv2.dilate(mask.view(np.uint8), reach) > 0 for mask in (tissue, self.excluded)
            )
            tissue |= near_tissue & near_excluded[self.block.core]
        return tissue & ~self.excluded[self.block.core]


def hide_excluded(pixels: Tensor, restriction: Restriction | None) -> Tensor:
    """With NaN for the excluded pixels, which the stages take for no tissue."""
    if restriction is None or not restriction.excluded.any():
        return pixels
    excluded = restriction.excluded
    if excluded.shape != pixels.shape:  # They come from a coarser level.
        excluded = (
            cv2.resize(excluded.view(np.uint8), pixels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
        )
    return pixels.float().masked_fill(to_device(excluded, pixels.device), torch.nan)


def is_needed(image: Image, block: Block, settings: Settings) -> bool:
    """Whether the block can change a result within the area, as selection and linking look around them."""
    if image.area is None:
        return True
    reach_nm, reach_layers = SEAM_NM + settings.select.distinct_beyond_nm, 0
    if (thickness_nm := image.section_thickness_nm) is not None and image.shape[0] > 1:
        reach_nm += max(TISSUE_WITHIN_NM, settings.select.agreement_radius_nm)
        reach_layers = max(link_reach(thickness_nm), MIN_LAYER_REACH) + layer_step(
            thickness_nm, settings.select
        )
        if settings.is_whole:
            reach_nm = settings.whole.distinct_beyond_nm + settings.grid.margin_nm
            reach_layers = math.ceil(reach_nm / thickness_nm)
    reach_px = math.ceil(reach_nm / image.pixel_size_nm)
    rows, columns = (
        range(max(span.core_start - reach_px, 0), min(span.core_stop + reach_px, side_px))
        for span, side_px in zip((block.rows, block.columns), image.shape[1:], strict=True)
    )
    layers = range(max(block.z - reach_layers, 0), min(block.z + reach_layers + 1, image.shape[0]))
    return image.area.is_any_within([block.z, *layers], rows, columns)


def read_restriction(image: Image, block: Block) -> Restriction | None:
    """None where the whole block counts."""
    if image.area is None:
        return None
    window = block.z, range(*block.rows[:2]), range(*block.columns[:2])
    within, excluded = image.area.read_within(*window), image.area.read_excluded(*window)
    if within.all() and not excluded.any():
        return None
    return Restriction(block, image.pixel_size_nm, within, excluded)
