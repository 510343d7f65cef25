"""Find text and scale bars: they are solid black or white, and end abruptly. Tissue fades into saturation."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

SAMPLE_STRIDE, FIELD_PX = 2, 48
# Where more of the fields than this are partly saturated, the tissue itself is.
MOST_SATURATED_SHARE = 0.35
# Standard deviations from the drawing's grey, one and two pixels outside it.
RIM_CONTRASTS = (1.0, 1.8)
LEAST_PX, LEAST_STROKE_PX, MARGIN_PX = 20, 10, 3


class Extreme(NamedTuple):
    """The least or the greatest grey of each layer."""

    grey: Tensor
    """(n, 1, 1); NaN where it is too common to be drawn."""
    area_px: np.ndarray
    """(n, rows, columns) about how much of each field has it."""


def extremes(pixels: Tensor, blank: Tensor) -> list[Extreme]:
    sample, found = pixels[:, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE].flatten(1), []
    count, height, width = pixels.shape
    shape, across = (count, -(-height // FIELD_PX), -(-width // FIELD_PX)), -(-width // SAMPLE_STRIDE)
    for grey in (sample.amin(1, keepdim=True), sample.amax(1, keepdim=True)):
        layer, at = (sample == grey).nonzero().T
        y, x = at // across * SAMPLE_STRIDE, at % across * SAMPLE_STRIDE
        fields = (layer * shape[1] + y // FIELD_PX) * shape[2] + x // FIELD_PX
        area_px = pixels.new_zeros(math.prod(shape)).index_add_(0, fields, (~blank[layer, y, x]).float())
        area_px = area_px.view(shape) * SAMPLE_STRIDE**2
        is_natural = ((area_px > 0) & (area_px < FIELD_PX**2 / 2)).float().mean((1, 2)) > MOST_SATURATED_SHARE
        grey = grey[..., None].masked_fill(is_natural[:, None, None], torch.nan)
        found.append(Extreme(grey, (area_px * grey.isfinite()).cpu().numpy()))
    return found


def add_drawn(blank: Tensor, pixels: Tensor, extreme: Extreme, deviation: Tensor) -> None:
    """Add to `blank` what is drawn in that grey. Only the fields that hold enough of it are looked at."""
    for number, fields in enumerate(extreme.area_px >= LEAST_PX):
        boxes = cv2.connectedComponentsWithStats(_grown(fields.view(np.uint8), 1))[2][1:, :4] * FIELD_PX
        for left, top, width, height in boxes.tolist():
            window = number, slice(top, top + height), slice(left, left + width)
            away = ((pixels[window] - extreme.grey[number]).abs() / deviation[number]).cpu().numpy()
            blank[window] |= torch.from_numpy(_drawn(away, ~blank[window].cpu().numpy())).to(blank.device)


def _drawn(away: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    solid = ((away == 0) & is_seen).view(np.uint8)
    inner, outer = (_grown(solid, reach_px) for reach_px in (1, 2))
    count, parts = cv2.connectedComponents(outer)
    area_px = np.bincount(parts[solid > 0], minlength=count)
    strokes = cv2.connectedComponents(solid)[1][solid > 0]
    stroke_counts = np.bincount(parts[solid > 0], 1 / np.bincount(strokes)[strokes], count)
    is_drawn = area_px >= np.maximum(LEAST_PX, LEAST_STROKE_PX * stroke_counts)
    for rim, contrast in zip((inner > solid, outer > inner), RIM_CONTRASTS, strict=True):
        rim &= is_seen
        is_drawn &= np.bincount(parts[rim], away[rim] - contrast, count) > 0
    return _grown(is_drawn[parts].view(np.uint8), MARGIN_PX).view(bool)


def _grown(mask: np.ndarray, reach_px: int) -> np.ndarray:
    return cv2.dilate(mask, np.ones((2 * reach_px + 1,) * 2, np.uint8))
