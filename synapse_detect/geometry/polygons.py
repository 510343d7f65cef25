"""Outlines, as (..., vertices, 2) arrays of y and x. A line is one that runs there and back."""

import cv2
import numpy as np

FINE_BITS = 3
# Of a path's length. A half circle's ends lie 0.64 of it apart.
CLOSED_WITHIN = 0.35


def enclosed_area(outlines: np.ndarray) -> np.ndarray:
    """By the shoelace formula."""
    y, x = np.moveaxis(outlines - outlines[..., :1, :], -1, 0)
    return np.abs((y * np.roll(x, -1, -1) - x * np.roll(y, -1, -1)).sum(-1)) / 2


def there_and_back(line: np.ndarray) -> np.ndarray:
    return np.concatenate([line, line[-2:0:-1]])


def as_drawn(path: np.ndarray) -> np.ndarray:
    """A path that comes back towards its start encloses an area. Any other is a line."""
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    return path if np.linalg.norm(path[-1] - path[0]) < CLOSED_WITHIN * length else there_and_back(path)


def drawn_length(outline: np.ndarray) -> float:
    """Of one outline: along it if it is a line, and else between its farthest points."""
    perimeter = np.linalg.norm(outline - np.roll(outline, 1, 0), axis=1).sum()
    if is_line(outline):
        return float(perimeter / 2)
    hull = cv2.convexHull((outline - outline[0]).astype(np.float32))[:, 0]
    return float(np.linalg.norm(hull[:, None] - hull, axis=2).max())


def is_line(outline: np.ndarray) -> bool:
    return bool(enclosed_area(outline) <= 1e-6 * np.ptp(outline, axis=0).max() ** 2)


def filled(outline_px: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The mask of the pixels whose centres one outline holds.

    OpenCV also fills every pixel that the border touches, so it draws on a finer grid.
    """
    fine = 1 << FINE_BITS
    canvas = np.zeros(np.multiply(shape, fine), np.uint8)
    cv2.fillPoly(canvas, [np.rint(outline_px[:, ::-1] * fine).astype(np.int32)], 1)
    return canvas[::fine, ::fine].astype(bool)


def window_of(outline_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first y and x of a box of pixels around one outline, and the outline's mask within it."""
    corner = np.floor(outline_px.min(0)).astype(int)
    return corner, filled(outline_px - corner, tuple(np.ceil(outline_px.max(0)).astype(int) - corner + 1))


def dice(one_px: np.ndarray, other_px: np.ndarray) -> float:
    """The overlap of two outlines, from 0 to 1."""
    both = np.concatenate([one_px, other_px])
    shape = tuple(np.ceil(np.ptp(both, axis=0)).astype(int) + 1)
    one, other = (filled(outline - both.min(0), shape) for outline in (one_px, other_px))
    return float(2 * (one & other).sum() / max(one.sum() + other.sum(), 1))


def midpoint(vertices: np.ndarray) -> list[float]:
    """Halfway along a path."""
    distances = np.append(0, np.cumsum(np.linalg.norm(np.diff(vertices, axis=0), axis=1)))
    return [float(np.interp(distances[-1] / 2, distances, values)) for values in vertices.T]
