"""A drawing of neuropil, for the demo and for tests. It proves the plumbing, never the accuracy."""

import cv2
import numpy as np
from scipy.spatial import Voronoi

PIXEL_SIZE_NM = 9.0
CELL_PX = 70
SYNAPSE_SPACING_PX = 75
CYTOPLASM, ORGANELLE, MEMBRANE, DENSITY = 180, 120, 95, 40


def synthetic_tissue(
    seed: int = 0, height: int = 768, width: int = 768, layers: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """(layers, height, width) uint8 at `PIXEL_SIZE_NM`, and the (n, 3) z, y, x of its synapses.

    Each synapse runs through all layers.
    """
    random = np.random.default_rng(seed)
    size = np.array([width, height])
    cells = random.uniform(-CELL_PX, size + CELL_PX, (int(np.prod(size / CELL_PX + 2)) + 4, 2))
    diagram = Voronoi(cells)
    walls = [diagram.vertices[ends] for ends in diagram.ridge_vertices if -1 not in ends]
    drawing = np.full((height, width), CYTOPLASM, np.uint8)

    def disc(centre_xy: np.ndarray, radius_px: int, grey: int, thickness: int) -> None:
        cv2.circle(drawing, centre_xy.round().astype(int).tolist(), radius_px, grey, thickness, cv2.LINE_AA)

    def line(ends_xy: np.ndarray, grey: int, thickness: int) -> None:
        cv2.line(drawing, *ends_xy.clip(-1e6, 1e6).round().astype(int).tolist(), grey, thickness, cv2.LINE_AA)

    for centre in cells:
        disc(
            centre,
            *((int(random.integers(8, 16)), ORGANELLE, -1) if random.random() < 0.3 else (3, MEMBRANE, 1)),
        )
    for wall in walls:
        line(wall, MEMBRANE, 2)
    synapses = np.empty((0, 2))
    for wall in random.permutation(walls)[: len(walls) // 6]:
        centre, along = wall.mean(0), wall[1] - wall[0]
        is_clear = (np.linalg.norm(synapses - centre, axis=1) > SYNAPSE_SPACING_PX).all()
        if np.linalg.norm(along) > 25 and is_clear and ((centre > 4) & (centre < size - 5)).all():
            along /= np.linalg.norm(along)
            line(centre + np.outer([-10, 10], along), DENSITY, 7)
            for offset in random.normal(0, 6, (8, 2)):
                disc(centre + 16 * np.array([along[1], -along[0]]) + offset, 2, MEMBRANE, 1)
            synapses = np.vstack([synapses, centre.round()])

    stack = [
        cv2.GaussianBlur(drawing + random.normal(0, 22, drawing.shape), (0, 0), 1.0) for _ in range(layers)
    ]
    marks = [(z, y, x) for z in range(layers) for x, y in synapses]
    return np.clip(stack, 0, 255).astype(np.uint8), np.array(marks).reshape(-1, 3)
