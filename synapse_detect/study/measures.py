"""The densities that a run supports, each as a count and an extent in every image."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.study.results import Results

LENGTH_EDGES_NM, AREA_EDGES_UM2 = (0, 200, 400, np.inf), (0, 0.05, 0.15, np.inf)


class Measure(NamedTuple):
    name: str
    counts: np.ndarray
    """(images,)"""
    extents: np.ndarray
    """(images,) areas or volumes, 0 where the image does not give this density."""
    follows_audit: bool
    """Whether it counts what the audit does, or a part of it."""


def measures(results: Results) -> list[Measure]:
    """That of the audit comes first."""
    summary = results.summary
    profiles = _measure("profiles_per_um2", summary["profiles"], summary["tissue_um2"], not results.is_whole)
    synapses = _measure(
        "synapses_per_um3", summary["counted_synapses"], summary["counted_volume_um3"], results.is_whole
    )
    main, other = (synapses, profiles) if results.is_whole else (profiles, synapses)
    framed = _measure("framed_profiles_per_um2", summary["framed_profiles"], summary["frame_um2"], True)
    # The frame times the mean length is the volume that a section samples. An image may lack profiles.
    lengths_um = summary["framed_profiles_per_um2"] / summary["size_frequency_per_um3"]
    volumes_um3 = summary["frame_um2"] * lengths_um.fillna(lengths_um.mean())
    by_size = _measure("size_frequency_per_um3", summary["framed_profiles"], volumes_um3, True)
    others = [framed, by_size, other, *_by_type(results, main), *_by_size(results, main)]
    return [main, *(measure for measure in others if measure.extents.any())]


def _measure(name: str, counts: pd.Series, extents: pd.Series, follows_audit: bool) -> Measure:
    return Measure(
        name, (counts * (extents > 0)).fillna(0).to_numpy(), extents.fillna(0).to_numpy(), follows_audit
    )


def _by_type(results: Results, main: Measure) -> Iterator[Measure]:
    if results.types is not None:
        for name, rows in results.types.groupby("type", sort=False):
            counts = rows.set_index("image")["counted_synapses" if results.is_whole else "profiles"]
            counts = counts.reindex(results.summary["image"]).fillna(0).to_numpy(float)
            yield main._replace(name=f"{main.name}: type {name or 'unknown'}", counts=counts)


def _by_size(results: Results, main: Measure) -> Iterator[Measure]:
    """Those that an edge cuts are shared out as the others are."""
    column, edges = ("area_um2", AREA_EDGES_UM2) if results.is_whole else ("length_nm", LENGTH_EDGES_NM)
    if column not in results.found:
        return
    found = results.found[(results.found[column] > 0) & ~results.found["is_cut"].astype(bool)]
    if found.empty:
        return
    bins = [np.arange(len(main.counts) + 1), edges]
    counts = np.histogram2d(found["image"], found[column], bins)[0]
    counts[~counts.any(1)] = counts.sum(0)
    names = (f"under {edges[1]:g}", f"{edges[1]:g} to {edges[2]:g}", f"{edges[2]:g} or more")
    for name, shares in zip(names, (counts / counts.sum(1, keepdims=True)).T, strict=True):
        yield main._replace(name=f"{main.name}: {column} {name}", counts=main.counts * shares)
