"""Whether a mark stands for one profile, or for a whole synapse through all of its layers."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import MOST_SECTION_NM, has_depth
from synapse_detect.geometry.row_neighbours import row_pairs
from synapse_detect.io.images import Image

# Two synapses are hardly ever this near. Profiles of one are, even if most of them were skipped.
REPEAT_WITHIN_NM, REPEAT_DEPTH_NM, MOST_REPEATED_SHARE = 150.0, 200.0, 0.1
LEAST_LAYERS, LEAST_DEPTH_NM = 4, 400.0
# Of the layers that as many marks would hit by chance.
LEAST_SPREAD = 0.6


def recognise_marking(
    synapses: pd.DataFrame, regions: pd.DataFrame, images: Sequence[Image], stated: str | None
) -> tuple[str, str]:
    """The marking, and why it was assumed; no reason where it was `stated`. `regions` are the stated ones."""
    flat = [images[number].name for number in synapses["image"].unique() if not has_depth(images[number])]
    if stated == "synapses" and flat:
        raise InputError(
            f"{flat[0]}: whole synapses need a stack of layers at most {MOST_SECTION_NM:g} nm apart; "
            "give --section-thickness-nm and --stack as needed, or use --marking profiles"
        )
    if stated:
        return stated, ""
    if flat or synapses.empty:
        return "profiles", "the images are no stacks of thin sections"
    if _repeated_share(synapses, images) > MOST_REPEATED_SHARE:
        return "profiles", "marks go on from layer to layer"
    if _keeps_to_some_layers(synapses, regions, images):
        return "profiles", "the marks keep to some of the layers"
    return "synapses", "the marks are spread through the layers and do not repeat"


def _repeated_share(synapses: pd.DataFrame, images: Sequence[Image]) -> float:
    """Of the marks, those that have another just above or below."""
    voxels_nm = np.array([image.voxel_nm for image in images])
    places_nm = synapses[["z", "y", "x"]].to_numpy() * voxels_nm[synapses["image"]]
    rows = np.column_stack([synapses["image"], places_nm * (REPEAT_WITHIN_NM / REPEAT_DEPTH_NM, 1, 1)])
    mark, other, _ = row_pairs(rows, rows, REPEAT_WITHIN_NM * 1.25, axes=3)
    return len(np.unique(mark[places_nm[mark, 0] != places_nm[other, 0]])) / len(rows)


def _keeps_to_some_layers(synapses: pd.DataFrame, regions: pd.DataFrame, images: Sequence[Image]) -> bool:
    """By their regions, by an even step, or by crowding into fewer layers than chance would have it."""
    if len(regions):
        stated = regions[["image", "z"]].drop_duplicates()
        if len(stated.merge(stated.assign(z=stated["z"] + 1))) < len(stated) / 2:
            return True
    hit = by_chance = 0.0
    steps: list[int] = []
    depth_nm = 0.0
    for number, own in synapses.groupby("image"):
        layers, thickness_nm = np.unique(own["z"]), images[number].section_thickness_nm or 0
        for run in marked_runs(own["z"].to_numpy(), thickness_nm, by_layers=True):
            count = own["z"].between(run.start, run.stop - 1).sum()
            by_chance += len(run) * (1 - (1 - 1 / len(run)) ** count)
            depth_nm = max(depth_nm, len(run) * thickness_nm)
        hit, steps = hit + len(layers), [*steps, *np.diff(layers).tolist()]
    is_even = math.gcd(*steps) > 1 and math.gcd(*steps) ** len(steps) > 100
    return hit < LEAST_LAYERS or depth_nm < LEAST_DEPTH_NM or is_even or hit < LEAST_SPREAD * by_chance


def marked_runs(z: np.ndarray, thickness_nm: float, by_layers: bool = False) -> list[range]:
    """The layers from the first mark to the last, without the gaps that are far too long for chance.

    Chance goes by the number of marks, or else by that of the layers that hold any.
    """
    ordered = np.unique(z) if by_layers else np.sort(z)
    gaps = np.diff(ordered)
    usual = gaps[gaps <= np.quantile(gaps, 0.9)].mean() if len(gaps) else 0
    cuts = np.flatnonzero(gaps > max(20 * usual, 1000 / thickness_nm)) + 1
    return [range(part[0], part[-1] + 1) for part in np.split(ordered, cuts)]
