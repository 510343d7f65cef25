"""Grey images that are stored in colour, often for the sake of a coloured scale bar."""

import numpy as np

# JPEG tints greys by a few levels.
TINT_LEVELS = 8
MOST_COLOURED_SHARE = 0.1


def are_coloured(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) -> (...) bool."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    highest, lowest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    return highest - lowest > TINT_LEVELS if rgb.dtype == np.uint8 else highest > lowest
