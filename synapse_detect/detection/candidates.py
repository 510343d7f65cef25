"""The record of a candidate, and the steps that fill it in for detection, review and evaluation alike."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from synapse_detect.geometry.blocks import Frames
from synapse_detect.model import Embedded, Model

SCORE_DECIMALS = 4

CANDIDATE = np.dtype(
    [
        ("id", "i8"),
        ("corner_nm", "f4", 2),  # y and x from the image's corner
        ("is_outside", "?"),  # of the area that counts; it still takes part in selection and linking
        ("score", "f4"),  # the classifier's
        ("resembles", "i4"),  # a row of `Model.origins`
        ("final_score", "f8"),  # after selection
        ("is_suppressed", "?"),  # it repeats a better candidate
    ]
)


def new_candidates(embedded: Embedded, frames: Frames) -> np.ndarray:
    candidates = np.zeros(len(embedded.ids), CANDIDATE)
    candidates["id"] = embedded.ids.cpu().numpy()
    candidates["corner_nm"] = frames.in_image_nm(embedded.centres).cpu().numpy()
    return candidates


def scored(model: Model, candidates: np.ndarray, vectors: Tensor, ks: Sequence[int] = ()) -> np.ndarray:
    """(m,) candidates and their (m, d) vectors -> (ks, m) with their scores; by default for the model's k."""
    scores = model.score(vectors, ks or [model.settings.classify.k])
    result = np.tile(candidates, (scores.by_k.shape[1], 1))
    result["score"] = scores.by_k.round(decimals=SCORE_DECIMALS).cpu().numpy().T
    result["resembles"] = scores.resembles.cpu().numpy()
    return result


def selected(model: Model, candidates: np.ndarray, layers: np.ndarray, layer_steps: np.ndarray) -> np.ndarray:
    """With their final scores. `layers` count through all images, and the steps are `select`'s."""
    points = torch.from_numpy(np.column_stack([layers, candidates["corner_nm"]])).float()
    scores = torch.tensor(candidates["score"].copy())
    final = model.stages.select(points, scores, torch.from_numpy(layer_steps), model.settings.select)
    result = candidates.copy()
    result["is_suppressed"] = ~(final >= 0).numpy()
    result["final_score"] = final.where(final >= 0, 0).double().numpy().round(SCORE_DECIMALS)
    return result


def accepted(candidates: np.ndarray, threshold: float) -> np.ndarray:
    """The selected candidates that are detections at `threshold`, the best first."""
    kept = candidates[~candidates["is_suppressed"] & (candidates["final_score"] >= threshold)]
    return kept[np.argsort(-kept["final_score"], kind="stable")]
