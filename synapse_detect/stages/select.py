"""Turn scored candidates into one detection per profile, or per whole synapse."""

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import SelectSettings, WholeSettings
from synapse_detect.geometry.neighbours import gap_to_better

TISSUE_WITHIN_NM = 1000.0
STRONG = 0.6
USUAL_SUPPORT = 1.0
# In aligned layers most synapses go on in the next one; by chance, hardly any do.
MIN_CONTINUED_SHARE = 0.19


def select(points: Tensor, scores: Tensor, layer_steps: Tensor, settings: SelectSettings) -> Tensor:
    """(m, 3) candidates and (m,) scores -> (m,) final scores, NaN for those that repeat a better one.

    `layer_steps` is (m,): how many layers away a candidate's neighbouring layers are, as `layer_step` says.
    """
    return suppress(points, agree(points, scores, layer_steps, settings), settings)


def select_whole(places: Tensor, scores: Tensor, support: Tensor, settings: WholeSettings) -> Tensor:
    """`select` for whole synapses, at (m, 3) z, y and x in nanometres, with the support of their votes."""
    fading = settings.model_copy(
        update={"distinct_beyond_nm": settings.crowding * settings.distinct_beyond_nm}
    )
    return suppress(places, supported(scores, support), fading, in_depth=True)


def supported(scores: Tensor, support: Tensor) -> Tensor:
    return scores * (1 - torch.exp(-support / USUAL_SUPPORT)).sqrt()


def layer_step(section_thickness_nm: float | None, settings: SelectSettings) -> int:
    """The layers from one to its neighbour; 0 where they are unknown or too far apart to share a synapse."""
    if section_thickness_nm is None or not settings.agreement_weight:
        return 0
    layers = settings.agreement_depth_nm / section_thickness_nm
    return max(1, round(layers)) if layers >= 0.4 else 0


def agree(points: Tensor, scores: Tensor, layer_steps: Tensor, settings: SelectSettings) -> Tensor:
    """Blend each score with the best one near it in the layer above and in the layer below.

    A neighbouring layer has no say where it holds no candidate at all: beyond the stack, in padding or in a
    tear. Nor has it any if the two layers do not line up.
    """
    if not layer_steps.any():
        return scores
    step = torch.column_stack([layer_steps, torch.zeros_like(points[:, 1:])])
    moved = torch.cat([points - step, points + step])
    query, other = kernels.neighbours_within(
        moved, points, max(TISSUE_WITHIN_NM, settings.agreement_radius_nm)
    )
    is_match = (moved[query] - points[other]).norm(dim=1) <= settings.agreement_radius_nm
    support = scores.new_full((len(moved),), -1).scatter_reduce_(0, query, scores[other] * is_match, "amax")
    has_say = (support >= 0) & (layer_steps > 0).repeat(2)

    upper_layers, pair = torch.cat([moved[: len(points), 0], points[:, 0]]).unique(return_inverse=True)
    is_strong = has_say & (scores > STRONG).repeat(2)
    strong, continued = (
        torch.zeros_like(upper_layers).index_add_(0, pair, votes.float())
        for votes in (is_strong, is_strong & (support > STRONG))
    )
    # The added 1 keeps a few synapses from proving anything.
    has_say &= ((continued + 1) / (strong + 1) >= MIN_CONTINUED_SHARE)[pair]
    voices, support = (values.view(2, -1).sum(0) for values in (has_say, support * has_say))
    return torch.where(voices > 0, scores.lerp(support / voices, settings.agreement_weight), scores)


def suppress(
    points: Tensor, scores: Tensor, settings: SelectSettings | WholeSettings, in_depth: bool = False
) -> Tensor:
    """Lower each score by how near a better candidate lies.

    One radius would either split long synapses or merge close ones. Fading leaves a strong second candidate
    above the threshold, and the tail of a long cleft below it.
    """
    gap_nm = gap_to_better(points, scores, settings.distinct_beyond_nm, in_depth)
    fade_nm = max(settings.distinct_beyond_nm - settings.same_within_nm, 1e-6)
    kept = ((gap_nm - settings.same_within_nm) / fade_nm).clamp(max=1)
    return torch.where(kept > 0, scores * kept, torch.nan)
