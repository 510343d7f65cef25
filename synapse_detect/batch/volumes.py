"""The synapses of stacks: linked as the layers come, listed, counted and mapped."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from synapse_detect.detection.linking import Disector, link_so_far
from synapse_detect.io.files import write_table
from synapse_detect.io.images import Image
from synapse_detect.io.images.tiff import write_calibrated_tiff

# A call of pandas takes as long as detecting in a small image, so tables are made of many rows at once.
ROWS_AT_ONCE = 20_000


def is_volume(image: Image) -> bool:
    return image.section_thickness_nm is not None and image.shape[0] > 1


class SynapseTable:
    """synapses.csv, written in batches."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._parts: list[tuple[Image, np.ndarray, np.ndarray]] = []
        self._rows = 0

    def add(self, image: Image, synapses: np.ndarray, counted: np.ndarray) -> None:
        if self._rows >= ROWS_AT_ONCE:
            self.flush()
        self._parts.append((image, synapses, counted))
        self._rows += len(synapses)

    def flush(self) -> None:
        images, parts, counted = zip(*self._parts, strict=True)
        found = np.concatenate(parts)
        owner = np.repeat(np.arange(len(images)), [len(part) for part in parts])
        sizes_nm = np.array([(image.section_thickness_nm, image.pixel_size_nm) for image in images])[owner]
        table = {
            "image": np.array([image.name for image in images], object)[owner],
            "z": found["layer"].round(1),
            "y": (found["y_nm"] / sizes_nm[:, 1]).round(1),
            "x": (found["x_nm"] / sizes_nm[:, 1]).round(1),
            **{name: found[name] for name in ("score", "first_layer", "last_layer", "profiles")},
            "z_nm": (found["layer"] * sizes_nm[:, 0]).round(1),
            **{name: found[name].round(1) for name in ("y_nm", "x_nm", "depth_nm", "drift_nm")},
            "counted": np.concatenate(counted),
        }
        write_table(pd.DataFrame(table), self._file, header=self._file.tell() == 0)
        self._parts, self._rows = [], 0


class _OpenSynapses:
    """Holds the profiles of the synapses that may still grow, and hands on those that have ended."""

    def __init__(self, thickness_nm: float, on_ended: Callable[[np.ndarray], None]) -> None:
        self._thickness_nm, self._on_ended = thickness_nm, on_ended
        self._open: list[np.ndarray] = []
        self._new_rows = 0

    def add(self, z: int, profiles: np.ndarray) -> None:
        self._open.append(profiles)
        self._new_rows += len(profiles) + 1
        if self._new_rows >= ROWS_AT_ONCE:
            self.link(z + 1)

    def link(self, next_layer: float) -> None:
        ended, others = link_so_far(np.concatenate(self._open), self._thickness_nm, next_layer)
        self._on_ended(ended)
        self._open, self._new_rows = [others], 0


class VolumeLinker:
    """Low scores are linked only with each other, so that listing them changes no accepted synapse."""

    def __init__(self, image: Image, tissue_um2: np.ndarray, table: SynapseTable) -> None:
        assert image.section_thickness_nm is not None
        self._image, self._table, thickness_nm = image, table, image.section_thickness_nm
        height_nm, width_nm = (side_px * image.pixel_size_nm for side_px in image.shape[1:])
        self._disector = Disector(tissue_um2, height_nm, width_nm, thickness_nm)
        self._accepted = _OpenSynapses(thickness_nm, self._count)
        self._low = _OpenSynapses(
            thickness_nm, lambda ended: table.add(image, ended, np.zeros(len(ended), bool))
        )
        self._synapses = 0

    def add(self, z: int, accepted: np.ndarray, low: np.ndarray) -> None:
        self._accepted.add(z, accepted)
        self._low.add(z, low)

    def _count(self, ended: np.ndarray) -> None:
        self._table.add(self._image, ended, self._disector.add(ended))
        self._synapses += len(ended)

    def finish(self, map_path: Path) -> dict[str, Any]:
        """Write the density map, and return the stack's figures for the summary."""
        self._accepted.link(math.inf)
        self._low.link(math.inf)
        disector = self._disector
        write_calibrated_tiff(map_path, disector.density_map(), tuple(disector.cell_nm / 1e3), "um")
        return {
            "synapses": self._synapses,
            "counted_synapses": disector.count,
            "counted_volume_um3": disector.volume_um3,
            "synapses_per_um3": disector.count / (disector.volume_um3 or math.nan),
        }
