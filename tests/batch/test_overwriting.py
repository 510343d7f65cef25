"""No run costs earlier results before its own are complete, nor a user's edits at any time."""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from synapse_detect import ImageOptions, InputError, detect_to_folder

NAPARI = "napari/s.tif.napari.csv"


@pytest.fixture
def image(tissue, write_tiff, tmp_path):
    return write_tiff(tmp_path / "images/s.tif", tissue[0][:2, :300, :300], 50)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def detect(detector, image, out):
    """After a first run. The defaults repeat it."""

    def run(threshold=None, exports=("napari", "nml"), folder=out, **options):
        return detect_to_folder(detector, image.parent, folder, threshold, exports=exports, **options)

    run()
    return run


def test_earlier_results_outlive_an_interrupted_run(detect, out, contents):
    def stop(task, done, total):
        raise KeyboardInterrupt

    before = contents(out)
    with pytest.raises(KeyboardInterrupt):
        detect(0.9, overwrite=True, progress=stop)
    assert contents(out).items() > before.items() and (out / "UNFINISHED.txt").exists()
    detect()
    assert contents(out) == before


def test_earlier_results_outlive_an_image_that_has_become_unreadable(detect, image, out):
    other = Path(shutil.copy(image, image.with_name("t.tif")))
    detect(overwrite=True)
    before = (out / "detections.csv").read_bytes()
    other.write_bytes(b"noise")
    assert detect(overwrite=True).failures
    assert (out / "kept-1/detections.csv").read_bytes() == before


def test_edits_are_moved_out_of_the_way_and_the_user_is_told(detect, out, contents, tmp_path, caplog):
    for text in ("first", "second"):
        (out / NAPARI).write_text(text)
        detect(0.9, overwrite=True)
    detect(0.9, folder=tmp_path / "fresh")
    kept = {f"kept-1/{NAPARI}": b"first", f"kept-2/{NAPARI}": b"second"}
    assert contents(out) == contents(tmp_path / "fresh") | kept
    assert f"{NAPARI} to {out / 'kept-2'}" in caplog.text


def test_an_edited_export_that_nothing_replaces_stays(detect, out):
    (out / NAPARI).write_text("edited")
    detect(exports=[], overwrite=True)
    assert (out / NAPARI).read_text() == "edited"
    assert not list(out.glob("nml/*"))


def test_a_failure_at_any_rename_loses_nothing(detect, out, contents, tmp_path, monkeypatch):
    (out / NAPARI).write_text("edited")
    before, rename, allowed = contents(out), os.replace, -1

    def failing(*paths):
        nonlocal allowed
        allowed -= 1
        if allowed == -1:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(*paths)

    detect(0.9, folder=tmp_path / "fresh")
    after = contents(tmp_path / "fresh")
    monkeypatch.setattr("os.replace", failing)
    for step in range(100):
        folder, allowed = shutil.copytree(out, tmp_path / str(step)), step
        with contextlib.suppress(OSError):
            detect(0.9, folder=folder, overwrite=True)
            break
        assert not (folder / "run.json").exists() or contents(folder).items() > before.items()
        detect(0.9, folder=folder, overwrite=True)
        (kept,) = folder.glob(f"kept-*/{NAPARI}")
        assert contents(folder) == after | {kept.relative_to(folder).as_posix(): b"edited"}
    assert 12 < step < 99


@pytest.mark.parametrize("name", ["detections.csv", "summary.csv", "synapses.csv"])
@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: bytes(len(old)), lambda old: old.splitlines(True)[0], lambda old: old[:-5]],
    ids=["empty", "zeros", "header", "cut"],
)
def test_an_emptied_table_is_written_again(detect, out, contents, name, damage):
    before = contents(out)
    (out / name).write_bytes(damage(before[name]))
    assert detect().scored_pixels == 0
    assert contents(out).items() >= before.items()


def test_edits_to_a_finished_run_stay_and_are_named(detect, out, caplog):
    edited = b"".join((out / "detections.csv").read_bytes().splitlines(True)[:-1])
    (out / "detections.csv").write_bytes(edited)
    detect()
    assert (out / "detections.csv").read_bytes() == edited
    assert "detections.csv changed after the run" in caplog.text
    (out / "summary.csv").write_text("my,own\n1,2\n")
    with pytest.raises(InputError, match=r"summary\.csv: .*--overwrite"):
        detect()


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: json.dumps(record)[:200],
        lambda record: json.dumps({"command": "detect"}),
        lambda record: json.dumps(record | {"inputs": [{}]}),
        lambda record: json.dumps(record | {"files": None}),
    ],
)
def test_a_damaged_record_is_named_and_can_be_replaced(detect, out, contents, damage):
    before = contents(out)
    text = damage(json.loads(before["run.json"]))
    (out / ".unfinished").mkdir()
    for path in (out / "run.json", out / ".unfinished/run.json"):
        path.write_text(text)
    with pytest.raises(InputError, match=r"run\.json: is damaged.*--overwrite"):
        detect()
    assert detect(overwrite=True).scored_pixels == 0
    assert contents(out) == before | {"kept-1/run.json": text.encode()}


def test_a_folder_of_format_1_names_its_version_and_keeps_its_files(detector, out):
    stored = Path(__file__).parents[1] / "stored/format-1"
    shutil.copytree(stored / "results", out)
    arguments, options = (detector, stored / "new.png", out), {"image_options": ImageOptions(9)}
    with pytest.raises(InputError, match="another version"):
        detect_to_folder(*arguments, **options)
    detect_to_folder(*arguments, **options, overwrite=True)
    assert (out / "kept-1/detections.csv").read_bytes() == (stored / "results/detections.csv").read_bytes()


def test_a_copy_of_the_model_is_the_same_model(model_path, images, tmp_path):
    detect_to_folder(model_path, images / "=flat.tif", tmp_path / "out")
    (copy := tmp_path / "copy.safetensors").write_bytes(model_path.read_bytes())
    assert detect_to_folder(copy, images / "=flat.tif", tmp_path / "out").scored_pixels == 0
