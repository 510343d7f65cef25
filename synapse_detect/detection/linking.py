"""Link the profiles in the layers of a stack into synapses."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import MEASURED_FIELDS
from synapse_detect.detection.sizes import face_on_diameters_nm
from synapse_detect.geometry.row_neighbours import row_pairs

# A synapse is a disc some 200 to 500 nm across, so one profile lies within about a radius of the next.
LINK_RADIUS_NM = 200.0
# Layers this far apart can show one synapse. Twice this bridges a lost section of the usual 40 to 70 nm.
SECTION_NM = 50.0
MAX_LINK_DEPTH_NM = 300.0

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
