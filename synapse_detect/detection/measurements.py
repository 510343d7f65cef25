"""What was measured of each candidate, as the columns of the tables."""

from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import OUTLINE_STEP_NM, SCORE_DECIMALS
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.model import Model

CERTAIN_VOTES = 1000


def outlines_nm(candidates: np.ndarray) -> np.ndarray:
    """(m, vertices, 2) y and x from each profile's point."""
    return candidates["outline"][..., 1:] * np.float32(OUTLINE_STEP_NM)


def type_column(model: Model, records: np.ndarray, name: str = "type") -> Any:
    """A column of `Model.type_examples`, empty where a record has no type."""
    return model.type_examples[name].array.take(records["type_example"].astype(int) - 1, allow_fill=True)


def type_columns(model: Model, records: np.ndarray) -> dict[str, Any]:
    probabilities = np.where(records["type_example"], records["type_probability"].astype(float), np.nan)
    return {
        "type": type_column(model, records),
        "type_probability": probabilities.round(SCORE_DECIMALS - 1),
        **{f"type_resembles_{name}": type_column(model, records, name) for name in ("image", "z", "y", "x")},
    }


def partner_columns(
    records: np.ndarray,
    centres_px: np.ndarray,
    voxels_nm: np.ndarray,
    shapes: np.ndarray,
    corners: np.ndarray,
) -> dict[str, Any]:
    """The other arguments are (m, 3). The points lie in whole layers, within the box at `corners`."""
    offsets_nm = records["partners_nm"].astype(float)
    points = (centres_px[:, None] + offsets_nm / np.nan_to_num(voxels_nm, nan=np.inf)[:, None]).clip(
        0, shapes[:, None] - 1
    )
    points = np.where(offsets_nm.any((1, 2), keepdims=True), points + corners[:, None], np.nan).reshape(-1, 6)
    return {
        name: pd.array(values.round(), "Int64") if name.endswith("z") else values.round(1)
        for name, values in zip(PARTNER_COLUMNS, points.T, strict=True)
    }


def vote_on_types(model: Model, profiles: np.ndarray, owners: np.ndarray, synapses: np.ndarray) -> None:
    """Give each synapse the type that its profiles make likeliest, and the surest profile's example."""
    if not len(typed := np.flatnonzero(profiles["type_example"])):
        return
    kinds, names = model.type_numbers, model.type_names
    kind, owner = kinds[profiles["type_example"][typed] - 1], owners[typed]
    chance, weight = profiles["type_probability"][typed, None].astype(float), profiles["score"][typed, None]
    weight = np.where((chance == 1) & (weight == 1), CERTAIN_VOTES, weight)  # As a proofreader's type is.
    sums = np.zeros((len(synapses), len(names)))
    np.add.at(
        sums,
        owner,
        weight * np.where(np.arange(len(names)) == kind[:, None], chance, (1 - chance) / (len(names) - 1)),
    )
    order = np.lexsort((-chance[:, 0], -sums[owner, kind], owner))
    best = order[np.unique(owner[order], return_index=True)[1]]
    synapses["type_example"][owner[best]] = profiles["type_example"][typed[best]]
    synapses["type_probability"][owner[best]] = sums[owner[best], kind[best]] / sums[owner[best]].sum(1)


def vote_on_partners(
    profiles: np.ndarray, owners: np.ndarray, synapses: np.ndarray, thickness_nm: float
) -> None:
    """Take the points of the profile nearest to each centre, swapped if most of the others disagree."""
    if not profiles["partners_nm"].any():
        return
    offsets_nm = np.column_stack(
        [profiles[name] - synapses[name][owners] for name in ("layer", "y_nm", "x_nm")]
    )
    offsets_nm[:, 0] *= thickness_nm
    order = np.lexsort((np.linalg.norm(offsets_nm, axis=1), owners))
    middle = order[np.unique(owners[order], return_index=True)[1]]
    directions = np.diff(profiles["partners_nm"].astype(float), axis=1)[:, 0]
    agreement = np.bincount(owners, profiles["score"] * (directions * directions[middle][owners]).sum(1))
    points_nm = profiles["partners_nm"][middle] + offsets_nm[middle, None]
    synapses["partners_nm"] = np.where(agreement[:, None, None] < 0, points_nm[:, ::-1], points_nm)
