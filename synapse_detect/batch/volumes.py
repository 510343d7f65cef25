"""The synapses of stacks: listed, counted and mapped."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import pandas as pd

from synapse_detect.batch.area_disector import AreaDisector
from synapse_detect.batch.journal import Journal
from synapse_detect.batch.tallies import Tally
from synapse_detect.config import Settings
from synapse_detect.detection.linking import Disector
from synapse_detect.detection.synapses import synapses_table
from synapse_detect.geometry.blocks import grid
from synapse_detect.io.files import write_table
from synapse_detect.io.images import Image
from synapse_detect.io.images.tiff import write_calibrated_tiff
from synapse_detect.model import Model

if TYPE_CHECKING:
    from synapse_detect.io.segmentation import Segmentation

# A call of pandas takes as long as detecting in a small image, so tables are made of many rows at once.
ROWS_AT_ONCE = 20_000


class SynapseTable:
    """synapses.csv, written in batches."""

    def __init__(
        self, file: IO[str], model: Model, neurons: "Segmentation | None", counted_threshold: float
    ) -> None:
        self._file, self._model, self._neurons, self.counted_threshold = (
            file,
            model,
            neurons,
            counted_threshold,
        )
        self._parts: list[tuple[Image, np.ndarray, np.ndarray]] = []
        self._pairs: list[pd.DataFrame] = []
        self._rows = 0

    def add(self, image: Image, synapses: np.ndarray, counted: np.ndarray) -> None:
        if self._rows >= ROWS_AT_ONCE:
            self.flush()
        self._parts.append((image, synapses, counted))
        self._rows += len(synapses) + 1

    def rows(self, images: Sequence[Image], parts: Sequence[np.ndarray]) -> pd.DataFrame:
        table = synapses_table(self._model, images, parts)
        return self._neurons.with_ids(table) if self._neurons else table

    def flush(self) -> None:
        images, parts, counted = list(zip(*self._parts, strict=True)) or ((), (), ())
        table = self.rows(images, parts)
        table.insert(table.columns.get_loc("id"), "counted", np.concatenate([np.empty(0, bool), *counted]))
        if self._neurons:
            self._pairs.append(
                table.loc[
                    table["score"] >= self.counted_threshold, ["image", "pre_id", "post_id", "area_um2"]
                ]
            )
        write_table(table, self._file, header=self._file.tell() == 0)
        self._parts, self._rows = [], 0

    def write_edges(self, path: Path) -> None:
        from synapse_detect.io.segmentation import edge_list

        write_table(edge_list(pd.concat(self._pairs)), path)


class VolumeCounter:
    def __init__(
        self, image: Image, index: int, journal: Journal, settings: Settings, table: SynapseTable
    ) -> None:
        assert image.section_thickness_nm is not None
        self._image, self.table, thickness_nm = image, table, image.section_thickness_nm
        if image.area is None:
            height_nm, width_nm = (side_px * image.pixel_size_nm for side_px in image.shape[1:])
            tissue_um2 = journal.tissue_um2(index)
            self._disector = Disector(tissue_um2, height_nm, width_nm, thickness_nm, settings.is_whole)
        else:
            self._disector = AreaDisector(
                image, index, journal, grid(image, settings.grid), settings.is_whole
            )

    def add(self, synapses: np.ndarray, tally: Tally) -> None:
        if not len(synapses):
            return
        is_accepted, counted = (
            synapses["score"] >= self.table.counted_threshold,
            np.zeros(len(synapses), bool),
        )
        counted[is_accepted] = self._disector.add(synapses[is_accepted])
        self.table.add(self._image, synapses, counted)
        tally.add_synapses(synapses[is_accepted], counted[is_accepted])

    def finish(self, map_path: Path) -> float:
        """Write the density map, and return the volume in µm³ in which synapses were counted."""
        disector = self._disector
        write_calibrated_tiff(map_path, disector.density_map(), tuple(disector.cell_nm / 1e3), "um")
        return disector.volume_um3
