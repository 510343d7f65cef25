"""Which detection to ask about next."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from synapse_detect.io.images import Image
from synapse_detect.training.ranking import MATCH_RADIUS_NM

REPEAT_DISCOUNT = 0.6


def informative_first(
    images: Sequence[Image], undecided: pd.DataFrame, points: pd.DataFrame, is_whole: bool = False
) -> pd.DataFrame:
    """The likeliest synapses among the structures that the user has said least about.

    Either answer then teaches much: synapse examples are the scarce kind, and a rejected high score is the
    model's worst mistake. One structure shows at the same place in many layers and files, and each further
    look at it is worth less. A whole synapse is asked about only once.
    """
    if is_whole:
        return undecided.sort_values("score", ascending=False, kind="stable")
    sizes_nm = np.array([image.pixel_size_nm for image in images])
    asked_nm, said_nm = (
        table[["y", "x"]].to_numpy() * sizes_nm[table["image"], None] for table in (undecided, points)
    )
    repeats = KDTree(said_nm).query_ball_point(asked_nm, MATCH_RADIUS_NM, return_length=True)
    worth = undecided["score"].to_numpy() * REPEAT_DISCOUNT**repeats
    return undecided.iloc[np.argsort(-worth, kind="stable")]
