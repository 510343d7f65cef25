"""Project features on the few directions in which distance means something."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import FeatureSettings

NEWTON_STEPS = 8


class Projection(NamedTuple):
    mean: Tensor
    directions: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        # In float64 the result does not depend on how many rows are projected together.
        return ((features - self.mean).double() @ self.directions.double()).float()

    @classmethod
    def fit(cls, features: Tensor, is_synapse: Tensor, settings: FeatureSettings) -> "Projection":
        """The discriminant, then the principal components. Each of the two parts has a variance of 1."""
        mean, deviation, standard = standardise(features)
        discriminant = logistic_regression(standard, is_synapse, settings.regularisation)[:-1, None]
        components = torch.linalg.eigh(standard.T @ standard).eigenvectors[:, -settings.components :].flip(1)
        parts = [
            part / (standard @ part).var(0).sum().sqrt().clamp(min=1e-9)
            for part in (discriminant, components)
        ]
        return cls(mean, torch.cat(parts, 1) / deviation[:, None])


def discriminant_scores(features: Tensor, is_synapse: Tensor, regularisation: float) -> Tensor:
    standard = standardise(features)[2]
    return standard @ logistic_regression(standard, is_synapse, regularisation)[:-1]


def standardise(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    deviation, mean = torch.std_mean(features, 0)
    # A channel that hardly ever fires would otherwise swamp the rest when it does.
    deviation = deviation + 0.02 * deviation.mean() + 1e-9
    return mean, deviation, (features - mean) / deviation


def logistic_regression(features: Tensor, truth: Tensor, regularisation: float) -> Tensor:
    """(m, d) -> (d + 1,) weights, the intercept last, with the two classes balanced. Newton's method."""
    design = F.pad(features, (0, 1), value=1)
    share = truth.float().mean()
    balance = torch.where(truth, 0.5 / share, 0.5 / (1 - share))
    penalty = F.pad(design.new_full((features.shape[1],), regularisation), (0, 1), value=1e-4)
    weights = design.new_zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        probability = (design @ weights).sigmoid()
        gradient = design.T @ (balance * (probability - truth.float())) + penalty * weights
        hessian = (design.T * (balance * probability * (1 - probability))) @ design + penalty.diag()
        weights -= torch.linalg.solve(hessian, gradient)
    return weights


def ridge_regression(inputs: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """(m, a) and (m, b) -> (a + 1, b) float64 weights for `affine`. `ridge` is a share of each variance."""
    mean, deviation, standard = standardise(inputs.double())
    gram = standard.T @ standard
    gram.diagonal().add_(ridge * len(inputs))
    weights = torch.linalg.solve(gram, standard.T @ targets.double()) / deviation[:, None]
    return torch.cat([weights, (targets.mean(0) - mean @ weights)[None]])


def affine(inputs: Tensor, weights: Tensor) -> Tensor:
    return torch.addmm(weights[-1], inputs.double(), weights[:-1]).float()
