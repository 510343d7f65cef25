"""Count each synapse of a stack at one point, so that large ones are no likelier to count than small."""

import numpy as np

from synapse_detect.batch.counting_frame import CountingFrame, Search
from synapse_detect.geometry.coordinates import px_to_corner_nm, px_to_index, table_nm_to_px
from synapse_detect.io.images.area import Area

DENSITY_CELL_NM = 2000.0


class Disector:
    """The point lies in the layer where a synapse first shows or, `by_centres`, at its centre.

    Attributes:
        volume_um3: That in which such a point counts.
        cell_nm: The depth, height and width of a cell of the density map.
    """

    def __init__(
        self, search: Search, thickness_nm: float, by_centres: bool, area: Area | None = None
    ) -> None:
        self._frame = CountingFrame.of_synapses(search, thickness_nm, by_centres)
        self._by_centres, self._area = by_centres, area
        self._voxel_nm = np.array([thickness_nm, *[search.pixel_size_nm] * 2])
        size_nm = np.r_[search.layers * thickness_nm, search.size_nm]
        cells = np.maximum(1, (size_nm / DENSITY_CELL_NM).round().astype(int))
        self.cell_nm = size_nm / cells
        self._counts, self._volumes_um3 = np.zeros(cells, np.int32), np.zeros(cells, np.float32)
        self._layers_um2, self._is_layer_clear = np.zeros(search.layers), np.zeros(search.layers, bool)
        for block in search.blocks():
            # Only the cells of the map that the block touches, or a large mosaic would take very long.
            cores_nm = np.array([span[2:] for span in block[2:]]) * search.pixel_size_nm
            firsts = (cores_nm[:, 0] // self.cell_nm[1:]).astype(int)
            stops = np.minimum(cores_nm[:, 1] // self.cell_nm[1:] + 1, cells[1:]).astype(int)
            edges_nm = map(np.multiply, map(np.arange, firsts, stops + 1), self.cell_nm[1:])
            areas_um2 = self._frame.areas_um2(block, *edges_nm)
            depth = int(px_to_corner_nm(block.z, thickness_nm) // self.cell_nm[0])
            self._volumes_um3[depth, firsts[0] : stops[0], firsts[1] : stops[1]] += (
                areas_um2 * thickness_nm / 1e3
            )
            self._layers_um2[block.z] += areas_um2.sum()
            self._is_layer_clear[block.z] |= self._frame.clear_cells(block).any()
        self.volume_um3 = float(self._layers_um2.sum() * thickness_nm / 1e3)

    def add(self, synapses: np.ndarray) -> np.ndarray:
        """Count records of type `SYNAPSE`. Returns (n,) whether each was counted."""
        layers = px_to_index(synapses["layer"]) if self._by_centres else synapses["first_layer"]
        points = self._points(synapses, layers)
        counted = self._frame.clears(points)
        if self._area is not None:
            counted[counted] = self._area.are_within(layers[counted], points[counted, 1:])
        cells = px_to_corner_nm(points[counted], self._voxel_nm) // self.cell_nm
        np.add.at(self._counts, tuple(cells.astype(int).T), 1)
        return counted

    def size_weights(self, counted: np.ndarray) -> np.ndarray:
        """(n,) the weights of counted synapses in a mean size.

        A linked one is measured only if it is seen to end, which a deep one is less often. So each has the
        weight of Miles and Lantuéjoul: one over the room in which one of its depth would be measured.
        """
        if self._by_centres:
            return np.ones(len(counted))
        depths, kinds = np.unique(counted["last_layer"] - counted["first_layer"] + 1, return_inverse=True)
        rooms = np.array([self._layers_um2[:-depth] @ self._is_layer_clear[depth:] for depth in depths])
        ends = self._frame.clears(self._points(counted, counted["last_layer"] + 1))
        return ends / np.where(rooms > 0, rooms, np.inf)[kinds]

    def density_map(self) -> np.ndarray:
        """(depth, height, width) counted synapses per µm³ of what counts in each cell, or NaN."""
        return (self._counts / np.where(self._volumes_um3 > 0, self._volumes_um3, np.nan)).astype(np.float32)

    def _points(self, synapses: np.ndarray, layers: np.ndarray) -> np.ndarray:
        yx_px = table_nm_to_px(np.column_stack([synapses["y_nm"], synapses["x_nm"]]), self._voxel_nm[1])
        return np.column_stack([layers, yx_px.round(1)])
