"""Objects of a known density and size are cut by a known border, and counted as a detector would see them."""

from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from scipy.ndimage import distance_transform_edt

from synapse_detect import ImageOptions, detect_to_folder
from synapse_detect.batch.counting_frame import CountingFrame, Search
from synapse_detect.batch.disector import Disector
from synapse_detect.batch.tables import DETECTION
from synapse_detect.batch.tallies import Extents, Tally
from synapse_detect.config import BlockSettings
from synapse_detect.detection.coverage import cell_counts, pack_coverage
from synapse_detect.detection.linking import PROFILE, SYNAPSE, describe_synapses
from synapse_detect.geometry.blocks import spans

NM = 8
NO_TYPES = SimpleNamespace(type_names=[], type_numbers=np.empty(0, int))


def search_of(tissue, side_nm=1600):
    """(layers, height, width) booleans."""
    rows, columns = (spans(length, NM, BlockSettings(side_nm=side_nm)) for length in tissue.shape[1:])

    def coverage(block):
        core = tissue[block.z, slice(*block.rows[2:]), slice(*block.columns[2:])]
        return pack_coverage(core, np.ones_like(core), cell_counts(block, NM))

    return Search(0, len(tissue), rows, columns, NM, coverage)


def seen(points, tissue):
    """(..., 3) pixels -> whether each lies on tissue."""
    at = np.floor(points + 0.5).astype(int)
    return ((at >= 0) & (at < tissue.shape)).all(-1) & tissue[*np.moveaxis(at % tissue.shape, -1, 0)]


def test_the_band_follows_the_tissue_across_the_seams_of_blocks():
    y, x = np.indices((600, 590))
    tissue = (np.hypot(y - 180, x - 380) > 70) & (x + y < 950) & (x > 190)
    gaps_nm = distance_transform_edt(np.pad(tissue, 1))[1:-1, 1:-1] * NM
    frame = CountingFrame(search_of(tissue[None]))
    clears = frame.clears(np.column_stack([0 * y.ravel(), y.ravel(), x.ravel()])).reshape(y.shape)
    assert clears[gaps_nm > 250 + 90].all() and not clears[gaps_nm < 250 - 64].any()
    area_um2 = sum(map(frame.area_um2, frame.search.blocks()))
    assert area_um2 == pytest.approx(clears.sum() * NM**2 / 1e6, rel=0.005)


@pytest.mark.parametrize("padding_px", [0, 100])
def test_density_and_length_are_right_in_a_small_image(padding_px):
    random, tissue = (
        np.random.default_rng(0),
        np.pad(np.ones((1, 160, 160), bool), [(0, 0), *[(padding_px,) * 2] * 2]),
    )
    count, side_px = 200_000, 160 + 100
    centres = random.uniform(-50, side_px - 50, (count, 2)) + padding_px - 0.5
    lengths_nm, turns = random.uniform(100, 500, count), random.uniform(0, np.pi, count)
    along = np.column_stack([np.sin(turns), np.cos(turns)]) * lengths_nm[:, None] / NM
    points = np.pad(
        centres[:, None] + np.linspace(-0.5, 0.5, 15)[:, None] * along[:, None], [(0, 0), (0, 0), (1, 0)]
    )
    is_seen = seen(points, tissue)
    points, lengths_nm, is_seen = (part[is_seen.mean(1) > 0.25] for part in (points, lengths_nm, is_seen))
    profiles = np.zeros(len(points), DETECTION)
    profiles["length_nm"] = lengths_nm * is_seen.mean(1)
    frame, tally = CountingFrame(search_of(tissue)), Tally(NO_TYPES)
    tally.add_profiles(profiles, frame.clears(points.mean(1, where=is_seen[..., None])))
    figures = tally.in_all(Extents(1.28**2, sum(map(frame.area_um2, frame.search.blocks())), None))
    density = count / (side_px * NM / 1e3) ** 2
    assert figures["framed_profiles_per_um2"] == pytest.approx(density, rel=0.02)
    assert figures["mean_length_nm"] == pytest.approx(300, rel=0.01)
    assert (figures["short_share"], figures["long_share"]) == pytest.approx((0.25, 0.25), abs=0.01)
    assert figures["profiles_per_um2"] > 1.1 * density and lengths_nm[is_seen.all(1)].mean() < 290


@pytest.mark.parametrize("is_padded", [False, True])
def test_density_area_and_map_are_right_in_a_small_stack(is_padded):
    """Slanted columns of 1 to 7 layers, whose area is their depth, reach in from every side."""
    random, tissue = np.random.default_rng(0), np.ones((12, 500, 500), bool)
    if is_padded:
        tissue[:, :, 330:] = tissue[:, :100] = tissue[:2] = tissue[-1] = False
    count, volume_um3 = 400_000, 19 * 0.05 * 4.8**2
    starts = np.column_stack([random.integers(-7, 12, count), random.uniform(-50, 550, (count, 2))])
    steps, depths = (
        np.column_stack([np.ones(count), random.uniform(-5, 5, (count, 2))]),
        random.integers(1, 8, count),
    )
    points = starts[:, None] + np.arange(7)[:, None] * steps[:, None]
    is_seen = seen(points, tissue) & (np.arange(7) < depths[:, None])
    profiles = np.zeros(is_seen.sum(), PROFILE)
    profiles["layer"], profiles["y_nm"], profiles["x_nm"] = (points[is_seen] * (1, NM, NM)).T
    synapses = describe_synapses(profiles, is_seen.nonzero()[0], 50)
    synapses["area_um2"] = synapses["profiles"]
    disector, tally = Disector(search_of(tissue), 50, by_centres=False), Tally(NO_TYPES)
    counted = disector.add(synapses)
    tally.add_synapses(synapses, counted, disector.size_weights(synapses[counted]))
    figures = tally.in_all(Extents(1, 1, disector.volume_um3))
    assert figures["synapses_per_um3"] == pytest.approx(count / volume_um3, rel=0.015)
    assert figures["mean_area_um2"] == pytest.approx(4, rel=0.015)
    assert disector.density_map() == pytest.approx(np.full((1, 2, 2), count / volume_um3), rel=0.05)


def test_blank_layers_count_only_where_they_are_bridged():
    tissue = np.ones((9, 500, 500), bool)
    tissue[[0, 3, 5, 6]] = False
    disector, synapses = Disector(search_of(tissue), 50, by_centres=False), np.zeros(4, SYNAPSE)
    synapses["first_layer"], synapses["y_nm"], synapses["x_nm"] = (1, 4, 7, 8), 500, 3000
    assert disector.add(synapses).tolist() == [False, True, False, True]
    assert disector.volume_um3 == pytest.approx(4 * 0.05 * 3.5**2)
    assert disector.density_map() == pytest.approx(np.array([[[0, 2 / (0.2 * 1.75**2)], [0, 0]]]))


def test_centres_keep_the_band_from_blank_layers_too():
    tissue = np.ones((30, 500, 500), bool)
    tissue[:10] = False
    disector, synapses = Disector(search_of(tissue), 50, by_centres=True), np.zeros(4, SYNAPSE)
    synapses["layer"], synapses["y_nm"], synapses["x_nm"] = (14.4, 14.6, 24.4, 24.6), 500, 3000
    assert disector.add(synapses).tolist() == [False, True, True, False]
    assert disector.volume_um3 == pytest.approx(10 * 0.05 * 3.5**2)


@pytest.mark.parametrize("hide", ["padding", "exclude"])
def test_a_run_counts_beside_what_is_hidden_as_beside_an_edge(small_blocks, tissue, tmp_path, hide):
    pixels, is_hidden = tissue[0].copy(), np.indices((600, 640))[1] >= 400
    options = {"image_options": ImageOptions(9, 50)}
    cut = detect_to_folder(small_blocks, pixels[..., :400], tmp_path / "cut", **options).summary.iloc[0]
    pixels[:, is_hidden] = 0
    options |= {"exclude": is_hidden} if hide == "exclude" else {}
    hidden = detect_to_folder(small_blocks, pixels, tmp_path / "hidden", **options).summary.iloc[0]
    for column in ("frame_um2", "counted_volume_um3"):
        assert hidden[column] == pytest.approx(cut[column], rel=0.025)
    assert (
        np.isnan(tifffile.imread(tmp_path / "hidden/density/0.density.tif")).tolist()
        == [[False, False, True]] * 3
    )
