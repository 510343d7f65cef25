"""The pieces of tissue that the report shows whole."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.evaluation.nested import Fold
from synapse_detect.geometry.blocks import Block

VIEWS = 4


class View(NamedTuple):
    """One block. All positions are nanometres from its corner."""

    block: Block
    marks_yx: np.ndarray
    detections_yx: np.ndarray
    fold_boxes: np.ndarray
    """(folds, 2, 2): the least and the greatest y and x, infinite at the outside."""


def busiest_views(folds: Sequence[Fold], outcomes: pd.DataFrame) -> list[View]:
    """The blocks with the most marks, however well they went. `folds` are one repeat."""
    data = folds[0].trial.held_out.data
    marks = data.marks.cpu().numpy()
    boxes = np.reshape([fold.trial.held_out.box for fold in folds], (-1, 2, 2))
    detections = outcomes[outcomes["outcome"] != "miss"]
    return [
        View(
            data.blocks[number],
            marks[marks[:, 0] == number, 1:],
            detections.loc[detections["block"] == number, ["block_y_nm", "block_x_nm"]].to_numpy(),
            boxes - data.frames.origins[number].cpu().numpy(),
        )
        for number in sorted(pd.Series(marks[:, 0].astype(int)).value_counts().index[:VIEWS])
    ]
