"""Find the tissue: what is searched, counted as area, and learned from in normalisation."""

import cv2
import numpy as np
import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import TissueSettings
from synapse_detect.stages import graphics
from synapse_detect.stages.cells import (
    Cells,
    at_cells,
    enlarged,
    mean_around,
    most_around,
    pooled,
    quantile_where,
)
from synapse_detect.stages.layers import Layers

# Contrasts are shares of the tissue's own, and greys count its standard deviations from its median.
EMPTY_CONTRAST, EMPTY_GREY = 0.2, 0.7
FOLD_CONTRAST, FOLD_GREY, BLACK_GREY = 0.4, -1.5, -3.2
# What is smaller than both is a pale neurite or a mitochondrion; a smaller piece of tissue is dirt or text.
LEAST_LENGTH_NM, LEAST_AREA_NM2 = 2000.0, 1.0e6
CELLS_PER_FIELD, DENSE_CONTRAST = 6, 0.5
QUARTILES_PER_DEVIATION = 1.35
# Neighbouring pixels of tissue are alike; those of noise are not.
COHERENT, LEAST_COHERENT_SHARE = 0.12, 0.01


def find_tissue(layers: Layers, settings: TissueSettings, blank_run_nm: float) -> Layers:
    """Layers at the working scale -> boolean layers that are true on tissue."""
    pixels, blank = without_blanks(layers, blank_run_nm)
    # Stuck and missing pixels can lie thousands of deviations away.
    low, high = quantile_where(pixels[:, ::16, ::16], ~blank[:, ::16, ::16], 0.02, 0.98)
    cells = Cells.of(Layers(pixels, layers.nm_per_px), 4 * low - 3 * high, 4 * high - 3 * low)
    if min(cells.grey.shape[1:]) < 3 or not (settings.empty or settings.graphics):
        return Layers(~blank, layers.nm_per_px)
    is_blank, cell_nm = at_cells(blank, cells), cells.side_px * layers.nm_per_px
    is_solid, extremes = (
        torch.zeros_like(is_blank),
        graphics.extremes(pixels, blank) if settings.graphics else [],
    )
    middles = at_cells(pixels, cells)
    for extreme in extremes:
        is_solid |= middles == extreme.grey
    is_solid = mean_around(is_solid & ~is_blank) > 0.5
    is_empty, deviation = _empty_cells(cells, is_valid=most_around(is_blank | is_solid) == 0)
    # What the user excluded is missing, and cuts off nothing: a small rest is then meant.
    is_padding = is_blank & (most_around(~at_cells(layers.pixels, cells).isfinite()) == 0)
    doubtful = (is_empty & settings.empty | is_solid).byte() + 2 * is_padding.byte()
    left_out = np.stack([_large_parts(layer, cell_nm) for layer in doubtful.cpu().numpy()])
    if left_out.any():
        blank |= enlarged(torch.from_numpy(left_out).to(blank.device), cells.side_px, blank.shape)
    for extreme in extremes:
        graphics.add_drawn(blank, pixels, extreme, deviation)
    return Layers(blank.logical_not_(), layers.nm_per_px)


def _empty_cells(cells: Cells, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """The cells that are flat and of another grey than the tissue; and the tissue's (n, 1, 1) deviation.

    The tissue's own look comes from where structure is unbroken, however little of that there is. In a sparse
    stain it is unbroken nowhere, so the flat background is the tissue.
    """
    fields = pooled(cells.energy * is_valid, CELLS_PER_FIELD).clamp(min=0)
    unbroken = -most_around(-fields)
    is_dense = most_around(unbroken >= DENSE_CONTRAST**2 * unbroken.amax((1, 2), keepdim=True)) > 0
    is_dense = enlarged(is_dense, CELLS_PER_FIELD, is_valid.shape) & is_valid

    def usual(values: Tensor, *shares: float) -> Tensor:
        return quantile_where(values[:, ::3, ::3], is_dense[:, ::3, ::3], *shares)

    low, median, high = usual(cells.grey, 0.25, 0.5, 0.75)
    deviation = (((high - low) / QUARTILES_PER_DEVIATION) ** 2 + usual(cells.variance, 0.5)[0]).sqrt()
    grey, energy = (mean_around(cells.grey) - median) / deviation, mean_around(cells.energy)
    usual_energy = usual(energy, 0.5)[0].clamp(min=0)
    is_empty = (energy < EMPTY_CONTRAST**2 * usual_energy) & (grey.abs() > EMPTY_GREY)
    is_empty |= (energy < FOLD_CONTRAST**2 * usual_energy) & (grey < FOLD_GREY) | (grey < BLACK_GREY)
    is_coherent = fields > COHERENT * pooled(cells.variance * is_valid, CELLS_PER_FIELD)
    is_noise = is_coherent.float().mean((1, 2)) < LEAST_COHERENT_SHARE * is_valid.float().mean((1, 2))
    return (is_empty | is_noise[:, None, None]) & is_valid, deviation


def without_blanks(layers: Layers, run_nm: float) -> tuple[Tensor, Tensor]:
    """The pixels with 0 for missing values, and the mask of those and of straight runs of one value."""
    pixels, missing = layers.pixels, None
    if not pixels.sum().isfinite():
        missing, pixels = ~pixels.isfinite(), pixels.nan_to_num(0, 0, 0)
    blank = kernels.constant_runs(pixels, max(round(run_nm / layers.nm_per_px), 2))
    if missing is not None:
        blank &= ~missing
    if blank.view(torch.uint8).max():
        _grow(blank)
    return pixels, blank if missing is None else blank | missing


def _grow(mask: Tensor) -> None:
    """Widen a mask by one pixel: binning mixes padding into the pixels beside it."""
    for axis in (1, 2):
        before, after = (mask.narrow(axis, start, mask.shape[axis] - 1) for start in (0, 1))
        either = before | after
        before |= either
        after |= either


def _large_parts(doubtful: np.ndarray, cell_nm: float) -> np.ndarray:
    """Cells that are 1 where they look empty and 2 on padding -> those to leave out beside the padding."""

    def large(mask: np.ndarray) -> np.ndarray:
        _, parts, facts, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        _, _, width, height, area = facts.T
        length_nm, area_nm2 = np.hypot(width, height) * cell_nm, area * cell_nm**2
        is_large = (area_nm2 >= LEAST_AREA_NM2) | (length_nm >= LEAST_LENGTH_NM)
        return is_large[parts] & mask

    # A cell is flat only if those around it are, so the rim is given back.
    left_out = cv2.dilate(large(doubtful % 2 == 1).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    is_padding = doubtful >= 2
    if not (left_out | is_padding).any():
        return left_out
    rest = ~(left_out | is_padding)
    wide = cv2.morphologyEx(rest.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)).view(bool)
    if not large(wide).any() and not left_out.any():  # A small image, padded.
        return left_out
    near_tissue = cv2.dilate(large(wide).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    return left_out | ~near_tissue
