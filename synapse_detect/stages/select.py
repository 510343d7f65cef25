"""Turn scored candidates into one detection per synapse profile."""

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import SelectSettings


def select(points: Tensor, scores: Tensor, layer_steps: Tensor, settings: SelectSettings) -> Tensor:
    """(m, 3) candidates and (m,) scores -> (m,) final scores, negative for those that repeat a better one.

    `layer_steps` is (m,): how many layers away a candidate's neighbouring layers are, as `layer_step` says.
    """
    return suppress(points, agree(points, scores, layer_steps, settings), settings)


def layer_step(section_thickness_nm: float | None, settings: SelectSettings) -> int:
    """The layers from one to its neighbour; 0 where they are unknown or too far apart to share a synapse."""
    if section_thickness_nm is None or not settings.agreement_weight:
        return 0
    layers = settings.agreement_depth_nm / section_thickness_nm
    return max(1, round(layers)) if layers >= 0.4 else 0


def agree(points: Tensor, scores: Tensor, layer_steps: Tensor, settings: SelectSettings) -> Tensor:
    """Blend each score with the best one near it in the layer above and in the layer below.

    A layer without any candidate, beyond the stack or lost in cutting, has no say.
    """
    support, voices = torch.zeros_like(scores), torch.zeros_like(scores)
    for direction in (-1, 1):
        moved = torch.column_stack([points[:, 0] + direction * layer_steps, points[:, 1:]])
        query, other = kernels.neighbours_within(moved, points, settings.agreement_radius_nm)
        has_say = torch.isin(moved[:, 0], points[:, 0].unique()) & (layer_steps > 0)
        support += torch.zeros_like(scores).scatter_reduce_(0, query, scores[other], "amax") * has_say
        voices += has_say
    return torch.where(voices > 0, scores.lerp(support / voices, settings.agreement_weight), scores)


def suppress(points: Tensor, scores: Tensor, settings: SelectSettings) -> Tensor:
    """Lower each score by how near a better candidate lies.

    One radius would either split long synapses or merge close ones. Fading leaves a strong second candidate
    above the threshold, and the tail of a long cleft below it.
    """
    gap_nm = gap_to_better(points, scores, settings.distinct_beyond_nm)
    fade_nm = max(settings.distinct_beyond_nm - settings.same_within_nm, 1e-6)
    kept = ((gap_nm - settings.same_within_nm) / fade_nm).clamp(max=1)
    return torch.where(kept > 0, scores * kept, -1)


def gap_to_better(points: Tensor, scores: Tensor, radius_nm: float) -> Tensor:
    """(m,) distance to the nearest point with a better score, or inf if none lies within `radius_nm`."""
    weaker, better = kernels.neighbours_within(points, points, max(radius_nm, 1e-3))
    is_better = (scores[better] > scores[weaker]) | (scores[better] == scores[weaker]) & (better < weaker)
    gap_nm = (points[weaker] - points[better]).norm(dim=1).where(is_better, torch.inf)
    return torch.full_like(scores, torch.inf).scatter_reduce_(0, weaker, gap_nm, "amin")
