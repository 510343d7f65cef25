import subprocess
import sys

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from synapse_detect.geometry import coordinates
from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.geometry.row_neighbours import nearest_row

POINTS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 60), st.integers(0, 60)), max_size=20)


def test_the_first_pixel_in_each_convention():
    assert coordinates.px_to_corner_nm(0, 8) == 4 and coordinates.px_to_table_nm(0, 8) == 0
    assert coordinates.corner_nm_to_px(8, 8) == 0.5
    at = np.array([-0.6, -0.5, 0.49, 0.5, 0.6])
    assert coordinates.in_span(at, 0, 1).tolist() == [False, True, True, False, False]
    assert coordinates.in_image(at, 1).tolist() == [False, True, True, True, False]


@given(POINTS, POINTS, st.floats(1, 40))
def test_both_searches_find_the_nearest_point_of_the_same_layer(queries, points, radius):
    queries, points = (np.array(rows, float).reshape(-1, 3) for rows in (queries, points))
    gaps = np.linalg.norm(queries[:, None, 1:] - points[:, 1:], axis=2)
    gaps[(queries[:, :1] != points[:, 0]) | (gaps > radius)] = np.inf
    as_tensors = nearest_within(torch.tensor(queries), torch.tensor(points), radius)
    for found in (nearest_row(queries, points, radius), as_tensors):
        at, distance, is_found = map(np.asarray, (*found, found.is_found))
        np.testing.assert_allclose(distance, gaps.min(1, initial=np.inf))
        np.testing.assert_allclose(gaps[is_found, at[is_found]], distance[is_found])


def test_reading_marks_does_not_import_torch():
    script = """
import sys, numpy, synapse_detect as sd
sd.read_marks([[1, 2, 3], [9, 30, 30]], sd.open_images(numpy.zeros((30, 50, 50)), sd.ImageOptions(9, 40)))
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
