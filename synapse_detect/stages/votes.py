"""From candidates that each point at a synapse's centre to whole synapses.

Votes gather at *sites*. A small synapse has one, and a large or perforated one has several on one sheet.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.geometry.neighbours import gap_to_better, nearest_within, pairs_within
from synapse_detect.stages.orient import main_axis

POOLING_NM, POOLING_STEPS = 60.0, 2
SITE_NM, VOTER_WITHIN_NM = 120.0, 200.0
# Two sites are on one sheet if the way between them follows the cleft, and their clefts are near parallel.
ALONG_NM, ACROSS_NM, PARALLEL_POWER = 270.0, 55.0, 6
SAME_SHEET, ALWAYS_SAME_NM, SHEET_REACH_NM = 0.15, 150.0, 600.0
# A far weaker site cannot take over a strong one, as it could tie two synapses together.
LEAST_PARENT_WEIGHT = 0.05
LONGEST_CHAIN = 16


class Votes(NamedTuple):
    """A row for each candidate. Places are as in `Volume`."""

    targets: Tensor
    normals: Tensor
    """Of the membrane, up to their sign."""
    weights: Tensor


class Sites(NamedTuple):
    places: Tensor
    normals: Tensor
    votes: Tensor
    """(s,) their summed weights."""
    owners: Tensor
    """(m,) the site of each vote, or -1."""


class Joined(NamedTuple):
    owners: Tensor
    """(s,) the synapse of each site."""
    leaders: Tensor
    """(n,) the best-supported site of each synapse."""
    support: Tensor
    """(n,) the weight of the sites on the sheet around that one."""


def pool(votes: Votes, least_votes: float) -> Sites:
    """The modes of the targets, by mean shift."""
    places = votes.targets
    for step in range(POOLING_STEPS + 1):
        mode, vote, gap_nm = pairs_within(places, votes.targets, 2.5 * POOLING_NM, in_depth=True)
        pull = votes.weights[vote] * torch.exp(-0.5 * (gap_nm / POOLING_NM) ** 2)
        density = sum_by(mode, pull, len(places))
        if step < POOLING_STEPS:
            places = places + mean_by(mode, votes.targets[vote] - places[mode], pull, len(places))
    places = places[gap_to_better(places, density, SITE_NM, in_depth=True) > SITE_NM]
    nearest = nearest_within(votes.targets, places, VOTER_WITHIN_NM, in_depth=True)
    if not len(places):
        return Sites(places, places, density, nearest.at)
    weights = votes.weights * nearest.is_found
    totals = sum_by(nearest.at, weights, len(places))
    directions = votes.normals[:, :, None] * votes.normals[:, None] * weights[:, None, None]
    is_kept = totals >= least_votes
    owners = (is_kept.cumsum(0) - 1)[nearest.at].where(nearest.is_found & is_kept[nearest.at], -1)
    normals = main_axis(sum_by(nearest.at, directions, len(places))[is_kept])
    return Sites(places[is_kept], normals, totals[is_kept], owners)


def on_one_sheet(between_nm: Tensor, normals: Tensor, other_normals: Tensor, crowding: float = 1.0) -> Tensor:
    """(m, 3) each -> (m,) 0 to 1. On a sphere the chord is square to the mean normal, so cups count too."""
    cosine = (normals * other_normals).sum(1)
    mean = torch.nn.functional.normalize(normals + cosine.sign()[:, None] * other_normals, dim=1)
    across_nm2, length_nm2 = (between_nm * mean).sum(1).square(), between_nm.square().sum(1)
    misfit = (length_nm2 - across_nm2) / (crowding * ALONG_NM) ** 2 + across_nm2 / ACROSS_NM**2
    return (torch.exp(-misfit / 2) * cosine.abs() ** PARALLEL_POWER).where(length_nm2 > ALWAYS_SAME_NM**2, 1)


def join(sites: Sites, weights: Tensor, crowding: float = 1.0) -> Joined:
    """Each site follows a better-supported one on its sheet, as in quick shift (Vedaldi and Soatto 2008)."""
    site, other, _ = pairs_within(sites.places, sites.places, SHEET_REACH_NM, in_depth=True)
    affinity = on_one_sheet(
        sites.places[other] - sites.places[site], sites.normals[site], sites.normals[other], crowding
    )
    support = sum_by(site, affinity * weights[other], len(weights))
    is_better = (support[other] > support[site]) | (support[other] == support[site]) & (other < site)
    may_follow = is_better & (affinity > SAME_SHEET) & (weights[other] > LEAST_PARENT_WEIGHT * weights[site])
    site, other, pull = site[may_follow], other[may_follow], (affinity * support[other])[may_follow]
    is_best = pull == torch.zeros_like(weights).scatter_reduce_(0, site, pull, "amax")[site]
    parents = torch.arange(len(weights), device=weights.device)
    parents.scatter_reduce_(0, site[is_best], other[is_best], "amin", include_self=False)
    for _ in range(LONGEST_CHAIN.bit_length()):
        parents = parents[parents]
    leaders, owners = parents.unique(return_inverse=True)
    return Joined(owners, leaders, support[leaders])


def sum_by(owners: Tensor, values: Tensor, count: int) -> Tensor:
    """In float64, so that the order in which a GPU adds hardly shows."""
    sums = values.new_zeros(count, *values.shape[1:], dtype=torch.float64)
    return sums.index_add_(0, owners, values.double()).float()


def mean_by(owners: Tensor, rows: Tensor, weights: Tensor, count: int) -> Tensor:
    totals = sum_by(owners, weights, count).clamp(min=1e-30)
    return sum_by(owners, rows * weights[:, None], count) / totals[:, None]
