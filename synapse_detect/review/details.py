"""The types, outlines and directions that a review shows: the user's own, and else the model's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.records import DETAIL_COLUMNS
from synapse_detect.review.places import Place, nearest


def shown_details(
    images: Sequence[Image], marks: Marks, found: pd.DataFrame, reach_nm: float, in_depth: bool
) -> pd.DataFrame:
    """A row for each synapse mark and each other detection, with its place and its details.

    A mark takes what it lacks from the detection beside it.
    """
    marked = marks.synapses[list(Place._fields)].join(marks.details)
    found = found.reindex(columns=[*Place._fields, *DETAIL_COLUMNS]).reset_index(drop=True)
    twin = nearest(images, marked, found, reach_nm, in_depth)
    guesses = found[DETAIL_COLUMNS].reindex(np.where(twin.is_found, twin.at, -1)).set_axis(marked.index)
    marked = marked.where(marked.notna(), guesses.reindex(columns=marked.columns))
    return pd.concat([marked, found.drop(index=twin.at[twin.is_found])], ignore_index=True)


def sides_of(details: pd.DataFrame | pd.Series) -> np.ndarray:
    """(m, 2, 3) the presynaptic and the postsynaptic z, y and x, or NaN."""
    return details[PARTNER_COLUMNS].to_numpy(float, na_value=np.nan).reshape(-1, 2, 3)
