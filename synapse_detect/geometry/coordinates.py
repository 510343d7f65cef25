"""The ways to say where something lies. Each function takes numbers, arrays, tensors or columns.

Pixels         What users give and get: from 0, with whole numbers at pixel centres.
Edges          Pixels from the first one's corner, so whole between pixels. Regions and blocks are in these.
Corner nm      Nanometres from that corner, which every scale shares. All stages work in these.
Table nm       The `y_nm` and `x_nm` of results: pixels times their size, as napari and Fiji scale them.
"""

from typing import Any

import numpy as np

# A point in either partner of a synapse, in pixels.
PARTNER_COLUMNS = [f"{side}_{axis}" for side in ("pre", "post") for axis in "zyx"]


def px_to_edge(px: Any) -> Any:
    return px + 0.5


def edge_to_px(edge: Any) -> Any:
    return edge - 0.5


def px_to_corner_nm(px: Any, pixel_size_nm: Any) -> Any:
    return px_to_edge(px) * pixel_size_nm


def corner_nm_to_px(corner_nm: Any, pixel_size_nm: Any) -> Any:
    return edge_to_px(corner_nm / pixel_size_nm)


def px_to_table_nm(px: Any, pixel_size_nm: Any) -> Any:
    return px * pixel_size_nm


def table_nm_to_px(table_nm: Any, pixel_size_nm: Any) -> Any:
    return table_nm / pixel_size_nm


def corner_nm_to_table_px(corner_nm: Any, pixel_size_nm: Any) -> Any:
    """Pixels as tables give them, to a tenth."""
    return corner_nm_to_px(corner_nm, pixel_size_nm).round(1)


def px_to_index(px: np.ndarray) -> np.ndarray:
    """The pixel that holds each position. For arrays only."""
    return np.floor(px_to_edge(px)).astype(int)


def rescale_px(px: Any, from_length: Any, to_length: Any) -> Any:
    """The same place in another grid, in which `from_length` pixels become `to_length`."""
    return edge_to_px(px_to_edge(px) * to_length / from_length)


def in_span(px: Any, start: Any, stop: Any) -> Any:
    """Whether `px` lies between two edges. Spans that touch share no point."""
    return (px_to_edge(px) >= start) & (px_to_edge(px) < stop)


def in_image(px: Any, length_px: Any) -> Any:
    """Whether `px` lies on an axis of that length, both borders included."""
    return (px_to_edge(px) >= 0) & (px_to_edge(px) <= length_px)
