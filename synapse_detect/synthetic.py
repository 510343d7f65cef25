"""A drawing of neuropil, for the demo and for tests. It proves the plumbing, never the accuracy."""

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree, Voronoi

PIXEL_SIZE_NM = 9.0
CELL_PX = 70
SYNAPSE_SPACING_PX = 75
CYTOPLASM, ORGANELLE, MEMBRANE, DENSITY = 180, 120, 95, 40
CELLS_PER_UM3, WHOLE_SPACING_NM, DENSITY_RADIUS_NM = 6, 800, 170
DISC_CELLS, DISC_CELL_NM, DISC_RADII_NM = (2, 4, 4), 1000, (120, 170, 230, 300)


def synthetic_tissue(
    seed: int = 0, height: int = 768, width: int = 768, layers: int = 1, abundance: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """(layers, height, width) uint8 at `PIXEL_SIZE_NM`, and the (n, 3) z, y, x of its synapses.

    Each synapse runs through all layers. An `abundance` below 1 draws fewer.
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
    for wall in random.permutation(walls)[: int(len(walls) * abundance) // 6]:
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


def synthetic_volume(
    seed: int = 0,
    size_nm: tuple[float, float, float] = (2400, 3600, 3600),
    pixel_size_nm: float = 24.0,
    section_thickness_nm: float = 40.0,
) -> tuple[np.ndarray, np.ndarray]:
    """(layers, height, width) uint8, and the (n, 3) z, y, x of its synapses, which are discs at any tilt.

    A seed gives the same tissue at every voxel size.
    """
    random, size = np.random.default_rng(seed), np.array(size_nm)
    cells = random.uniform(-500, size + 500, (round(np.prod(size / 1e3 + 1) * CELLS_PER_UM3), 3))
    tree, centres = KDTree(cells), np.empty((0, 3))
    for pair in random.permutation(sorted(tree.query_pairs(900))):
        centre = cells[pair].mean(0)
        gaps_nm, nearest = tree.query(centre, 3)
        is_on_wall = set(nearest[:2]) == set(pair) and gaps_nm[2] > gaps_nm[1] + 80
        is_clear = (np.linalg.norm(centres - centre, axis=1) > WHOLE_SPACING_NM).all()
        if is_on_wall and is_clear and ((centre > 0) & (centre < size)).all():
            centres = np.vstack([centres, centre])

    voxel_nm = np.array([section_thickness_nm, pixel_size_nm, pixel_size_nm])
    shape = (size / voxel_nm).round().astype(int)
    places = (np.indices(shape).reshape(3, -1).T + 0.5) * voxel_nm
    gaps_nm, nearest = tree.query(places, 2)
    apart_nm = np.linalg.norm(cells[nearest[:, 0]] - cells[nearest[:, 1]], axis=1)
    to_wall_nm = np.diff(gaps_nm**2)[:, 0] / (2 * apart_nm)
    is_dense = KDTree(centres).query(places, distance_upper_bound=DENSITY_RADIUS_NM)[0] < np.inf
    wall = np.exp(-0.5 * (to_wall_nm / np.where(is_dense, 30, 15)) ** 2)
    greys = CYTOPLASM + wall * (np.where(is_dense, DENSITY, MEMBRANE) - CYTOPLASM)
    stack = [cv2.GaussianBlur(layer, (0, 0), 0.6) for layer in random.normal(greys, 18).reshape(shape)]
    marks = (centres / voxel_nm - 0.5).round().clip(0, shape - 1)
    return np.clip(stack, 0, 255).astype(np.uint8), marks


def synthetic_discs(
    seed: int = 0, pixel_size_nm: float = 24.0, section_thickness_nm: float = 40.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat synapses of known size at every tilt, each in a membrane, with grains on its presynaptic side.

    Gives (layers, height, width) uint8, their (n, 3) z, y, x, and (n, 3) nanometres: each one's radius, as a
    vector towards the presynaptic side.
    """
    random, voxel_nm = np.random.default_rng(seed), np.array([section_thickness_nm, *[pixel_size_nm] * 2])
    cell = (DISC_CELL_NM / voxel_nm).round().astype(int)
    offsets_nm = (np.moveaxis(np.indices(cell), 0, 3) - cell // 2) * voxel_nm
    # The other membranes lie where smooth noise changes its sign.
    noise = gaussian_filter(random.normal(size=cell * DISC_CELLS), 90 / voxel_nm)
    to_wall_nm = noise / np.linalg.norm(np.gradient(noise, *voxel_nm), axis=0)
    greys = np.exp(-0.5 * (to_wall_nm / 15) ** 2) * (CYTOPLASM - MEMBRANE)
    cells, vectors_nm = list(np.ndindex(DISC_CELLS)), []
    for number, at in enumerate(cells):
        tilt, turn = number % 8 / 7 * np.pi / 2, random.uniform(0, 2 * np.pi)
        normal = np.array([np.cos(tilt), np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn)])
        radius_nm, darkness = DISC_RADII_NM[number // 8], 0
        for through_section in (-1 / 3, 0, 1 / 3):
            places_nm = offsets_nm + voxel_nm * (through_section, 0, 0)
            across_nm = places_nm @ normal
            is_dense = np.square(places_nm).sum(3) - across_nm**2 < radius_nm**2
            wall = np.exp(-0.5 * (across_nm / np.where(is_dense, 22, 10)) ** 2)
            grains = is_dense & (across_nm > 60) & (across_nm < 220) & (random.random(cell) < 0.3)
            darkness += (wall * (CYTOPLASM - np.where(is_dense, DENSITY, MEMBRANE)) + grains * 60) / 3
        own = tuple(map(slice, at * cell, (at + np.ones(3, int)) * cell))
        is_near = (np.abs(across_nm - 30) < 170) & (np.linalg.norm(offsets_nm, axis=3) < radius_nm + 150)
        greys[own] = CYTOPLASM - np.maximum(darkness, greys[own] * ~is_near)
        vectors_nm.append(radius_nm * normal)
    stack = [cv2.GaussianBlur(layer, (0, 0), 0.7) for layer in random.normal(greys, 18)]
    return np.clip(stack, 0, 255).astype(np.uint8), cells * cell + cell // 2, np.array(vectors_nm)
