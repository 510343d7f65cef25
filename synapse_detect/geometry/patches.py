"""Where marks lie in patches that leave much of a layer empty, and the boxes that cover those patches.

Points are (n, 2) y and x, and boxes (m, 4) y0, x0, y1, x1, all in nanometres from the layer's corner.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.special import pdtr

from synapse_detect.geometry.boxes import mask_to_boxes, summed_area

# One synapse shows in many layers and drifts as it goes, so marks this near count as one site.
SITE_NM = 500.0
NEIGHBOURS = 3
# In spacings, the side of the square that a site has to itself: the longest link within a patch, the radius
# of the smallest gap that is taken for unmarked, and the margin around the outermost sites.
LINK, GAP, MARGIN = 3.0, 2.0, 0.4
# Synapses come in clusters, which say little of the gaps between them.
MIN_SPACING_NM = 1500.0
MIN_PATCH_SITES = 3
MIN_SITES = 5
# With this many sites, a layer that they fill is whole, whatever the other layers hold.
SPREAD_SITES = 12
# Fully marked tissue has vessels and cell bodies too, and a few synapses would not be missed.
MIN_EMPTY_SHARE, MIN_EMPTY_NM2 = 0.25, 25e6
# A cover is cut to fit its sites, so it is taken for this much larger.
SLACK = 1.25
# Sites that are spread at random give this much in well under 1 of 1,000 layers.
MIN_EVIDENCE = 10.0
STRAY_LAYER_CHANCE = 1e-4


class Cover(NamedTuple):
    sites: np.ndarray
    groups: np.ndarray
    """(n,) the group of each site."""
    boxes: dict[int, np.ndarray]
    """Those of each group that is a patch. The other groups are stray marks."""
    area_nm2: float
    """Of the patches and around the strays."""

    def is_patchy(self, within_nm2: float) -> bool:
        """Whether sites that are spread over an area would hardly ever leave so much of it empty."""
        if within_nm2 - self.area_nm2 < max(MIN_EMPTY_NM2, MIN_EMPTY_SHARE * within_nm2) or not self.boxes:
            return False
        # Minus the log of the chance that each site but the first of its group falls within the cover.
        followers = len(self.sites) - len(np.unique(self.groups))
        return followers * math.log(within_nm2 / (SLACK * self.area_nm2)) >= MIN_EVIDENCE

    def boxes_at(self, points: np.ndarray) -> np.ndarray:
        """The boxes of the patches that hold any of `points`, which are among the covered marks."""
        groups = np.unique(self.groups[KDTree(self.sites).query(points)[1]])
        return np.concatenate([np.empty((0, 4)), *(self.boxes[at] for at in groups if at in self.boxes)])


def marked_boxes(layers: Sequence[np.ndarray], size_nm: np.ndarray) -> list[np.ndarray]:
    """The marks of each of several layers of one size -> the boxes in which each seems fully marked.

    Together the layers show a patch that runs through them, though each holds few marks. A layer with enough
    marks of its own may then narrow that down.
    """
    whole, whole_nm2 = np.array([[0, 0, *size_nm]]), float(size_nm.prod())
    if whole_nm2 <= MIN_EMPTY_NM2:
        return [whole] * len(layers)
    shared = _cover(np.concatenate(layers), size_nm)
    covers = [_cover(points, size_nm) for points in layers]
    counts = np.array([len(cover.sites) for cover in covers])
    usual_count = counts @ (counts - 1) / counts.sum()  # as a site sees it, so that strays hardly lower it

    def boxes_of(own: Cover) -> np.ndarray:
        count = len(own.sites)
        if count < MIN_SITES and pdtr(count, usual_count) < STRAY_LAYER_CHANCE:
            return whole[:0]
        is_spread = count >= SPREAD_SITES and own.area_nm2 > (1 - MIN_EMPTY_SHARE) * whole_nm2
        boxes = shared.boxes_at(own.sites) if shared.is_patchy(whole_nm2) and not is_spread else whole
        return own.boxes_at(own.sites) if own.is_patchy(summed_area(boxes) or whole_nm2) else boxes

    return [boxes_of(cover) for cover in covers]


def _cover(points: np.ndarray, size_nm: np.ndarray) -> Cover:
    """Group the sites by single linkage at a multiple of their spacing, and cover each group."""
    sites = _sites(points)
    count, tree = len(sites), KDTree(sites)
    if count < MIN_SITES:
        return Cover(sites, np.zeros(count, int), {}, float(size_nm.prod()))
    reach_nm = np.median(tree.query(sites, [NEIGHBOURS + 1])[0])
    spacing_nm = max(MIN_SPACING_NM, float(reach_nm) * math.sqrt(math.pi / NEIGHBOURS))
    links = tree.query_pairs(LINK * spacing_nm, output_type="ndarray")
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(count, count))
    groups = connected_components(graph, directed=False)[1]
    sizes = np.bincount(groups)
    boxes = {
        group: _closed(sites[groups == group], spacing_nm, size_nm)
        for group in np.flatnonzero(sizes >= MIN_PATCH_SITES).tolist()
    }
    strays_nm2 = sizes[sizes < MIN_PATCH_SITES].sum() * spacing_nm**2
    return Cover(sites, groups, boxes, sum(map(summed_area, boxes.values())) + strays_nm2)


def _sites(points: np.ndarray) -> np.ndarray:
    """Those points that lie farther than `SITE_NM` from every earlier site."""
    tree, is_site = KDTree(points), np.ones(len(points), bool)
    for number, point in enumerate(points):
        if is_site[number]:
            is_site[tree.query_ball_point(point, SITE_NM)] = False
            is_site[number] = True
    return points[is_site]


def _closed(sites: np.ndarray, spacing_nm: float, size_nm: np.ndarray) -> np.ndarray:
    """Boxes that cover the sites with a margin, and all between them that is too narrow to be a gap."""
    cell_nm, gap_cells = MARGIN * spacing_nm, GAP / MARGIN
    reach_nm = GAP * spacing_nm + 2 * cell_nm
    low, high = np.maximum(sites.min(0) - reach_nm, 0), np.minimum(sites.max(0) + reach_nm, size_nm)
    is_empty = np.ones(((high - low) // cell_nm).astype(int) + 1, bool)
    is_empty[tuple(((sites - low).clip(0) // cell_nm).astype(int).T)] = False
    is_gap_centre = ndimage.distance_transform_edt(is_empty) > gap_cells
    if not is_gap_centre.any():
        return np.array([[*low, *high]])
    is_covered = ndimage.distance_transform_edt(~is_gap_centre) > gap_cells - 1
    return np.minimum(mask_to_boxes(is_covered) * cell_nm + np.tile(low, 2), np.tile(high, 2))
