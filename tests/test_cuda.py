"""Training and detection on a real GPU, against the CPU."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.agreement import MIN_AGREEMENT, agreement
from synapse_detect import Detector, kernels
from synapse_detect.kernels import graphs
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume
from tests.measuring.conftest import discs_of
from tests.stages.test_features import ResNet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def tissue():
    """Several blocks, and some hundreds of synapses."""
    return synthetic_tissue(1, 1500, 1700, layers=3)[0]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("pixel_size_nm", [PIXEL_SIZE_NM, 7.0])
def test_the_gpu_detects_what_the_cpu_does(detector, tissue, dtype, pixel_size_nm):
    image = np.pad(tissue, ((0, 0), (90, 0), (0, 0)), constant_values=255).astype(dtype)
    scale = {"pixel_size_nm": pixel_size_nm, "section_thickness_nm": 50}
    on_cpu, on_gpu = (model.detect(image, **scale) for model in (detector, detector.to("cuda")))
    assert len(on_cpu) > 100
    assert agreement(on_cpu, on_gpu) >= MIN_AGREEMENT


def test_the_plain_kernels_serve_where_triton_cannot(detector, tissue, monkeypatch):
    on_cpu = detector.detect(tissue, pixel_size_nm=PIXEL_SIZE_NM)
    monkeypatch.setattr(kernels, "bodies_for", lambda device_type: kernels.plain)
    assert agreement(on_cpu, detector.to("cuda").detect(tissue, pixel_size_nm=PIXEL_SIZE_NM)) >= MIN_AGREEMENT


def test_many_tiles_on_several_streams_give_the_same_each_time(detector, tissue):
    on_gpu = detector.to("cuda")
    runs = [on_gpu.detect(tissue, 0, pixel_size_nm=PIXEL_SIZE_NM, tile_size_px=256) for _ in range(4)]
    for run in runs[1:]:
        pd.testing.assert_frame_equal(run, runs[0])


@pytest.mark.parametrize(
    ("features", "clustering"),
    [("pretrained", "complete"), ("learned", "farthest-point"), ("disk", "weighted-mean")],
)
def test_a_model_trained_on_the_gpu_finds_synapses_on_either_device(
    quick_settings, tmp_path, features, clustering
):
    save_file(ResNet().state_dict(), weights := tmp_path / "random.safetensors")
    settings = quick_settings.changed({"features": {"kind": features}, "cluster": {"method": clustering}})
    trained = Detector.fit(
        *synthetic_tissue(0), settings, pixel_size_nm=PIXEL_SIZE_NM, weights=weights, device="cuda"
    )
    assert trained.device.type == "cuda"
    image, marks = synthetic_tissue(1)
    for model in (trained, trained.to("cpu")):
        found = model.detect(image, pixel_size_nm=PIXEL_SIZE_NM)[["y", "x"]].to_numpy()
        gaps_px = np.linalg.norm(found[:, None] - marks[:, 1:], axis=2)
        assert (gaps_px.min(0) < 20).mean() > 0.7 and (gaps_px.min(1) < 20).mean() > 0.7


def test_whole_synapses_are_learned_on_the_gpu_and_found_alike_on_either_device(whole_settings):
    scale = {"pixel_size_nm": 24, "section_thickness_nm": 40}
    trained = Detector.fit(*synthetic_volume(0), whole_settings, device="cuda", **scale)
    volume, marks = synthetic_volume(1)
    for model in (trained, trained.to("cpu")):
        found = model.detect_synapses(volume, **scale)[["z", "y", "x"]].to_numpy()
        gaps_nm = np.linalg.norm((found[:, None] - marks) * (40, 24, 24), axis=2)
        assert (gaps_nm.min(0) < 300).mean() > 0.8 and (gaps_nm.min(1) < 300).mean() > 0.8


def test_one_seed_trains_one_model_and_replaying_the_steps_changes_nothing(quick_settings, monkeypatch):
    def fingerprint():
        tissue = synthetic_tissue(0)
        return Detector.fit(*tissue, quick_settings, pixel_size_nm=PIXEL_SIZE_NM, device="cuda").fingerprint

    replayed = fingerprint()
    assert fingerprint() == replayed
    monkeypatch.setattr(graphs, "can_record", lambda device: False)
    assert fingerprint() == replayed


def test_the_tile_size_changes_no_detection(detector, tissue):
    on_gpu = detector.to("cuda")
    whole, tiled = (
        on_gpu.detect(tissue, 0, pixel_size_nm=PIXEL_SIZE_NM, tile_size_px=px) for px in (None, 256)
    )
    pd.testing.assert_frame_equal(tiled, whole)


def test_a_gpu_whose_memory_is_taken_leaves_the_work_to_the_cpu(detector, tissue):
    on_gpu, expected = detector.to("cuda"), detector.detect(tissue, pixel_size_nm=PIXEL_SIZE_NM)
    on_gpu.detect(tissue[:1, :256, :256], pixel_size_nm=PIXEL_SIZE_NM)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-5)
    try:
        with pytest.warns(UserWarning, match="ran out of memory"):
            found = on_gpu.detect(np.tile(tissue, (1, 2, 2)), pixel_size_nm=PIXEL_SIZE_NM)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(found) == pytest.approx(4 * len(expected), rel=0.05)


def test_the_gpu_learns_to_measure_and_measures_what_the_cpu_does(whole_settings):
    settings = whole_settings.changed({"marking": "synapses", "threshold": 0.4})
    trained, images = Detector.fit(*discs_of(0), settings, device="cuda"), discs_of(1)[0]
    on_gpu, on_cpu = (model.detect_synapses(images) for model in (trained, trained.to("cpu")))
    pairs = on_gpu.merge(on_cpu, how="cross").query("abs(z_x - z_y) + abs(y_x - y_y) + abs(x_x - x_y) < 3")
    assert len(pairs) >= 30 and (pairs["type_x"] == pairs["type_y"]).mean() > 0.9
    assert np.median(np.abs(pairs["area_um2_x"] / pairs["area_um2_y"] - 1)) < 0.02
    assert np.median(np.abs(pairs["pre_x_x"] - pairs["pre_x_y"])) < 0.5
