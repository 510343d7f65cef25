import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import tifffile

from synapse_detect import InputError, Stages, detect_to_folder
from synapse_detect.stages.smooth import smooth

ALL_PIXELS = 4 * 600 * 640 + 400 * 500 + 300 * 300


def stop_at(task, share):
    def progress(name, done, total):
        if name == task and done >= share * total:
            raise KeyboardInterrupt

    return progress


def interrupt(detector, images, folder, task="Detecting", share=0.5):
    with pytest.raises(KeyboardInterrupt):
        detect_to_folder(detector, images, folder, tile_size_px=256, progress=stop_at(task, share))


def assert_is_unfinished(folder):
    assert [path.name for path in folder.glob("[!.]*")] == ["UNFINISHED.txt"]


@pytest.mark.parametrize(("task", "least_reused"), [("Detecting", 0.5), ("Writing", 1)])
def test_an_interrupted_run_goes_on(small_blocks, images, unbroken, contents, tmp_path, task, least_reused):
    interrupt(small_blocks, images, tmp_path, task)
    assert_is_unfinished(tmp_path)
    run = detect_to_folder(small_blocks, images, tmp_path, tile_size_px=256)
    assert contents(tmp_path) == unbroken
    assert run.reused_pixels >= least_reused * ALL_PIXELS
    assert run.reused_pixels + run.scored_pixels == ALL_PIXELS


def test_going_on_with_another_tile_size(small_blocks, images, unbroken, contents, tmp_path):
    interrupt(small_blocks, images, tmp_path, share=0.6)
    assert detect_to_folder(small_blocks, images, tmp_path).reused_pixels > 0
    assert contents(tmp_path) == unbroken


def test_a_killed_process_goes_on(small_blocks, images, unbroken, contents, tmp_path):
    small_blocks.save(tmp_path / "model")
    script = """if True:
        import os, sys, time, synapse_detect
        def die(task, done, total):
            if done > total / 2:
                os._exit(9)
            time.sleep(0.03)
        synapse_detect.detect_to_folder(*sys.argv[1:], tile_size_px=256, progress=die)
    """
    out = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model", images, out]).returncode == 9
    assert_is_unfinished(out)
    assert detect_to_folder(small_blocks, images, out, tile_size_px=256).reused_pixels > 0
    assert contents(out) == unbroken


def test_a_failure_at_any_rename_is_mended(small_blocks, images, unbroken, contents, tmp_path, monkeypatch):
    interrupt(small_blocks, images, tmp_path / "scored", "Writing")
    allowed = 0

    def failing(rename):
        def wrapper(*paths):
            nonlocal allowed
            allowed -= 1
            if allowed == -1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return rename(*paths)

        return wrapper

    for name in ("rename", "replace"):
        monkeypatch.setattr(f"os.{name}", failing(getattr(os, name)))
    for step in range(100):
        folder = shutil.copytree(tmp_path / "scored", tmp_path / str(step))
        allowed = step
        with contextlib.suppress(OSError):
            detect_to_folder(small_blocks, images, folder)
            break
        assert not (folder / "run.json").exists()
        assert detect_to_folder(small_blocks, images, folder).scored_pixels == 0
        assert contents(folder) == unbroken
    assert 8 < step < 99


def test_a_full_disk_while_scoring(small_blocks, images, unbroken, contents, tmp_path):
    resource = pytest.importorskip("resource")
    detect_to_folder(small_blocks, images / "blank.tif", tmp_path / "warm")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"scores\.sqlite"):
            detect_to_folder(small_blocks, images, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_is_unfinished(tmp_path / "out")
    detect_to_folder(small_blocks, images, tmp_path / "out")
    assert contents(tmp_path / "out") == unbroken


def test_a_finished_run_is_left_alone(detector, images, tmp_path):
    first = detect_to_folder(detector, images, tmp_path)
    (tmp_path / "detections.csv").write_text("edited")
    again = detect_to_folder(detector, images, tmp_path, tile_size_px=500)
    assert (tmp_path / "detections.csv").read_text() == "edited"
    pd.testing.assert_frame_equal(again.summary, first.summary)
    assert again.summary["image"].tolist() == ["=flat.tif", "blank.tif", "stack.tif"]


def test_another_threshold_needs_overwrite_but_no_scoring(detector, images, contents, tmp_path):
    detect_to_folder(detector, images, tmp_path / "a", exports=["napari"])
    (tmp_path / "a/notes.txt").write_text("mine")
    before = contents(tmp_path / "a")
    with pytest.raises(InputError, match=r"another threshold.*--overwrite"):
        detect_to_folder(detector, images, tmp_path / "a", 0)
    assert contents(tmp_path / "a") == before
    assert detect_to_folder(detector, images, tmp_path / "a", 0, overwrite=True).scored_pixels == 0
    detect_to_folder(detector, images, tmp_path / "b", 0)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") | {"notes.txt": b"mine"}


def test_stale_work_is_not_reused(detector, small_blocks, tissue, write_tiff, tmp_path):
    image, out = write_tiff(tmp_path / "s.tif", tissue[0][:1]), tmp_path / "out"
    own_stage = Stages(smooth=lambda *arguments: smooth(*arguments))
    swapped = replace(detector.model, stages=own_stage)

    def reused(detector, **options):
        return detect_to_folder(detector, image, out, overwrite=True, **options).reused_pixels

    assert [reused(detector), reused(detector)] == [0, 600 * 640]
    write_tiff(image, tissue[0][:1, ::-1])
    with pytest.raises(InputError, match="changed images"):
        detect_to_folder(detector, image, out)
    assert reused(detector) == 0
    assert reused(small_blocks) == 0
    assert [reused(replace(detector, model=swapped)) for _ in range(2)] == [0, 0]


def test_two_runs_cannot_share_a_folder(small_blocks, images, unbroken, contents, tmp_path):
    refusals = []

    def run_another(task, done, total):
        with pytest.raises(InputError, match="another run") as refusal:
            detect_to_folder(small_blocks, images, tmp_path, overwrite=True)
        refusals.append(refusal)

    detect_to_folder(small_blocks, images, tmp_path, progress=run_another)
    assert refusals
    assert contents(tmp_path) == unbroken


def test_bad_images_are_named_and_the_others_finish(run_cli, model_path, tissue, write_tiff, tmp_path):
    folder, out = tmp_path / "images", tmp_path / "out"
    for name in ("a", "cut", "late", "z"):
        write_tiff(folder / f"{name}.tif", tissue[0][:2], 50, compression="zlib")
    whole = (folder / "a.tif").read_bytes()
    (folder / "cut.tif").write_bytes(whole[:100])
    with tifffile.TiffFile(folder / "late.tif") as tiff:
        offset = tiff.pages[1].dataoffsets[-1]
    (folder / "late.tif").write_bytes(whole[:offset] + bytes(50) + whole[offset + 50 :])

    command = ("detect", model_path, folder, "-o", out, "--tile-size", 100)
    code, _, err = run_cli(*command)
    assert code == 1
    assert [Path(line.split(": ")[1]).name for line in err.splitlines()] == [
        "cut.tif",
        "late.tif",
    ]
    for name in ("detections.csv", "summary.csv", "synapses.csv"):
        assert set(pd.read_csv(out / name)["image"]) == {"a.tif", "z.tif"}
    assert len(json.loads((out / "run.json").read_text())["failures"]) == 2
    assert run_cli(*command)[0] == 1

    for name in ("cut", "late"):
        (folder / f"{name}.tif").write_bytes(whole)
    code, said, _ = run_cli(*command)
    assert code == 0
    assert "reused 1.5 Mpx" in said
    assert pd.read_csv(out / "detections.csv")["image"].nunique() == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--threshold", 2], "--threshold"),
        (["--tile-size", 0], "--tile-size"),
        (["--workers", 0], "--workers"),
        (["--workers", 1, "--scheduler", "tcp://127.0.0.1:1"], "only one"),
        (["--export", "pdf"], "napari"),
        (["--device", "cuda:99"], "--device"),
        (["--pixel-size-nm", -1], "--pixel-size-nm"),
        (["--pixel-size-nm", 0.0046], "0.1 to 100"),
        (["--pixel-size-nm", 4600], "0.1 to 100"),
        (["--section-thickness-nm", 0.05], "0.1 to 500"),
        (["--section-thickness-nm", 50_000], "0.1 to 500"),
        (["--workers", 100_000], "cores"),
    ],
)
def test_bad_options_leave_nothing(run_cli, model_path, images, tmp_path, options, cause):
    code, _, err = run_cli("detect", model_path, images, "-o", tmp_path / "out", *options)
    assert (code, err.count("\n")) == (1, 1)
    assert cause in err
    assert not (tmp_path / "out").exists()


def test_bad_files_leave_nothing(run_cli, model_path, images, tmp_path):
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes(model_path.read_bytes()[:5000])
    for model, image, out, named in (
        (cut, images, tmp_path / "out", "cut.safetensors"),
        (model_path, tmp_path / "absent.tif", tmp_path / "out", "absent.tif"),
        (model_path, images, cut, "is a file"),
    ):
        code, _, err = run_cli("detect", model, image, "-o", out)
        assert (code, err.count("\n")) == (1, 1)
        assert named in err
    assert list(tmp_path.iterdir()) == [cut]


def test_inputs_and_other_files_are_kept(detector, images, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(InputError, match=r"summary\.csv: already exists"):
        detect_to_folder(detector, images, tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine"

    detect_to_folder(detector, images / "stack.tif", tmp_path, overwrite=True)
    density = tmp_path / "density/stack.tif.density.tif"
    shutil.copy(images / "blank.tif", density)
    with pytest.raises(InputError, match="is an input"):
        detect_to_folder(detector, density, tmp_path, overwrite=True)
    assert density.exists()


def test_a_damaged_journal_is_named(detector, images, tmp_path):
    (tmp_path / ".scores.sqlite").write_bytes(b"noise" * 1000)
    with pytest.raises(InputError, match=r"scores\.sqlite: is damaged"):
        detect_to_folder(detector, images, tmp_path)
