"""Link the profiles in the layers of a stack into synapses, and count those per volume."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import MEASURED_FIELDS
from synapse_detect.detection.sizes import face_on_diameters_nm
from synapse_detect.geometry.coordinates import px_to_corner_nm, px_to_index
from synapse_detect.geometry.row_neighbours import row_pairs

# A synapse is a disc some 200 to 500 nm across, so one profile lies within about a radius of the next.
LINK_RADIUS_NM = 200.0
# Layers this far apart can show one synapse. Twice this bridges a lost section of the usual 40 to 70 nm.
SECTION_NM = 50.0
MAX_LINK_DEPTH_NM = 300.0
# The side of an image cuts the synapses within the largest radius of it, and so shifts their centres.
GUARD_NM = 250.0
DENSITY_CELL_NM = 2000.0

PROFILE = np.dtype(
    [(name, "f8") for name in ("y_nm", "x_nm", "score")]
    + [(name, "i8") for name in ("layer", "id", "resembles")]
    + MEASURED_FIELDS
)
SYNAPSE = np.dtype(
    [(name, "f8") for name in ("layer", "y_nm", "x_nm", "score")]
    + [(name, "i8") for name in ("first_layer", "last_layer", "profiles", "id", "resembles")]
    + [(name, "f8") for name in ("depth_nm", "drift_nm", "area_um2")]
    + MEASURED_FIELDS
)
"""The centre, the best profile's score and example, the first one's id, the extent, and what was measured."""

type Profiles = pd.DataFrame | np.ndarray | Mapping[str, Any]
"""Any table with the columns layer, y_nm and x_nm, for one stack."""


def link_reach(section_thickness_nm: float) -> int:
    """The most layers between linked profiles: across one lost section, or as much of finer ones."""
    bridged = max(2, round(2 * SECTION_NM / section_thickness_nm))
    return min(bridged, int(MAX_LINK_DEPTH_NM / section_thickness_nm))


def link_profiles(
    profiles: Profiles, section_thickness_nm: float, outlines_nm: np.ndarray | None = None
) -> np.ndarray:
    """(n,) the synapse of each profile, numbered from 0 in order of appearance.

    A profile is paired with at most one above and one below, the nearest layers and the nearest profiles
    first, so that two synapses which touch at one end stay two. One that is left without any partner is
    taken for a second piece of the nearest profile in a neighbouring layer. With `outlines_nm`, a profile
    that is seen face on reaches as far as its own radius.
    """
    # SciPy is slow to import, and single layers never need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    points = np.column_stack([np.asarray(profiles[name], np.float64) for name in ("layer", "y_nm", "x_nm")])
    count, reach = len(points), link_reach(section_thickness_nm)
    radii_nm = np.full(count, LINK_RADIUS_NM)
    if outlines_nm is not None:
        radii_nm = np.maximum(radii_nm, face_on_diameters_nm(outlines_nm) / 2)

    def near_pairs(step: int) -> list[tuple[float, int, int]]:
        """The distance and the two profiles, `step` layers apart; the nearest first."""
        moved = points + np.array([step, 0, 0])
        upper, lower, gap_nm = row_pairs(moved, points, radii_nm.max(initial=LINK_RADIUS_NM))
        is_near = gap_nm <= np.maximum(radii_nm[upper], radii_nm[lower])
        return sorted(zip(*(part[is_near].tolist() for part in (gap_nm, upper, lower)), strict=True))

    below: dict[int, int] = {}
    above: dict[int, int] = {}
    pairs = [near_pairs(step) for step in range(1, reach + 1)]
    for _, upper, lower in itertools.chain(*pairs):
        if upper not in below and lower not in above:
            below[upper], above[lower] = lower, upper
    for _, upper, lower in itertools.chain(*pairs[:1]):
        for piece, whole in ((upper, lower), (lower, upper)):
            if piece not in below and piece not in above:
                below[piece] = whole
    ends = np.array(list(below.items()), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(below)), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def describe_synapses(profiles: np.ndarray, ids: np.ndarray, section_thickness_nm: float) -> np.ndarray:
    """Records of type `SYNAPSE`; record i describes those records of type `PROFILE` whose `ids` are i."""
    order = np.argsort(ids, kind="stable")
    _, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)

    def over_profiles(operation: np.ufunc, name: str) -> np.ndarray:
        return operation.reduceat(np.asarray(profiles[name], np.float64)[order], starts)

    synapses = np.zeros(len(counts), SYNAPSE)
    for name in ("layer", "y_nm", "x_nm"):
        synapses[name] = over_profiles(np.add, name) / counts
    synapses["score"] = over_profiles(np.maximum, "score")
    synapses["first_layer"] = over_profiles(np.minimum, "layer")
    synapses["last_layer"] = over_profiles(np.maximum, "layer")
    synapses["profiles"], synapses["id"] = counts, over_profiles(np.minimum, "id")
    synapses["resembles"] = profiles["resembles"][np.lexsort((-profiles["score"], ids))[starts]]
    synapses["depth_nm"] = (synapses["last_layer"] - synapses["first_layer"] + 1) * section_thickness_nm
    spans_nm = [over_profiles(np.maximum, at) - over_profiles(np.minimum, at) for at in ("y_nm", "x_nm")]
    synapses["drift_nm"] = np.hypot(*spans_nm)
    return synapses


class Disector:
    """Counts each synapse of a stack at one point, so that large ones are no likelier to count than small.

    A synapse counts in the layer where it first shows, if the layer before could have shown it, and if its
    centre lies inside the guard band. The volume is that in which such a point can lie. Where a model gives
    the centres of whole synapses, those are the points, and the guard band runs above and below too.

    Attributes:
        volume_um3: The tissue in which synapses are counted.
        cell_nm: The depth, height and width of a cell of the density map.
    """

    def __init__(
        self,
        tissue_um2: np.ndarray,
        height_nm: float,
        width_nm: float,
        section_thickness_nm: float,
        by_centres: bool = False,
    ) -> None:
        """`tissue_um2` is the area of tissue in each layer."""
        # A lost section is bridged, so what begins in it is counted in the next one.
        padded = np.pad(tissue_um2, 1)
        areas_um2 = np.maximum(tissue_um2, np.minimum(padded[:-2], padded[2:]))
        self._areas_um2 = np.minimum(areas_um2, np.pad(areas_um2[:-1], (1, 0)))
        self._by_centres = by_centres
        if by_centres:
            guard = max(1, round(GUARD_NM / section_thickness_nm))
            self._areas_um2[:guard] = self._areas_um2[-guard:] = 0
        self._size_nm = np.array([len(tissue_um2) * section_thickness_nm, height_nm, width_nm])
        self._thickness_nm = section_thickness_nm
        frame_share = ((self._size_nm[1:] - 2 * GUARD_NM).clip(0) / self._size_nm[1:]).prod()
        self.volume_um3 = float(self._areas_um2.sum() * frame_share * section_thickness_nm / 1e3)
        cells = np.maximum(1, (self._size_nm / DENSITY_CELL_NM).round().astype(int))
        self.cell_nm = self._size_nm / cells
        self._counts = np.zeros(cells, np.int32)

    @property
    def count(self) -> int:
        return int(self._counts.sum())

    def add(self, synapses: np.ndarray) -> np.ndarray:
        """Count records of type `SYNAPSE`. Returns (n,) whether each was counted."""
        layers = self.counting_layers(synapses)
        points_nm = np.column_stack(
            [px_to_corner_nm(layers, self._thickness_nm), synapses["y_nm"], synapses["x_nm"]]
        )
        is_inside = (points_nm >= GUARD_NM) & (points_nm < self._size_nm - GUARD_NM)
        counted = is_inside[:, 1:].all(1) & (self._areas_um2[layers] > 0)
        np.add.at(self._counts, tuple((points_nm[counted] // self.cell_nm).astype(int).T), 1)
        return counted

    def counting_layers(self, synapses: np.ndarray) -> np.ndarray:
        return px_to_index(synapses["layer"]) if self._by_centres else synapses["first_layer"]

    def cell_of_layer(self, z: Any) -> Any:
        return (px_to_corner_nm(z, self._thickness_nm) // self.cell_nm[0]).astype(int)

    def density_map(self) -> np.ndarray:
        """(depth, height, width) counted synapses per µm³ of each cell, blank parts included."""
        cell_of_layer = self.cell_of_layer(np.arange(len(self._areas_um2)))
        depths_nm = np.bincount(cell_of_layer, self._areas_um2 > 0, len(self._counts)) * self._thickness_nm
        heights_nm, widths_nm = (
            np.diff(np.linspace(0, size_nm, cells + 1).clip(GUARD_NM, size_nm - GUARD_NM))
            for size_nm, cells in zip(self._size_nm[1:], self._counts.shape[1:], strict=True)
        )
        volumes_um3 = depths_nm[:, None, None] * heights_nm[:, None] * widths_nm / 1e9
        return (self._counts / np.where(volumes_um3 > 0, volumes_um3, np.nan)).astype(np.float32)
