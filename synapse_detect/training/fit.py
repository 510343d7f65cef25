"""Fit everything that is learned from marks, on all of the material or without some folds."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect import kernels
from synapse_detect.config import FirstPassSettings
from synapse_detect.errors import InputError
from synapse_detect.model.core import Describer, Examples, Model, Sites, pictures
from synapse_detect.model.encoder import Encoder, Lesson
from synapse_detect.model.projection import Projection, discriminant_scores, ridge_regression
from synapse_detect.model.resnet import Trunk
from synapse_detect.stages.chain import Funnel
from synapse_detect.stages.classify import condense
from synapse_detect.stages.label import looks_unmarked, nearest_within
from synapse_detect.stages.orient import membrane_angles
from synapse_detect.training.candidate_search import best_search
from synapse_detect.training.dataset import Material
from synapse_detect.training.folds import Box, clear_of, guard_nm

MIN_EXAMPLES_PER_CLASS = 2
MIN_BACKGROUND_POOL = 600
HARD_SHARE_OF_POOL = 0.75
ESTIMATOR_RIDGE, REFINER_RIDGE = 1e-3, 0.03


class TooFewExamples(InputError):
    """There is not enough of one class to fit a model."""


class Fit(NamedTuple):
    model: Model
    funnel: Funnel
    """Local points of all the material, held-out folds included, under this model's darkness cut-off."""


class Fitter:
    """Fits models on one material. They share the frozen features, which no mark has shaped."""

    def __init__(self, material: Material, trunk: Trunk | None) -> None:
        self.material, self.trunk = material, trunk
        self._lock = threading.Lock()
        self._known: tuple[Tensor, Tensor] | None = None

    def fit(self, held_out: Sequence[Box] = ()) -> Fit:
        material, stages, scene = self.material, self.material.stages, self.material.scene
        is_used = clear_of(held_out, material.to_global(material.marks), guard_nm(material.settings))
        if is_used.sum() < MIN_EXAMPLES_PER_CLASS:
            raise TooFewExamples("too few marks lie outside a fold; mark synapses that are farther apart")
        settings, converged, max_brightness, funnel, _ = best_search(material, is_used)
        doubts = settings.label.doubt_unmarked
        lesson, is_users = self._lesson(funnel.candidates, converged, is_used, held_out)

        describer = Describer(settings, stages, network=self.trunk)
        if settings.first_pass.enabled:
            first_pass = Encoder.fit(scene, lesson, settings.first_pass.encoder, doubts, settings.seed)
            describer = replace(describer, first_pass=first_pass)
        if settings.features.kind == "learned" and stages.features is None:
            network = Encoder.fit(scene, lesson, settings.features.encoder, doubts, settings.seed + 1)
            describer = replace(describer, network=network)

        sites = describer.look(scene, lesson.points, lesson.angles, views=1)
        at_marks, at_candidates = sites.log_odds[lesson.is_synapse & is_users], sites.log_odds[~is_users]
        passed, described = cut_offs(at_marks, at_candidates, settings.first_pass)
        describer, examples, names = self._examples(describer, lesson, sites.log_odds, is_users)
        return Fit(Model(describer, max_brightness, passed, described, examples, names), funnel)

    def _lesson(
        self, candidates: Tensor, converged_marks: Tensor, is_used: Tensor, held_out: Sequence[Box]
    ) -> tuple[Lesson, Tensor]:
        """The marks, the rejected points and the labelled candidates; and which of these the user placed."""
        material, settings = self.material, self.material.settings
        points = torch.cat([converged_marks, material.rejected, candidates])
        places, marks = material.to_global(points), material.to_global(converged_marks)
        step = F.pad(material.steps_of(converged_marks)[:, None], (0, 2))
        labels = material.stages.label(places, marks, torch.cat([marks - step, marks + step]), settings.label)

        number = torch.arange(len(points), device=points.device)
        is_users = number < len(marks) + len(material.rejected)
        is_mark, is_rejected = number < len(marks), is_users & (number >= len(marks))
        nearest_mark = number.where(is_mark, labels.nearest_mark)
        to_rejected_nm = nearest_within(places, places[is_rejected], settings.label.synapse_within_nm)[1]
        is_near = (nearest_mark >= 0) & is_used[nearest_mark] & to_rejected_nm.isinf() | is_mark
        is_background = is_rejected | labels.is_background & material.in_regions(places)
        is_clear = clear_of(held_out, places, guard_nm(settings))
        is_clear[: len(marks)] = is_used
        keep = ((is_near | is_background) & is_clear).nonzero()[:, 0]
        if is_background[keep].sum() < MIN_EXAMPLES_PER_CLASS:
            raise TooFewExamples("the marked regions hold too little background; mark a larger region")

        is_synapse = is_near & labels.is_synapse
        # Detection sees only candidates, so a mark without one nearby lends its label to the nearest.
        stand_in = nearest_within(marks, places[~is_users], settings.label.background_beyond_nm)[0]
        is_synapse |= is_near & torch.isin(number, stand_in[stand_in >= 0] + len(points) - len(candidates))
        to_mark_nm = (material.to_global(material.marks)[nearest_mark] - places)[:, 1:]
        fields = (to_mark_nm, is_synapse, is_near & ~is_synapse, is_background)
        angles = membrane_angles(points[keep], material.scene.smoothed)
        return Lesson(points[keep], angles, *(field[keep] for field in fields)), is_users[keep]

    def _examples(
        self, describer: Describer, lesson: Lesson, log_odds: Tensor, is_users: Tensor
    ) -> tuple[Describer, Examples, tuple[str, ...]]:
        """Describe the synapses and a pool of background, fit the projection, and condense the background."""
        material, settings = self.material, self.material.settings
        is_certain = lesson.is_synapse | is_users
        certain = is_certain.nonzero()[:, 0]
        synapses = int(lesson.is_synapse.sum())
        pool = self._background_pool(lesson.is_background & ~is_certain, log_odds, synapses)
        chosen = torch.cat([certain, pool])
        sites = describer.look(material.scene, lesson.points[chosen], lesson.angles[chosen])
        views = self._views(describer, sites)

        if settings.label.doubt_unmarked and not describer.uses_disks:
            # Unmarked synapses in the background drag each other's scores down, so the doubt is repeated.
            for _ in range(2):
                is_synapse = lesson.is_synapse[chosen]
                scores = discriminant_scores(views.mean(1), is_synapse, 10 * settings.features.regularisation)
                trusted = is_certain[chosen] | ~looks_unmarked(scores[is_synapse], scores)
                if (trusted & ~is_synapse).sum() >= (~is_synapse).sum() / 2:
                    chosen, views, sites = chosen[trusted], views[trusted], sites.take(trusted)

        is_synapse, features = lesson.is_synapse[chosen], views.mean(1)
        describer = with_projections(describer, views, sites, is_synapse)
        wanted = max(round(settings.classify.kept_per_synapse * synapses), MIN_BACKGROUND_POOL // 2)
        condensed = condense(describer.vectors(features, sites)[len(certain) :], wanted, settings.seed)
        kept = torch.cat([torch.arange(len(certain), device=certain.device), len(certain) + condensed])
        sites, is_synapse = sites.take(kept), is_synapse[kept]
        to_mark_nm = F.pad(lesson.to_mark_nm[chosen[kept]], (1, 0)) * is_synapse[:, None]
        origins, names = material.origins(sites.points + to_mark_nm)
        vectors = describer.example_vectors(material.scene, sites, features[kept])
        return (
            describer,
            Examples(vectors, is_synapse, pictures(material.scene, sites.points), origins),
            names,
        )

    def _background_pool(self, is_background: Tensor, log_odds: Tensor, synapses: int) -> Tensor:
        """The background that the first pass finds hardest, and a random sample of the rest."""
        settings = self.material.settings
        size = max(round(settings.classify.pool_per_synapse * synapses), MIN_BACKGROUND_POOL)
        members = is_background.nonzero()[:, 0]
        order = torch.randperm(len(members), generator=torch.Generator().manual_seed(settings.seed))
        members = members[order.to(members.device)]
        is_hard = torch.zeros_like(members, dtype=torch.bool)
        is_hard[log_odds[members].argsort(descending=True, stable=True)[: int(size * HARD_SHARE_OF_POOL)]] = (
            True
        )
        return torch.cat([members[is_hard], members[~is_hard]])[:size]

    def _views(self, describer: Describer, sites: Sites) -> Tensor:
        """(m, views, d) features. Those of the frozen trunk are computed only once for each point."""
        scene = self.material.scene
        if self.trunk is None:
            return describer.features(scene, sites)[:, None]
        keys = kernels.grid_keys(sites.points, 0.1)
        known = self._known
        is_new = torch.ones_like(keys, dtype=torch.bool) if known is None else ~torch.isin(keys, known[0])
        new = keys[is_new], self.trunk(scene, sites.points[is_new], sites.angles[is_new])
        with self._lock:
            parts = [new] if self._known is None else [self._known, new]
            all_keys, order = torch.cat([part[0] for part in parts]).sort(stable=True)
            all_features = torch.cat([part[1] for part in parts])[order]
            if keys.is_cuda:
                torch.cuda.current_stream().synchronize()  # Other threads read these on their own streams.
            self._known = all_keys, all_features
        return all_features[torch.searchsorted(all_keys, keys)]


def with_projections(describer: Describer, views: Tensor, sites: Sites, is_synapse: Tensor) -> Describer:
    """Fit the map from the (m, views, d) features to vectors, and the cheaper maps that stand in for it."""
    settings, features = describer.settings, views.mean(1)
    if not describer.uses_disks:
        describer = replace(describer, projection=Projection.fit(features, is_synapse, settings.features))
    if describer.first_pass is not None:
        spread = (describer.vectors(features, sites).var(0).sum() / 2).sqrt()
        gain = settings.first_pass.weight * spread / sites.log_odds.std().clamp(min=1e-6)
        describer = replace(describer, log_odds_gain=float(gain))
    vectors = describer.vectors(features, sites)
    if describer.first_pass is not None and not describer.uses_disks:
        describer = replace(describer, estimator=ridge_regression(sites.embedding, vectors, ESTIMATOR_RIDGE))
    if (count := settings.features.views) < views.shape[1]:
        # A patch could as well have lain flipped, so each run of views is one more sample.
        runs = views.unfold(1, count, count).mean(3)
        inputs = torch.cat([runs, sites.embedding[:, None].expand(-1, runs.shape[1], -1)], 2).flatten(0, 1)
        refiner = ridge_regression(inputs, vectors.repeat_interleave(runs.shape[1], 0), REFINER_RIDGE)
        describer = replace(describer, refiner=refiner)
    return describer


def cut_offs(at_marks: Tensor, at_candidates: Tensor, settings: FirstPassSettings) -> list[float]:
    """The log-odds needed to be passed and to be described, from those at training marks and candidates.

    New synapses score lower than those that the encoder learned. How much lower in log-odds depends on the
    training, so the allowance is made in the number of candidates.
    """
    typical = at_marks.quantile(1 - settings.mark_recall)
    needed = max(int((at_candidates >= typical).sum()), len(at_marks))
    # The two ends stand for none and all.
    ranked = F.pad(F.pad(at_candidates.sort(descending=True).values, (1, 0), value=1e9), (0, 1), value=-1e9)
    return [
        float(ranked[min(round(needed * share), len(ranked) - 1)])
        for share in (settings.passed, settings.described)
    ]
