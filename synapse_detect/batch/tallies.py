"""Counts and mean sizes of one image, in all and by type."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from synapse_detect.model import Model

SHORT_BELOW_NM, LONG_FROM_NM = 200, 400


class Extents(NamedTuple):
    tissue_um2: float
    frame_um2: float
    volume_um3: float | None
    """None unless the image is a stack."""


class Tally:
    """Sizes come from the counting frame. To leave out all that an edge cuts would favour the small."""

    def __init__(self, model: Model) -> None:
        self._names, self._kinds = model.type_names, np.r_[0, 1 + model.type_numbers]
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1 + len(self._names)))

    def add_profiles(self, profiles: np.ndarray, is_framed: np.ndarray) -> None:
        lengths_nm = np.where(is_framed, np.nan_to_num(profiles["length_nm"]), 0)
        self._add(
            profiles,
            profiles=None,
            framed=is_framed,
            lengths=lengths_nm > 0,
            length_nm=lengths_nm,
            short=(lengths_nm > 0) & (lengths_nm < SHORT_BELOW_NM),
            long=lengths_nm >= LONG_FROM_NM,
        )

    def add_synapses(self, synapses: np.ndarray, is_counted: np.ndarray, weights: np.ndarray) -> None:
        """`weights` are those of the counted ones in the mean area."""
        self._add(synapses, synapses=None, counted=is_counted)
        areas_um2 = np.nan_to_num(synapses["area_um2"][is_counted])
        self._add(synapses[is_counted], areas=weights * (areas_um2 > 0), area_um2=weights * areas_um2)

    def _add(self, records: np.ndarray, **values: np.ndarray | None) -> None:
        kinds = self._kinds[records["type_example"]]
        for name, own in values.items():
            self._sums[name] += np.bincount(kinds, own, 1 + len(self._names))

    def in_all(self, extents: Extents) -> dict[str, Any]:
        return self._figures(slice(None), extents)

    def by_type(self, extents: Extents) -> list[dict[str, Any]]:
        """Those that score too low to have a type come last, where there are any."""
        kinds = list(enumerate(self._names, start=1))
        if kinds and any(sums[0] for sums in self._sums.values()):
            kinds.append((0, ""))
        return [{"type": name} | self._figures(kind, extents) for kind, name in kinds]

    def _figures(self, kinds: int | slice, extents: Extents) -> dict[str, Any]:
        sums = defaultdict(float, {name: float(own[kinds].sum()) for name, own in self._sums.items()})
        framed_per_um2 = _ratio(sums["framed"], extents.frame_um2)
        mean_nm = _ratio(sums["length_nm"], sums["lengths"])
        figures = {
            "profiles": sums["profiles"],
            "tissue_um2": extents.tissue_um2,
            "profiles_per_um2": _ratio(sums["profiles"], extents.tissue_um2),
            "framed_profiles": sums["framed"],
            "frame_um2": extents.frame_um2,
            "framed_profiles_per_um2": framed_per_um2,
            "mean_length_nm": round(mean_nm, 1),
            "short_share": _ratio(sums["short"], sums["lengths"]),
            "long_share": _ratio(sums["long"], sums["lengths"]),
        }
        if extents.volume_um3 is None:
            per_um3 = framed_per_um2 / (mean_nm / 1e3) if sums["framed"] else framed_per_um2
            return figures | {"size_frequency_per_um3": per_um3}
        return figures | {
            "synapses": sums["synapses"],
            "counted_synapses": sums["counted"],
            "counted_volume_um3": extents.volume_um3,
            "synapses_per_um3": _ratio(sums["counted"], extents.volume_um3),
            "mean_area_um2": _ratio(sums["area_um2"], sums["areas"]),
        }


def _ratio(part: float, whole: float) -> float:
    return part / (whole or math.nan)
