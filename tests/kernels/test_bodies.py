"""Each faster body against the plain one: those of the CPU, and the Triton ones on a GPU or interpreted."""

import importlib

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from synapse_detect.kernels import cpu, plain

STORED_TYPES = [torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32]
STORED_TYPES += [torch.float16, torch.float32, torch.float64]
shapes = st.tuples(st.integers(1, 2), st.integers(1, 21), st.integers(1, 21))
seeds = st.integers(0, 1000)
# More than one of the tiles into which a kernel may cut a layer, both ways.
LARGE = (2, 37, 139)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def both(request):
    """Calls a primitive by name, and gives the faster body's result and the plain one's."""
    if request.param == "cuda":
        pytest.importorskip("triton")
    bodies = importlib.import_module(f"synapse_detect.kernels.{request.param}")
    device = request.param if torch.cuda.is_available() else "cpu"

    def call(name, *arguments):
        copies = [value.to(device, copy=True) if torch.is_tensor(value) else value for value in arguments]
        result = getattr(bodies, name)(*copies).cpu()
        for copy, value in zip(copies, arguments, strict=True):
            assert not torch.is_tensor(value) or torch.equal(copy.cpu(), value), "an input was changed"
        return result, getattr(plain, name)(*arguments)

    return call


def noise(shape, seed):
    """With an odd seed it is not contiguous."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.mT.contiguous().mT if seed % 2 else values


def points_around(shape, count, seed):
    """The first lie on corners and half way between pixels, and some of the rest lie outside."""
    layers, height, width = shape
    special = [[0, 0], [height - 1, width - 1], [-0.5, width - 0.5], [0.5, 1.5], [-40, 1e4]]
    scattered = (noise((count, 2), seed) * 0.35 + 0.5) * torch.tensor([height, width])
    return torch.column_stack(
        [torch.arange(count) % layers, torch.cat([torch.tensor(special), scattered])[:count]]
    )


@given(shapes, st.sampled_from([1, 2, 3, 4, 1.5]) | st.floats(1, 5), seeds)
@example(LARGE, 2, 0)
@example(LARGE, 1.23, 1)
def test_shrink(both, shape, factor, seed):
    assert_close(*both("shrink", noise(shape, seed), factor))


@pytest.mark.parametrize("dtype", STORED_TYPES, ids=str)
@pytest.mark.parametrize("factor", [2, 1.7])
def test_shrink_reads_the_whole_range_of_each_stored_type(both, dtype, factor):
    low, high = (0, 2) if dtype == torch.bool else (-6e4, 6e4)
    if dtype != torch.bool and not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = torch.linspace(low, high, 2 * 9 * 11, dtype=torch.float64).view(2, 9, 11).floor().to(dtype)
    assert_close(*both("shrink", values, factor), rtol=0, atol=1e-6 * high)


@pytest.mark.parametrize("factor", [3, 9 / 7, 2.4])
@pytest.mark.parametrize("value", [255, 65535, 0.3])
def test_shrink_keeps_padding_exactly_constant(both, factor, value):
    for result in both("shrink", torch.full((1, 20, 70), float(value)), factor):
        assert len(result.unique()) == 1


@given(shapes, st.integers(1, 24), st.floats(-3, 0), seeds)
@example(LARGE, 17, -1.6, 0)
@example((1, 139, 37), 40, -2, 1)
def test_constant_runs(both, shape, length_px, level, seed):
    assert_close(*both("constant_runs", noise(shape, seed).clamp(max=level), length_px))


@given(shapes, seeds)
@example(LARGE, 0)
def test_standardise(both, shape, seed):
    lighting = noise((shape[0], 2, 3), seed) * torch.tensor([0.1, 1e-3, 1e-3]) + torch.tensor([1, 0, 0])
    assert_close(*both("standardise", noise(shape, seed), lighting, 1.5))


@given(shapes, st.floats(0.2, 2.5), seeds)
@example(LARGE, 1.2, 0)
def test_blur(both, shape, sigma_px, seed):
    assert_close(*both("blur", noise(shape, seed), sigma_px))


@given(shapes, st.integers(0, 3), st.floats(0.2, 3), st.floats(0.01, 0.25), st.booleans(), seeds)
@example(LARGE, 2, 0.5, 0.2, True, 0)
def test_diffuse(both, shape, steps, edge_contrast, rate, rational, seed):
    assert_close(*both("diffuse", noise(shape, seed), steps, edge_contrast, rate, rational))


@given(shapes, st.integers(2, 5), st.floats(0.01, 1), st.floats(1, 100), seeds)
def test_scale_space_extrema(both, shape, levels, min_contrast, max_edge_ratio, seed):
    differences = noise((shape[0], levels, *shape[1:]), seed)
    assert_close(*both("scale_space_extrema", differences, min_contrast, max_edge_ratio), rtol=0, atol=1e-3)


def test_scale_space_extrema_that_move_while_they_are_refined(both):
    layers = plain.blur(noise(LARGE, 0), 1.0)
    differences = torch.stack([plain.blur(layers, 0.5 * 2 ** (level / 3)) for level in range(6)], 1).diff(
        dim=1
    )
    result, expected = both("scale_space_extrema", differences, 0.005, 50)
    assert len(expected) > 50
    assert_close(result, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_plateau_has_no_extrema(both, value):
    assert [part.shape for part in both("scale_space_extrema", torch.full((1, 3, 5, 5), value), 0.1, 10)] == [
        (0, 4)
    ] * 2


@given(shapes, st.integers(0, 9), st.integers(0, 4), st.integers(0, 4), st.floats(0, 6), seeds)
@example(LARGE, 40, 7, 12, 14, 0)
def test_climb(both, shape, count, radius, max_steps, max_travel_px, seed):
    mass = noise(shape, seed).clamp(min=0) ** 2
    disk = noise((2 * radius + 1,) * 2, seed + 1).abs()
    points = points_around(shape, count, seed)
    assert_close(*both("climb", mass, points, disk, max_steps, max_travel_px + 0.01), rtol=1e-5, atol=1e-4)


@given(shapes, st.integers(0, 9), st.integers(1, 9), seeds)
@example(LARGE, 20, 17, 0)
def test_sample_patches(both, shape, count, size_px, seed):
    axes = torch.eye(2).expand(count, 2, 2) if seed % 3 == 1 else noise((count, 2, 2), seed)
    arguments = noise(shape, seed), points_around(shape, count, seed), axes, size_px
    assert_close(*both("sample_patches", *arguments), rtol=0, atol=2e-4)
    packed = (arguments[0] * 60).clamp(-127, 127).char()
    assert_close(*both("sample_patches", packed, *arguments[1:]), rtol=0, atol=0.02)


@given(shapes, st.integers(1, 4), st.integers(0, 9), st.tuples(*[st.integers(1, 5)] * 3), seeds)
@example(LARGE, 3, 20, (6, 8, 7), 0)
def test_sample_cubes(both, shape, depth, count, cube_shape, seed):
    stacks, shape = shape[0], (shape[0] * depth, *shape[1:])
    centres = points_around(shape, count, seed) + noise((count, 1), seed) * torch.eye(3)[0]
    ends = ((torch.arange(count) % stacks * depth)[:, None] + torch.tensor([0, depth - 1])).int()
    arguments = noise(shape, seed), centres, noise((count, 3, 3), seed), ends, cube_shape
    assert_close(*both("sample_cubes", *arguments), rtol=0, atol=5e-4)


@given(shapes, st.integers(1, 5), seeds)
@example(LARGE, 12, 1)
@pytest.mark.parametrize("name", ["cell_moments", "cell_greys"])
def test_cell_statistics(both, name, shape, side_px, seed):
    assert_close(*both(name, noise(shape, seed), min(side_px, *shape[1:])), atol=1e-4, rtol=1e-4)


@given(shapes, st.floats(1, 9), seeds)
@example(LARGE, 40, 0)
def test_relight(both, shape, cell_px, seed):
    arguments = noise(shape, seed), noise((shape[0], 2, 3, 4), seed).abs() + 0.5, cell_px, 2.0
    assert_close(*both("relight", *arguments), atol=1e-4, rtol=1e-4)


@given(st.integers(1, 200), st.floats(0.05, 1.5), seeds)
def test_link_completely_on_the_cpu(count, limit, seed):
    points = torch.column_stack([torch.arange(count) % 2, noise((count, 2), seed)])
    pairs = plain.neighbours_within(points, points, limit)
    assert_close(cpu.link_completely(points, pairs), plain.link_completely(points, pairs))
