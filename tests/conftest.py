import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of real images and format examples, which the repository may not hold."""
    folder = os.environ.get("SYNAPSE_DETECT_REFERENCE_DATA")
    if not folder:
        pytest.skip("set SYNAPSE_DETECT_REFERENCE_DATA to run on real data")
    return Path(folder)
