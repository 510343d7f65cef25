"""Score candidates by their nearest examples."""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.kernels.knn import nearest

# Spreads the ratio of two distances over 0 to 1.
SHARPNESS = 4
K_MEANS_STEPS = 6
GATHERED_VALUES = 1 << 22


class Neighbours(NamedTuple):
    """The nearest examples of each class, the nearest first. All are (m, up to k)."""

    synapse_ids: Tensor
    synapse_distances: Tensor
    background_ids: Tensor
    background_distances: Tensor

    def scores(self, k: int, rule: str) -> Tensor:
        """(m,) in 0 to 1, for any k up to the one that was searched.

        "vote" is the share of synapses among the k nearest examples. "distance" compares the mean distance to
        the k nearest synapses with that to the k nearest background examples, and hardly ever ties.
        """
        synapse, background = self.synapse_distances[:, :k], self.background_distances[:, :k]
        if rule == "vote":
            order = torch.cat([synapse, background], 1).argsort(dim=1, stable=True)[:, :k]
            return (order < synapse.shape[1]).float().mean(1)
        return 1 / (1 + ((synapse.mean(1) + 1e-9) / (background.mean(1) + 1e-9)) ** SHARPNESS)


def find_neighbours(vectors: Tensor, examples: Tensor, is_synapse: Tensor, k: int) -> Neighbours:
    """(m, d) vectors -> their k nearest of each class among the (n, d) examples; all, of a smaller class."""
    found = []
    order, others = is_synapse.byte().argsort(stable=True), len(is_synapse) - int(is_synapse.sum())
    for members in (order[others:], order[:others]):
        ids = members[nearest(vectors, examples[members], min(k, len(members)))]
        # The search's own distances come from a matrix product, whose rounding varies with the batch.
        rows = max(1, GATHERED_VALUES // (k * vectors.shape[1]))
        batches = zip(ids.split(rows), vectors.split(rows), strict=True)
        distances = torch.cat([(examples[near] - batch[:, None]).norm(dim=2) for near, batch in batches])
        found += [ids, distances]
    return Neighbours(*found)


def condense(vectors: Tensor, count: int, seed: int) -> Tensor:
    """(n, d) -> indices of at most `count` real examples: the one nearest to each k-means centre."""
    if len(vectors) <= count:
        return torch.arange(len(vectors), device=vectors.device)
    start = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(seed))[:count]
    centres = vectors[start.to(vectors.device)]
    for _ in range(K_MEANS_STEPS):
        owner = nearest(vectors, centres, 1).expand_as(vectors)
        # In float64, so that the order in which a GPU adds hardly shows.
        centres = (
            centres.double().scatter_reduce_(0, owner, vectors.double(), "mean", include_self=False).float()
        )
    return nearest(centres, vectors, 1)[:, 0].unique()
