import pytest
import torch

from benchmarks.pretend_gpu import pretend_gpu
from synapse_detect.model import network


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real GPU is tested instead")
    monkeypatch.setitem(network.BATCHES, "cuda", (1 << 16, 1))
    with pretend_gpu() as mode:
        yield mode
