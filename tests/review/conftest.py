import pytest

from synapse_detect import ImageOptions, Review, open_images
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue


@pytest.fixture(scope="session")
def tissue():
    """A stack that the shared detector has not seen, and its synapses."""
    pixels, synapses = synthetic_tissue(seed=5, height=400, width=520, layers=3)
    return open_images({"new.tif": pixels}, ImageOptions(PIXEL_SIZE_NM, 50)), synapses


@pytest.fixture
def blank(tissue, tmp_path):
    return Review(tissue[0], tmp_path / "review.csv")


@pytest.fixture
def review(tissue, detector, tmp_path):
    review = Review(tissue[0], tmp_path / "review.csv", model=detector, device="cpu")
    assert review.detect() == 1
    return review
