"""Tell the user's types of synapse apart."""

from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.kernels.knn import nearest
from synapse_detect.model.projection import affine, logistic_regression, standardise
from synapse_detect.model.resnet import Trunk
from synapse_detect.stages.clefts import Clefts

# How far behind the cleft each picture is centred, and its scale. A volume is too coarse for the second.
VIEWS_NM = ((200.0, 24.0), (0.0, 9.0))
PLAIN_PX, PLAIN_BINNING = 40, 4
REGULARISATION_PER_MARK, COMPONENTS = 3.0, 16
# Few marks leave the held-out scores loose, so their spread is taken for at least this share of their gap.
LEAST_SPREAD = 0.3


def type_features(facing_pre: Clefts, trunk: Trunk | None) -> Tensor:
    """(m, d) of the cleft and what lies behind it. Without the pretrained network, coarse pixels serve."""
    parts = []
    if facing_pre.are_whole:
        facing_pre = facing_pre._replace(alongs=facing_pre.alongs[:, ::2])
    for behind_nm, nm_per_px in VIEWS_NM[: 1 if facing_pre.are_whole else None]:
        cuts = facing_pre.moved(-behind_nm).cuts(
            trunk.settings.patch_px if trunk else PLAIN_PX, nm_per_px, nm_per_px
        )
        if trunk:
            parts.append(trunk.infer(cuts.flatten(0, 1), [0]).view(*cuts.shape[:2], -1).mean(1))
        else:
            cells = F.avg_pool2d(cuts + cuts.flip(3), PLAIN_BINNING).mean(1)
            parts.append(cells[..., : cells.shape[2] // 2].flatten(1))
    return torch.cat(parts, 1)


class Types(NamedTuple):
    examples: pd.DataFrame
    """The typed marks, sorted by type, with the columns type, image, z, y and x."""
    weights: Tensor
    """(d + 1, types + components): from features to each type's log-odds, and then to a vector."""
    vectors: Tensor
    """Of the examples."""

    @property
    def names(self) -> list[str]:
        return self.examples["type"].unique().tolist()

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """(m,) each: the nearest example of the likeliest type, and that type's probability."""
        names, projected = self.names, _projected(features, self.weights)
        probability, kind = F.logsigmoid(projected[:, : len(names)]).softmax(1).max(1)
        counts = self.examples["type"].value_counts()[names]
        nearest_of_each = [
            nearest(projected[:, len(names) :], own, 1) + first
            for own, first in zip(self.vectors.split(counts.tolist()), counts.cumsum() - counts, strict=True)
        ]
        return torch.cat(nearest_of_each, 1).gather(1, kind[:, None])[:, 0], probability

    @classmethod
    def fit(cls, examples: pd.DataFrame, features: Tensor, folds: Tensor) -> "Types":
        """`folds` number groups of marks that show different synapses."""
        mean, deviation, standard = standardise(features)
        axes = torch.linalg.svd(standard, full_matrices=False).Vh.T  # Few marks span few of the dimensions.
        kinds = torch.tensor(pd.factorize(examples["type"])[0], device=features.device)
        lines = [_one_against_the_rest(standard @ axes, kinds == kind, folds) for kind in kinds.unique()]
        weights = torch.cat([axes @ torch.stack(lines, 1)[:-1], axes[:, :COMPONENTS]], 1) / deviation[:, None]
        offsets = F.pad(torch.stack(lines)[:, -1], (0, weights.shape[1] - len(lines)))
        weights = torch.cat([weights, (offsets - mean @ weights)[None]])
        return cls(examples.reset_index(drop=True), weights, _projected(features, weights)[:, len(lines) :])


def _projected(features: Tensor, weights: Tensor) -> Tensor:
    return affine(features, weights.double())


def _one_against_the_rest(standard: Tensor, is_member: Tensor, folds: Tensor) -> Tensor:
    """The weights, scaled and shifted by held-out scores: on its own marks a rare type looks too easy."""

    def fitted(is_used: Tensor) -> Tensor:
        return logistic_regression(
            standard[is_used], is_member[is_used], REGULARISATION_PER_MARK * int(is_used.sum())
        )

    design, line = F.pad(standard, (0, 1), value=1), fitted(torch.ones_like(is_member))
    scores, is_usual = design @ line, is_member == (is_member.float().mean() > 0.5)
    level = scores[is_usual].mean()
    for fold in folds.unique():
        if 0 < is_member[folds != fold].float().mean() < 1:
            own = design @ fitted(folds != fold)
            # With fewer of a rare type, the rest score lower. A threshold on those would let too many in.
            scores[folds == fold] = own[folds == fold] + level - own[is_usual & (folds != fold)].mean()
    high, low = scores[is_member], scores[~is_member]
    gap = (high.mean() - low.mean()).clamp(min=1e-3 * float(scores.std()) + 1e-9)
    gain = gap / ((high.var() + low.var()) / 2).clamp(min=(LEAST_SPREAD * gap) ** 2)
    # As many are given the type as have it. Equal error rates would count a rare one several times over.
    line[-1] -= scores.sort().values[len(low) - 1 : len(low) + 1].mean()
    return line * gain
