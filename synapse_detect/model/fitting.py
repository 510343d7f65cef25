"""Fit the embedder to labelled points, and choose the examples among them."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import FirstPassSettings
from synapse_detect.model.augmentation import Soiled
from synapse_detect.model.embedder import Embedder, Screened
from synapse_detect.model.encoder_training import train_encoder
from synapse_detect.model.examples import Examples, pictures
from synapse_detect.model.network_training import LabelledPoints
from synapse_detect.model.pretrained import Backbone
from synapse_detect.model.projection import Projection, discriminant_scores, ridge_regression
from synapse_detect.stages.classify import condense
from synapse_detect.stages.label import looks_unmarked
from synapse_detect.stages.layers import Scene

# Beyond these, more examples cost time and memory and add little.
MOST_SYNAPSE_EXAMPLES, MOST_BACKGROUND_POOL = 1000, 6000
FEWEST_THINNED_SYNAPSES, MIN_BACKGROUND_POOL = 100, 600
HARD_SHARE_OF_POOL = 0.75
DIRT_EXAMPLES = 64
ESTIMATOR_RIDGE, REFINER_RIDGE = 1e-3, 0.03


def fit(
    scene: Scene,
    labelled: LabelledPoints,
    embedder: Embedder,
    backbone: Backbone | None,
    locate: Callable[[Tensor], pd.DataFrame],
) -> tuple[Embedder, Examples]:
    settings = embedder.settings
    if settings.first_pass.enabled:
        first_pass = train_encoder(
            scene, labelled, settings.first_pass.encoder, settings.label, settings.seed
        )
        embedder = replace(embedder, first_pass=first_pass)
    embedder = with_trunks(embedder, backbone)
    if settings.features.kind == "learned" and embedder.stages.features is None:
        network = train_encoder(scene, labelled, settings.features.encoder, settings.label, settings.seed + 1)
        embedder = replace(embedder, network=network)

    log_odds = embedder.screen(scene, labelled.points, labelled.angles, views=range(1)).log_odds
    at_marks, at_candidates = log_odds[labelled.is_synapse & labelled.is_users], log_odds[~labelled.is_users]
    passed, described = _cut_offs(at_marks, at_candidates, settings.first_pass)
    embedder = replace(embedder, passed_log_odds=passed, described_log_odds=described)

    ranked = torch.cat(
        [
            shuffled(labelled.is_synapse & own, settings.seed)
            for own in (labelled.is_users, ~labelled.is_users)
        ]
    )
    pool_size = min(settings.classify.pool_per_synapse * len(ranked), int(labelled.is_background.sum()))
    # Both classes are thinned alike, as a vote depends on their ratio. The user's own points come first.
    share = min(1, MOST_SYNAPSE_EXAMPLES / len(ranked), MOST_BACKGROUND_POOL / pool_size)
    kept_synapses = max(round(share * len(ranked)), min(len(ranked), FEWEST_THINNED_SYNAPSES))
    is_kept = torch.ones_like(labelled.is_users).index_fill_(0, ranked[kept_synapses:], False)
    pool_size = max(round(share * pool_size), MIN_BACKGROUND_POOL)
    return fit_examples(
        scene, labelled.take(is_kept), log_odds[is_kept], embedder, backbone, locate, pool_size
    )


def with_trunks[Kind: Embedder](embedder: Kind, backbone: Backbone | None) -> Kind:
    if backbone is None:
        return embedder
    return replace(embedder, network=backbone.full.trunk, slim=backbone.slim.trunk if backbone.slim else None)


def fit_examples(
    scene: Scene,
    labelled: LabelledPoints,
    hardness: Tensor,
    embedder: Embedder,
    backbone: Backbone | None,
    locate: Callable[[Tensor], pd.DataFrame],
    pool_size: int,
) -> tuple[Embedder, Examples]:
    """Describe the synapses and a pool of the background, project them, and keep the telling ones."""
    settings, doubts = embedder.settings, embedder.settings.label.doubt_unmarked
    is_certain, synapses = labelled.is_synapse | labelled.is_users, int(labelled.is_synapse.sum())
    certain = is_certain.nonzero()[:, 0]
    pool = _background_pool(labelled.is_background & ~is_certain, hardness, pool_size, settings.seed)
    chosen = torch.cat([certain, pool])
    screened = embedder.screen(scene, labelled.points[chosen], labelled.angles[chosen])
    features, quick = _described(scene, screened, embedder, backbone)

    # Unmarked synapses in the background drag each other's scores down, so the doubt is repeated.
    for _ in range(2 if doubts and not embedder.uses_disks else 0):
        is_synapse = labelled.is_synapse[chosen]
        scores = discriminant_scores(features, is_synapse, 10 * settings.features.regularisation)
        trusted = is_certain[chosen] | ~looks_unmarked(scores[is_synapse], scores)
        if (trusted & ~is_synapse).sum() >= (~is_synapse).sum() / 2:
            chosen, features, quick = chosen[trusted], features[trusted], quick[trusted]
            screened = screened.take(trusted)

    # Swapped features may look at more of the scene than patches, and disks cannot tell dirt from a synapse.
    soil = pool[-DIRT_EXAMPLES:] if settings.label.dirt and embedder.network else pool[:0]
    dirty = cast(Scene, Soiled(scene, settings.seed))
    if len(soil):
        dirt = embedder.screen(dirty, labelled.points[soil], labelled.angles[soil])
        added = soil, soil, *_described(dirty, dirt, embedder, backbone and backbone.for_another_scene())
        chosen, certain, features, quick = map(
            torch.cat, zip(added, (chosen, certain, features, quick), strict=True)
        )
        screened = Screened(*map(torch.cat, zip(dirt, screened, strict=True)))

    is_synapse = labelled.is_synapse[chosen]
    embedder = _with_projections(embedder, features, quick, screened, is_synapse)
    wanted = max(round(settings.classify.kept_per_synapse * synapses), MIN_BACKGROUND_POOL // 2)
    condensed = condense(embedder.vectors(features, screened)[len(certain) :], wanted, settings.seed)
    kept = torch.cat([torch.arange(len(certain), device=certain.device), len(certain) + condensed])
    screened, is_synapse = screened.take(kept), is_synapse[kept]
    marks = labelled.marks[chosen[kept]].where(is_synapse[:, None], screened.points)
    origins = locate(marks).assign(is_synapse=is_synapse.tolist())
    vectors = embedder.example_vectors(scene, screened, features[kept])
    shown = torch.cat(
        [pictures(dirty, screened.points[: len(soil)]), pictures(scene, screened.points[len(soil) :])]
    )
    return embedder, Examples.of(origins, vectors, shown)


def shuffled(is_member: Tensor, seed: int) -> Tensor:
    """The indices of the members, in a random order."""
    members = is_member.nonzero()[:, 0]
    return members[
        torch.randperm(len(members), generator=torch.Generator().manual_seed(seed)).to(members.device)
    ]


def _background_pool(is_background: Tensor, hardness: Tensor, size: int, seed: int) -> Tensor:
    """The hardest background, and a random sample of the rest."""
    members = shuffled(is_background, seed)
    hardest = hardness[members].argsort(descending=True, stable=True)[: int(size * HARD_SHARE_OF_POOL)]
    is_hard = torch.zeros_like(members, dtype=torch.bool).index_fill_(0, hardest, True)
    return torch.cat([members[is_hard], members[~is_hard]])[:size]


def _described(
    scene: Scene, screened: Screened, embedder: Embedder, backbone: Backbone | None
) -> tuple[Tensor, Tensor]:
    """The (m, d) features, and (m, samples, e) of the quick ones that detection sees in their place."""
    if backbone is None:
        features = embedder.features(scene, screened)
        quick = embedder.quick_features(scene, screened) if embedder.slim else features[:, :0]
        return features, quick[:, None]
    views, count = backbone.full.features(scene, *screened[:2]), embedder.settings.features.views
    if backbone.slim is None and count == views.shape[1]:
        return views.mean(1), views[..., :0]
    seen = backbone.slim.features(scene, *screened[:2]) if backbone.slim else views
    # A patch could as well have lain flipped, so each run of views is one more sample.
    return views.mean(1), seen.unfold(1, count, count).mean(3)


def _with_projections(
    embedder: Embedder, features: Tensor, quick: Tensor, screened: Screened, is_synapse: Tensor
) -> Embedder:
    """Fit the map from features to vectors, and the cheaper maps that estimate it."""
    settings, has_first_pass = embedder.settings, screened.embedding.shape[1] > 0
    if not embedder.uses_disks:
        embedder = replace(embedder, projection=Projection.fit(features, is_synapse, settings.features))
    if has_first_pass:
        spread = (embedder.vectors(features, screened).var(0).sum() / 2).sqrt()
        gain = settings.first_pass.weight * spread / screened.log_odds.std().clamp(min=1e-6)
        embedder = replace(embedder, log_odds_gain=float(gain))
    vectors, (_, samples, width) = embedder.vectors(features, screened), quick.shape
    if has_first_pass and not embedder.uses_disks:
        embedder = replace(embedder, estimator=ridge_regression(screened.embedding, vectors, ESTIMATOR_RIDGE))
    if width:
        inputs = torch.cat([quick, screened.embedding[:, None].expand(-1, samples, -1)], 2).flatten(0, 1)
        refiner = ridge_regression(inputs, vectors.repeat_interleave(samples, 0), REFINER_RIDGE)
        embedder = replace(embedder, refiner=refiner)
    return embedder


def _cut_offs(at_marks: Tensor, at_candidates: Tensor, settings: FirstPassSettings) -> list[float]:
    """The log-odds needed to be passed and to be described, from those at training marks and candidates.

    New synapses score lower than those that the encoder learned. How much lower in log-odds depends on the
    training, so the allowance is made in the number of candidates.
    """
    typical = at_marks.quantile(1 - settings.mark_recall)
    needed = max(int((at_candidates >= typical).sum()), len(at_marks))
    # The two ends stand for none and all.
    ranked = F.pad(F.pad(at_candidates.sort(descending=True).values, (1, 0), value=1e9), (0, 1), value=-1e9)
    passed, described = (
        float(ranked[min(round(needed * share), len(ranked) - 1)])
        for share in (settings.passed, settings.described)
    )
    # Passing goes by one view and describing by several, so an equal cut-off would leave some out.
    return [passed, float(ranked[-1]) if settings.described >= settings.passed else described]
