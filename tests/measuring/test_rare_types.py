import numpy as np
import pandas as pd
import pytest
import torch

from synapse_detect.model.synapse_types import Types

MARKS, RARE, FEATURES, TRAININGS = 100, 6, 100, 60


def test_a_rare_type_that_is_hard_to_tell_is_counted_without_bias():
    random, counts = torch.Generator().manual_seed(1), []
    is_rare, rank = torch.arange(MARKS) < RARE, torch.arange(1, FEATURES + 1)
    examples = pd.DataFrame({"type": np.where(is_rare, "rare", "usual")})
    for _ in range(TRAININGS):
        mixing = torch.randn(FEATURES, FEATURES, generator=random) / rank[:, None] ** 0.6
        apart = torch.randn(FEATURES, generator=random) / rank.sqrt()
        noise = torch.randn(11, MARKS, FEATURES, generator=random)
        features = (noise + is_rare[:, None] * 3 * apart / apart.norm()) @ mixing
        types = Types.fit(examples, features[0], torch.randint(5, (MARKS,), generator=random))
        counts.append(int((types.predict(features[1:].flatten(0, 1))[0] < RARE).sum()) / 10)
    assert np.mean(counts) / RARE == pytest.approx(1, abs=0.1)
