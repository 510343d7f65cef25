"""Counts and mean sizes of one image, in all and by type."""

import math
from typing import Any

import numpy as np

from synapse_detect.model import Model

TYPE_COLUMNS = {
    "image": "str",
    "type": "str",
    "profiles": "int",
    "profiles_per_um2": "float",
    "synapses": "Int64",
    "counted_synapses": "Int64",
    "synapses_per_um3": "float",
    "mean_length_nm": "float",
    "mean_area_um2": "float",
}
_SUMS = ("profiles", "lengths", "length_nm", "synapses", "areas", "area_um2", "counted_synapses")


class Tally:
    """What an edge cuts is counted, but is left out of the means."""

    def __init__(self, model: Model) -> None:
        self._names, self._kinds = model.type_names, np.r_[0, 1 + model.type_numbers]
        self._sums = np.zeros((len(_SUMS), 1 + len(self._names)))

    def add_profiles(self, profiles: np.ndarray) -> None:
        self._add(0, profiles, profiles["length_nm"])

    def add_synapses(self, synapses: np.ndarray, is_counted: np.ndarray) -> None:
        self._add(3, synapses, synapses["area_um2"], is_counted)

    def _add(self, first: int, records: np.ndarray, sizes: np.ndarray, *more: np.ndarray) -> None:
        has_size, kinds = ~records["is_cut"] & (sizes > 0), self._kinds[records["type_example"]]
        for row, values in enumerate((None, has_size, np.where(has_size, sizes, 0), *more), start=first):
            self._sums[row] += np.bincount(kinds, values, self._sums.shape[1])

    def in_all(self, tissue_um2: float, volume_um3: float | None) -> dict[str, Any]:
        """`volume_um3` is None unless the image is a stack."""
        return _figures(self._sums.sum(1), tissue_um2, volume_um3)

    def by_type(self, tissue_um2: float, volume_um3: float | None) -> list[dict[str, Any]]:
        """Those that score too low to have a type come last, where there are any."""
        kinds = [*enumerate(self._names, start=1), *[(0, "")] * bool(self._names and self._sums[:, 0].any())]
        return [
            {"type": name} | _figures(self._sums[:, kind], tissue_um2, volume_um3) for kind, name in kinds
        ]


def _figures(values: np.ndarray, tissue_um2: float, volume_um3: float | None) -> dict[str, Any]:
    sums = dict(zip(_SUMS, values.tolist(), strict=True))
    figures = {
        "profiles": sums["profiles"],
        "profiles_per_um2": sums["profiles"] / (tissue_um2 or math.nan),
        "mean_length_nm": round(sums["length_nm"] / (sums["lengths"] or math.nan), 1),
    }
    if volume_um3 is None:
        return figures
    return figures | {
        "synapses": sums["synapses"],
        "counted_synapses": sums["counted_synapses"],
        "synapses_per_um3": sums["counted_synapses"] / (volume_um3 or math.nan),
        "mean_area_um2": sums["area_um2"] / (sums["areas"] or math.nan),
    }
