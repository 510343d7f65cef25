import pandas as pd
import pytest

from synapse_detect import ImageOptions, open_images
from synapse_detect.synthetic import synthetic_volume


@pytest.fixture(scope="session")
def volume():
    """Unseen tissue: its pixels, its marks as a table, and the opened image."""
    pixels, marks = synthetic_volume(1)
    pixels.flags.writeable = False
    table = pd.DataFrame(marks, columns=["z", "y", "x"]).assign(image="v")
    return pixels, table, open_images({"v": pixels}, ImageOptions(24, 40))
