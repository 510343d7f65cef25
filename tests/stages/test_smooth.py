import math

import pytest
import torch
from torch.testing import assert_close

from synapse_detect.config import SmoothSettings
from synapse_detect.stages.layers import Layers
from synapse_detect.stages.smooth import smooth

pytestmark = pytest.mark.parametrize("conductance", ["rational", "exponential"])


def diffused(layer, conductance, steps, edge_contrast):
    settings = SmoothSettings(
        nm_per_px=9, conductance=conductance, steps=steps, edge_contrast=edge_contrast, rate=0.2
    )
    return smooth(Layers(layer[None], 9.0), settings).pixels[0]


def test_a_faint_cosine_decays_as_the_heat_equation_says(device, conductance):
    waves = [math.pi * 3 / 20, math.pi * 2 / 30]
    y, x = (
        torch.cos(k * (torch.arange(n, device=device) + 0.5)) for k, n in zip(waves, (20, 30), strict=True)
    )
    per_step = 1 - 0.2 * sum(4 * math.sin(k / 2) ** 2 for k in waves)
    assert_close(diffused(y[:, None] * x, conductance, 10, 1e4), y[:, None] * x * per_step**10)


def test_the_flow_across_a_step_follows_the_conductance(device, conductance):
    step = torch.tensor([[0.0, 0, 3, 3]], device=device)
    flow = 0.2 * 3 * {"rational": 1 / (1 + 1.5**2), "exponential": math.exp(-(1.5**2))}[conductance]
    assert_close(diffused(step, conductance, 1, 2), step.new_tensor([[0, flow, 3 - flow, 3]]))


def test_texture_goes_while_the_edge_and_the_mean_stay(device, conductance):
    edge = 10.0 * (torch.arange(40, device=device) >= 20).expand(40, 40)
    noisy = edge + 0.1 * torch.randn(40, 40, generator=torch.Generator().manual_seed(0)).to(device)
    result = diffused(noisy, conductance, 10, 0.3)
    assert (result - edge).std() < 0.03
    assert (diffused(noisy, conductance, 10, 1e4) - edge).std() > 0.5
    assert_close(result.mean(), noisy.mean())
    assert noisy.min() <= result.min() and result.max() <= noisy.max()
