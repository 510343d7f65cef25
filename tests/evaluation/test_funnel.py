import numpy as np
import pandas as pd
import pytest

from synapse_detect.evaluation.stage_recall import FARTHEST_NM, funnel_table
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM


@pytest.mark.parametrize(
    ("radius_nm", "column", "share"),
    [(MATCH_RADIUS_NM, "marks_within_200_nm", 0.4), (WHOLE_MATCH_RADIUS_NM, "marks_within_300_nm", 0.8)],
)
def test_the_funnel_reaches_as_far_as_a_match(radius_nm, column, share):
    gaps_nm = pd.DataFrame({"keypoints": [90, 200, 250, 300, np.inf]})
    table = funnel_table([pd.Series({"keypoints": 7})] * 2, gaps_nm, radius_nm)
    assert table.to_dict("records") == [
        {"stage": "keypoints", "points": 14, "marks_within_100_nm": 0.2, column: share}
    ]
    assert radius_nm <= FARTHEST_NM
