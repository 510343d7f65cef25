"""The record of a candidate, and the steps that fill it in for detection, review and evaluation alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.frames import Frames
from synapse_detect.kernels.devices import to_arrays, to_device
from synapse_detect.model import Embedded, Model
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.ribbons import VERTICES

SCORE_DECIMALS = 4
OUTLINE_STEP_NM = 5.0
MEASURED_FIELDS: list[Any] = [
    ("is_cut", "?"),
    ("partners_nm", "f2", (2, 3)),
    ("type_example", "i4"),
    ("type_probability", "f2"),
]

CANDIDATE = np.dtype(
    [
        ("id", "i8"),
        ("corner_nm", "f4", 2),  # y and x from the image's corner
        ("is_outside", "?"),  # of the area that counts; it still takes part in selection and linking
        ("score", "f4"),  # the classifier's
        ("resembles", "i4"),  # a row of `Model.origins`
        ("final_score", "f8"),  # after selection
        ("is_suppressed", "?"),  # it repeats a better candidate
        ("synapse", "i8"),  # the id of a listed profile's, or 0
        # Only for a whole synapse; see `Wholes`.
        ("support", "f4"),
        ("below_nm", "f4"),
        # See `Measured`.
        ("outline", "i1", (VERTICES, 3)),  # in steps of `OUTLINE_STEP_NM`
        ("area_um2", "f4"),
        *MEASURED_FIELDS,
    ]
)


class ScoredBlock(NamedTuple):
    block: Block
    candidates: np.ndarray
    """Records of type `CANDIDATE`. They get their ids when `whole_layers` joins the blocks."""
    tissue_um2: float
    """That of the core, as far as it counts."""
    vectors: np.ndarray | None = None
    """The candidates' feature vectors, where they were asked for."""
    coverage: bytes | None = None
    """From `pack_coverage`."""
    is_inverted: bool = False
    is_skipped: bool = False
    """It was not read, since nothing in or near it counts."""
    absent_share: float = 0.0
    """Of the core, in chunks that the store lacks."""


def new_candidates(embedded: Embedded, frames: Frames) -> np.ndarray:
    fields = {"id": embedded.ids, "corner_nm": frames.in_image_nm(embedded.centres)}
    fields |= embedded.wholes._asdict() if embedded.wholes else {}
    return _filled(np.zeros(len(embedded.ids), CANDIDATE), fields)


def scored(model: Model, candidates: np.ndarray, vectors: Tensor, ks: Sequence[int] = ()) -> np.ndarray:
    """(m,) candidates and their (m, d) vectors -> (ks, m) with their scores; by default for the model's k."""
    by_k, resembles = model.score(vectors, ks or [model.settings.classify.k])
    fields = {"score": by_k.round(decimals=SCORE_DECIMALS).T, "resembles": resembles}
    return _filled(np.tile(candidates, (by_k.shape[1], 1)), fields)


def measured(model: Model, scene: Scene, embedded: Embedded, candidates: np.ndarray) -> np.ndarray:
    """The scored candidates of `embedded`, with their measurements."""
    found = model.measure(scene, embedded, to_device(candidates["score"].copy(), model.device))._asdict()
    found["outline"] = (found.pop("outline_nm") / OUTLINE_STEP_NM).round().clamp(-127, 127).char()
    return _filled(candidates.copy(), found)


def _filled(candidates: np.ndarray, fields: dict[str, Tensor]) -> np.ndarray:
    for name, values in zip(fields, to_arrays(*fields.values()), strict=True):
        candidates[name] = values
    return candidates


def selected(model: Model, candidates: np.ndarray, layers: np.ndarray, layer_steps: np.ndarray) -> np.ndarray:
    """With their final scores. `layers` count through all images, and the steps are `select`'s.

    For whole synapses they count in nanometres.
    """
    points = torch.from_numpy(np.column_stack([layers, candidates["corner_nm"]])).float()
    scores = torch.tensor(candidates["score"].copy())
    if model.settings.is_whole:
        below_nm, support = (torch.tensor(candidates[name].copy()) for name in ("below_nm", "support"))
        points[:, 0] += below_nm
        final = model.stages.select_whole(points, scores, support, model.settings.whole)
    else:
        final = model.stages.select(points, scores, torch.from_numpy(layer_steps), model.settings.select)
    result = candidates.copy()
    result["is_suppressed"] = ~(final >= 0).numpy()
    result["final_score"] = final.where(final >= 0, 0).double().numpy().round(SCORE_DECIMALS)
    return result


def accepted(candidates: np.ndarray, threshold: float) -> np.ndarray:
    """The selected candidates that are detections at `threshold`, the best first."""
    kept = candidates[~candidates["is_suppressed"] & (candidates["final_score"] >= threshold)]
    return kept[np.argsort(-kept["final_score"], kind="stable")]
