import numpy as np
import pandas as pd
import pytest

from synapse_detect import ImageOptions, open_images
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.synthetic import synthetic_discs

VOXEL_NM = np.array([40, 24, 24])


def discs_of(seed):
    """The image, and its marks with a type by their size and a point on either side."""
    pixels, places, to_pre_nm = synthetic_discs(seed)
    radius_nm = np.linalg.norm(to_pre_nm, axis=1)
    marks = pd.DataFrame(places, columns=["z", "y", "x"]).assign(image="discs", radius_nm=radius_nm)
    marks["type"] = np.where(radius_nm > 200, "=large", "small")
    step_px = to_pre_nm / radius_nm[:, None] * 100 / VOXEL_NM
    marks[PARTNER_COLUMNS] = np.hstack([places + step_px, places - step_px])
    return open_images({"discs": pixels}, ImageOptions(24, 40)), marks


@pytest.fixture(scope="session")
def marked_discs():
    return discs_of(0)


@pytest.fixture(scope="session")
def discs():
    """Unseen."""
    return discs_of(1)


@pytest.fixture(scope="session")
def disc_settings(whole_settings):
    return whole_settings.changed(
        {
            "marking": "synapses",
            "threshold": 0.4,
            "whole": {"blocks": {"side_nm": 2500}, "block_depth_nm": 4000},
        }
    )


@pytest.fixture(scope="session")
def disc_detector(marked_discs, disc_settings, fit_once):
    return fit_once("discs", *marked_discs, disc_settings)


@pytest.fixture(scope="session")
def at_marks():
    """The row of the synapse that is nearest to each mark."""

    def nearest(found, marks):
        places, truth = (table[["z", "y", "x"]].to_numpy(float) * VOXEL_NM for table in (found, marks))
        gaps_nm = np.linalg.norm(truth[:, None] - places, axis=2)
        assert gaps_nm.min(1).max() < 200
        return found.iloc[gaps_nm.argmin(1)].reset_index(drop=True)

    return nearest
