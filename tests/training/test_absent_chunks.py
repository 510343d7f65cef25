import numpy as np
import pytest
import torch

from synapse_detect import InputError, Stages, open_images, read_marks
from synapse_detect.progress import silent
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue
from synapse_detect.training.train import prepare
from tests.io.stores import ome


def test_training_names_absent_chunks_and_sees_them_mended(quick_settings, tmp_path):
    pixels, marks = synthetic_tissue(0, 600, 600)
    path = ome(tmp_path / "v.zarr", pixels, [50, PIXEL_SIZE_NM, PIXEL_SIZE_NM], chunks=(1, 300, 300))
    chunk = (path / "0/c/0/1/1").rename(tmp_path / "chunk")
    images, is_lost = open_images(path), (marks[:, 1:] >= 280).all(1)

    def read(points):
        marked = read_marks(points, images)
        return prepare(images, marked, quick_settings, Stages(), None, torch.device("cpu"), silent)

    with pytest.warns(UserWarning, match="25% of the marked part of v.zarr is absent"):
        data = read(marks[~is_lost])
    assert not np.any(data.scene.tissue.at(torch.tensor([[0, 4000.0, 4000]])).numpy())
    with pytest.raises(InputError, match="chunks are absent from its store there"):
        read(marks)
    chunk.rename(path / "0/c/0/1/1")
    assert len(read(marks).marks) == len(marks)
