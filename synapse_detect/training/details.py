"""Teach a model to measure, from the types, outlines and directions of the marks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.model import Details, Model
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.folds import Box, clear_of, guard_nm, split

TYPE_FOLDS = 5


def with_measurer(data: TrainingSet, model: Model, held_out: Sequence[Box] = ()) -> tuple[Model, list[str]]:
    """The model, and a line on each thing that the marks outside the boxes could not teach."""
    if not data.settings.measure:
        return model, []
    places = data.to_global(data.marks)
    rows = clear_of(held_out, places, guard_nm(data.settings)).nonzero()[:, 0]
    boxes = split(places[rows], TYPE_FOLDS, guard_nm(data.settings))
    folds = torch.stack([box.holds(places[rows]) for box in boxes]).byte().argmax(0)
    types, outlines_nm, to_pre_nm = details_nm(data, rows.cpu().numpy())
    details = Details(data.marks[rows], types, outlines_nm, to_pre_nm, folds)
    return model.with_measurer(data.scene, details, data.locate)


def details_nm(data: TrainingSet, rows: np.ndarray) -> tuple[pd.Series, pd.Series, np.ndarray]:
    """For some of the training set's marks, the middle three fields of `Details`."""
    points = data.given.points.loc[data.mark_ids[rows]]
    details = data.given.details.reindex(points.index)
    voxels_nm = np.array([image.voxel_nm for image in data.images])[points["image"]]
    sides = details[PARTNER_COLUMNS].to_numpy(float)
    outlines_nm = [
        (outline - place) * voxel_nm[1:] if isinstance(outline, np.ndarray) else None
        for outline, place, voxel_nm in zip(
            details["outline"], points[["y", "x"]].to_numpy(), voxels_nm, strict=True
        )
    ]
    return (
        details["type"],
        pd.Series(outlines_nm, points.index, dtype=object),
        (sides[:, :3] - sides[:, 3:]) * voxels_nm,
    )
