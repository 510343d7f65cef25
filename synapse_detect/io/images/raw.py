"""Windows of uncompressed planes.

These are plain reads: the pages of a memory map would count as resident memory, and a file that is cut
off under a map kills the process.
"""

from pathlib import Path

import numpy as np


def read_raw_window(
    path: Path, offset_bytes: int, dtype: np.dtype, row_shape: tuple[int, ...], rows: slice, columns: slice
) -> np.ndarray:
    """Read from the plane at `offset_bytes`, whose rows have the shape (width,) or (width, samples)."""
    window = np.empty((rows.stop - rows.start, columns.stop - columns.start, *row_shape[1:]), dtype)
    pixel_bytes = window.strides[1]
    row_bytes = row_shape[0] * pixel_bytes
    start_bytes = offset_bytes + rows.start * row_bytes + columns.start * pixel_bytes
    is_one_run = window.shape[1] == row_shape[0]
    runs = window.view(np.uint8).reshape(1 if is_one_run else len(window), -1)
    with path.open("rb") as file:
        for row, run in enumerate(runs):
            file.seek(start_bytes + row * row_bytes)
            if file.readinto(run.data) < run.size:
                raise EOFError("the pixels end early")
    return window
