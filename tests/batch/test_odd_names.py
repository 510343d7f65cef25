"""Whatever an image or folder is called, the run finishes and its files can be read back."""

import os
import shutil
import sys

import pandas as pd
import pytest

from synapse_detect import Review, detect_to_folder, open_images, read_marks, score_detections
from synapse_detect.io.marks import read_points_table, write_marks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")

LATIN = os.fsdecode(b"caf\xe9")
NAMES = {
    f"{LATIN}.tif": "caf%E9.tif",
    **{name: name for name in ("a.tif", " a.tif", "' a.tif", "\xa0b.tif", "c\rd.tif", 'e\n",f.tif', "#.tif")},
}


@pytest.fixture
def stack(tissue, write_tiff, tmp_path):
    return write_tiff(tmp_path / "stack.tif", tissue[0][:2, :300, :300], 50)


def test_results_and_exports_are_read_back(run_cli, model_path, stack, tmp_path):
    folder = tmp_path / LATIN
    (images := folder / "images").mkdir(parents=True)
    for name in NAMES:
        shutil.copy(stack, images / name)
    model, out = shutil.copy(model_path, folder), folder / "out"
    exports = [f"--export={name}" for name in ("napari", "imagej", "nml", "overlay")]
    code, _, err = run_cli("detect", model, images, "-o", out, *exports)
    assert (code, err) == (0, "")
    assert run_cli("detect", model, images, "-o", out, *exports)[0] == 0
    assert run_cli("info", images / f"{LATIN}.tif")[0] == 0

    opened, found = open_images(images), read_points_table(out / "detections.csv")
    each = len(found) // len(NAMES)
    assert found["image"].value_counts().to_dict() == dict.fromkeys(NAMES.values(), each)
    marks = read_marks(out / "detections.csv", opened)
    assert marks.points["image"].value_counts().tolist() == [each] * len(NAMES)
    write_marks(tmp_path / "marks.csv", marks, opened)
    assert read_marks(tmp_path / "marks.csv", opened) == marks
    assert len(Review(opened, tmp_path / "review.csv", detections=out).detections) == len(found)
    latin = [image for image in opened if image.name.startswith(("caf", "#"))]
    synapses = len(read_points_table(out / "synapses.csv", between_layers=True)) // len(NAMES)
    assert len(read_marks(out / "napari/caf%25E9.tif.napari.csv", latin).points) == synapses


@pytest.mark.parametrize("name", [f"{LATIN}.tif", " a.tif"])
def test_marks_may_spell_the_name_as_the_file_does(detector, stack, tmp_path, name):
    image = stack.rename(tmp_path / name)
    detect_to_folder(detector, image, tmp_path / "out")
    found, marks = tmp_path / "out/detections.csv", tmp_path / "marks.csv"
    pd.read_csv(found).assign(image=name).to_csv(marks, errors="surrogateescape")
    assert score_detections(marks, found, image)["f1"] == 1
    assert score_detections(marks, found, pixel_size_nm=9)["f1"] == 1


def test_the_longest_names_leave_room_for_a_suffix(detector, stack, tmp_path):
    images = [shutil.copy(stack, tmp_path / f"{'é' * 125}{end}.tif") for end in "ab"]
    detect_to_folder(detector, images, tmp_path / "out")
    assert len(list((tmp_path / "out/density").iterdir())) == 2
