"""The densities that a run supports, each as a count and an extent in every image."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.batch.tallies import LONG_FROM_NM, SHORT_BELOW_NM
from synapse_detect.study.frame import Subset
from synapse_detect.study.results import Results

LENGTH_EDGES_NM, AREA_EDGES_UM2 = (SHORT_BELOW_NM, LONG_FROM_NM), (0.05, 0.15)


class Measure(NamedTuple):
    name: str
    counts: np.ndarray
    """(images,)"""
    extents: np.ndarray
    """(images,) areas or volumes, 0 where the image does not give this density."""
    subset: Subset | None = None
    """Which of the audit's counts corrects it; None for that of all synapses."""
    audited: np.ndarray | None = None
    """(images,) the detector's figure for that count, unless it is `counts`. Both take one factor."""


def measures(results: Results) -> list[Measure]:
    """The one that leads the report comes first."""
    summary = results.summary
    profiles = _measure("profiles_per_um2", summary["profiles"], summary["tissue_um2"])
    framed = _measure("framed_profiles_per_um2", summary["framed_profiles"], summary["frame_um2"])
    synapses = _measure("synapses_per_um3", summary["counted_synapses"], summary["counted_volume_um3"])
    if results.is_whole:
        found = [synapses, *(own._replace(audited=synapses.counts) for own in (framed, profiles))]
        found += _parts(results, synapses, "counted_synapses")
    else:
        framed, synapses = framed._replace(subset="framed"), synapses._replace(subset="new")
        # The frame times the mean length is the volume that a section samples. An image may lack profiles.
        lengths_um = summary["framed_profiles_per_um2"] / summary["size_frequency_per_um3"]
        volumes_um3 = summary["frame_um2"] * lengths_um.fillna(lengths_um.mean())
        volumes_um3 = volumes_um3.where(summary["counted_volume_um3"].isna())
        by_size = _measure("size_frequency_per_um3", summary["framed_profiles"], volumes_um3)
        found = [framed, profiles, by_size._replace(subset="framed", audited=framed.counts), synapses]
        found += [*_parts(results, framed, "framed_profiles"), *_parts(results, profiles, "profiles")]
    return [measure for measure in found if measure.extents.any()]


def _measure(name: str, counts: pd.Series, extents: pd.Series) -> Measure:
    return Measure(name, (counts * (extents > 0)).fillna(0).to_numpy(), extents.fillna(0).to_numpy())


def _parts(results: Results, whole: Measure, column: str) -> Iterator[Measure]:
    """By type, whose counts are in that column of types.csv, and by size."""
    parts = {}
    if results.types is not None and column in results.types:
        for name, rows in results.types.groupby("type", sort=False):
            counts = rows.set_index("image")[column].reindex(results.summary["image"])
            parts[f"type {name or 'unknown'}"] = counts.fillna(0).to_numpy(float) * (whole.extents > 0)
    if (sizes := _size_classes(results)).any():
        size, (low, high) = (
            ("area_um2", AREA_EDGES_UM2) if results.is_whole else ("length_nm", LENGTH_EDGES_NM)
        )
        sizes[~sizes.any(1)] = sizes.sum(0)
        names = (f"under {low:g}", f"{low:g} to {high:g}", f"{high:g} or more")
        for name, shares in zip(names, (sizes / sizes.sum(1, keepdims=True)).T, strict=True):
            parts[f"{size} {name}"] = whole.counts * shares
    for name, counts in parts.items():
        yield whole._replace(name=f"{whole.name}: {name}", counts=counts, audited=whole.counts)


def _size_classes(results: Results) -> np.ndarray:
    """(images, 3) the small, the middling and the large in the counting frame."""
    summary = results.summary
    if results.is_whole:
        found = results.found[results.found["area_um2"] > 0]
        bins = [np.arange(len(summary) + 1), np.array([0, *AREA_EDGES_UM2, np.inf])]
        return np.histogram2d(found["image"], found["area_um2"], bins)[0]
    short, long = summary["short_share"], summary["long_share"]
    shares = np.column_stack([short, (1 - short - long).clip(lower=0), long])
    return np.nan_to_num(shares * summary[["framed_profiles"]].to_numpy())
