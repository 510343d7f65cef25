"""The CUDA path of training and detection, on the pretend GPU."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch.backends import cudnn

from benchmarks.agreement import MIN_AGREEMENT, agreement
from synapse_detect import Detector, ImageOptions, Settings, kernels, open_images, score_detections
from synapse_detect.detection import scenes, tiles
from synapse_detect.geometry.blocks import Block, Span
from synapse_detect.kernels import knn
from synapse_detect.kernels.pools import GPU_THREADS, map_in_order
from synapse_detect.model import fitting
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume
from tests.stages.test_features import ResNet

SCALE = {"pixel_size_nm": PIXEL_SIZE_NM, "section_thickness_nm": 50}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ours: ours + torch.ones(3),
        lambda ours: torch.cat([ours[1:].exp(), torch.ones(3)]),
        lambda ours: torch.ones(3)[ours.long()],
        lambda ours: ours.double().numpy(),
        lambda ours: torch.rand(3, device=ours.device, generator=torch.Generator()),
    ],
)
def test_the_pretend_gpu_catches_what_a_real_one_would(gpu, mistake):
    with pytest.raises(AssertionError):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("features", "clustering", "threshold"),
    [("learned", "complete", None), ("pretrained", "farthest-point", 0.5), ("disk", "mean", 0.5)],
)
def test_training_and_detecting_never_mix_devices(
    gpu, quick_settings, tmp_path, features, clustering, threshold
):
    settings = quick_settings.changed(
        {
            "features": {"kind": features, "views": 1, "patch_px": 17, "rotations": 2},
            "cluster": {"method": clustering},
            "threshold": threshold,
        }
    )
    save_file(ResNet().state_dict(), tmp_path / "weights.safetensors")
    image, marks = synthetic_tissue(0, 448, 448)
    image = np.pad(image.astype(np.uint16) * 200, ((0, 0), (0, 0), (0, 20)))
    trained = Detector.fit(
        image, marks, settings, weights=tmp_path / "weights.safetensors", device="cuda", **SCALE
    )
    trained.save(tmp_path / "model.safetensors")
    loaded = Detector.load(tmp_path / "model.safetensors", "cuda")
    assert trained.device == loaded.device == torch.device("cuda", 0)
    found = loaded.detect(image, **SCALE)
    truth = pd.DataFrame(marks, columns=["z", "y", "x"]).assign(image="0")
    assert score_detections(truth, found, pixel_size_nm=PIXEL_SIZE_NM)["f1"] > 0.85
    assert agreement(found, loaded.to("cpu").detect(image, **SCALE)) > 0.9
    assert loaded.detect(np.zeros((40, 40), np.uint8), **SCALE).empty


def test_float16_and_the_plain_kernels_detect_what_the_cpu_does(detector, gpu):
    image = synthetic_tissue(1, 512, 512, layers=2)[0]
    assert (
        agreement(detector.detect(image, **SCALE), detector.to("cuda").detect(image, **SCALE))
        >= MIN_AGREEMENT
    )


def test_pixels_go_up_once_little_comes_back_and_small_layers_share_their_waits(detector, gpu):
    on_gpu, layer, waits = detector.to("cuda"), synthetic_tissue(1, 256, 256)[0], []
    on_gpu.detect(layer, **SCALE)
    for stack in (layer, layer.repeat(8, 0)):
        gpu.start_counting()
        on_gpu.detect(stack, **SCALE)
        waits.append(gpu.counts["waits"])
    assert stack.nbytes <= gpu.counts["bytes_up"] < 1.01 * stack.nbytes
    assert 0 < gpu.counts["bytes_down"] < 0.1 * stack.nbytes
    assert 0 < waits[0] == waits[1] < 100


def test_an_area_adds_no_wait(detector, gpu):
    on_gpu, stack, waits = detector.to("cuda"), synthetic_tissue(1, 256, 256)[0].repeat(4, 0), []
    left = np.broadcast_to(np.arange(256) < 60, (256, 256))
    on_gpu.detect(stack[:1], **SCALE)
    for layers, area in (4, {}), (4, {"within": left}), (1, {"exclude": left}), (4, {"exclude": left}):
        gpu.start_counting()
        on_gpu.detect(stack[:layers], **SCALE, **area)
        waits.append(gpu.counts["waits"])
    assert waits[0] == waits[1] and waits[2] == waits[3]


def run_out_of_memory_above(layers, monkeypatch):
    sizes, make_scene = [], scenes.make_scene

    def limited(stored, *rest):
        sizes.append(len(stored.pixels))
        if sizes[-1] > layers:
            raise torch.OutOfMemoryError
        return make_scene(stored, *rest)

    monkeypatch.setattr(scenes, "make_scene", limited)
    return sizes


def test_running_out_of_memory_halves_the_batch_and_loses_nothing(detector, monkeypatch):
    stack = synthetic_tissue(1, 256, 256, layers=7)[0]
    expected = detector.detect(stack, **SCALE)
    sizes = run_out_of_memory_above(2, monkeypatch)
    pd.testing.assert_frame_equal(detector.detect(stack, **SCALE), expected, atol=0.11)
    assert len(expected) and sizes[:3] == [7, 3, 1]


@pytest.mark.parametrize("step", ["stacked_scene", "read_blocks"])
def test_a_tile_for_which_the_gpu_has_no_memory_is_scored_on_the_cpu(detector, gpu, monkeypatch, step):
    image, real = synthetic_tissue(1, 256, 256)[0], getattr(tiles, step)
    expected, on_gpu = detector.detect(image, **SCALE), detector.to("cuda")

    def fail(*arguments):
        if (arguments[3] if step == "read_blocks" else arguments[1][0].device).type == "cuda":
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(tiles, step, fail)
    with pytest.warns(UserWarning, match="ran out of memory"):
        pd.testing.assert_frame_equal(on_gpu.detect(image, **SCALE), expected)
    assert len(expected)


def test_training_for_which_the_gpu_has_no_memory_is_done_on_the_cpu(
    detector, quick_settings, gpu, monkeypatch
):
    def fail(scene, labelled, *rest):
        if labelled.points.is_cuda:
            raise torch.OutOfMemoryError
        return real(scene, labelled, *rest)

    real = fitting.train_encoder
    monkeypatch.setattr(fitting, "train_encoder", fail)
    with pytest.warns(UserWarning, match="ran out of memory"):
        trained = Detector.fit(
            *synthetic_tissue(0), quick_settings, pixel_size_nm=PIXEL_SIZE_NM, device="cuda"
        )
    assert trained.fingerprint == detector.fingerprint


def test_a_large_window_is_the_same_when_read_in_bands(gpu, monkeypatch):
    monkeypatch.setattr(scenes, "BAND_PX", 64)
    monkeypatch.setattr(scenes, "LEAST_BANDED_PIXELS", 0)
    stack = np.random.default_rng(0).integers(0, 255, (2, 300, 200), np.uint8)
    rows, columns = [Span(50, 192, 0, 0), Span(128, 270, 0, 0)], Span(10, 190, 0, 0)
    blocks = [Block(0, z, span, columns) for z in (0, 1) for span in rows]
    read = scenes.read_blocks(open_images(stack, ImageOptions(9)), blocks, 9, torch.device("cuda", 0))
    for block, pixels in zip(blocks, read, strict=True):
        assert np.array_equal(pixels.cpu(), stack[block.z, slice(*block.rows[:2]), 10:190])


def test_a_gpus_tiles_fill_its_batch():
    images = open_images(np.broadcast_to(np.uint8(0), (1, 20_000, 20_000)), ImageOptions(4.6))
    planned = list(tiles.plan_tiles(images, Settings(), None, tiles.GPU_BATCH_PIXELS))
    assert sum(block.core_pixels for tile in planned for block in tile) == 20_000**2
    for tile in planned:
        assert 0.5 < len(tile) * np.prod(tile[0].shape) / tiles.GPU_BATCH_PIXELS <= 1


def test_every_call_works_on_the_same_threads_with_exact_convolutions(gpu):
    def facts(_):
        return threading.current_thread(), cudnn.deterministic, cudnn.allow_tf32

    seen = {fact for _ in range(5) for fact in map_in_order(facts, range(9), torch.device("cuda", 0))}
    assert len(seen) <= GPU_THREADS and {fact[1:] for fact in seen} == {(True, False)}
    assert facts(0)[1:] == (False, True)


def test_a_program_that_aborts_takes_only_its_own_process_down():
    assert knn.survives("import sys; assert sys.argv[1] == '3'", "3")
    assert not knn.survives("import os; os.abort()")


def test_the_batch_follows_the_free_memory_with_torchs_cache(gpu, monkeypatch):
    def batch_pixels(free, cached):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 << 30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: cached)
        return tiles.batch_pixels(torch.device("cuda", 0))

    assert batch_pixels(1 << 28, 0) < batch_pixels(1 << 30, 0) == batch_pixels(0, 1 << 30)


def test_a_triton_that_fails_leads_to_the_plain_kernels_and_a_warning(monkeypatch):
    monkeypatch.setattr(kernels, "triton_problem", lambda: "RuntimeError: Failed to find C compiler")
    with pytest.warns(UserWarning, match="doctor"):
        assert kernels.bodies_for.__wrapped__("cuda") is kernels.plain


def test_agreement_counts_twins_of_the_same_layer_only():
    one = pd.DataFrame({"image": list("aaab"), "z": [0, 0, 1, 0], "y_nm": [0, 500, 0, 0], "x_nm": 0.0})
    assert agreement(one, one.assign(x_nm=20)) == 1
    assert agreement(one, one[:2]) == pytest.approx(4 / 6)
    assert agreement(one, one.assign(x_nm=40)) == agreement(one, one[:0]) == agreement(one[:0], one[:0]) == 0


def test_whole_synapses_never_mix_devices(gpu, whole_settings):
    """With a lost layer and a jump, so that those paths run too."""
    scale = {"pixel_size_nm": 24, "section_thickness_nm": 40}
    voter = {"steps": 24, "views": 2}
    changes = {
        "first_pass": {"encoder": {"steps": 40}},
        "whole": {"voter": voter, "blocks": {"side_nm": 5000}},
    }
    volume, marks = synthetic_volume(0, (1200, 2400, 2400))
    settings = whole_settings.changed(changes | {"threshold": 0.5, "marking": "synapses"})
    trained = Detector.fit(volume, marks, settings, device="cuda", **scale)
    volume[7], volume[20:], volume[12, :30] = 0, np.roll(volume[20:], 9, 2), 0
    found, expected = (model.detect_synapses(volume, 0, **scale) for model in (trained, trained.to("cpu")))
    assert len(expected) and len(found) == pytest.approx(len(expected), rel=0.2, abs=2)


def test_measuring_never_mixes_devices(detector, gpu, quick_settings):
    pixels, places = synthetic_tissue(0, 576, 576)
    marks = pd.DataFrame(places, columns=["z", "y", "x"])
    marks = marks.assign(type=np.resize(["a", "b"], len(marks)), pre_y=marks["y"] + 9, pre_x=marks["x"] + 9)
    traced = detector.detect(pixels, outlines=True, **SCALE)[["z", "y", "x", "outline"]]
    settings = quick_settings.changed({"threshold": 0.5, "first_pass": {"encoder": {"steps": 40}}})
    found = Detector.fit(pixels, [marks, traced], settings, device="cuda", **SCALE).detect(pixels, **SCALE)
    assert len(found) and found[["type", "pre_x", "length_nm"]].notna().all(axis=None)
