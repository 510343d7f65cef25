"""Data bars that a file's header states."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal

from synapse_detect import ImageOptions, describe, open_images, read_marks
from synapse_detect.evaluation.mask_truth import linked_profiles

OPTIONS = ImageOptions(5)


def fei(width, height):
    return (34682, "s", 0, f"[Image]\r\nResolutionX={width}\r\nResolutionY={height}\r\n", True)


def tescan(rows):
    header = b"\xff\x4f\x00Device=MIRA3\r\nImageStripSize=%d\r\n" % rows
    return (50431, 7, len(header), header, True)


@pytest.fixture
def barred(tmp_path, scene):
    def write(tag):
        tifffile.imwrite(tmp_path / "s1.tif", scene[0], extratags=[tag])
        return open_images(tmp_path / "s1.tif", OPTIONS)

    return write


@pytest.mark.parametrize(
    ("tag", "height"),
    [
        (fei(90, 60), 60),
        (tescan(8), 62),
        *((tag, 70) for tag in (fei(90, 70), fei(180, 60), fei(90, 140), fei(90, 0), fei(90, "?"))),
        *((tag, 70) for tag in (tescan(0), tescan(70))),
    ],
)
def test_a_stated_bar_is_no_part_of_the_image_if_the_header_fits(barred, scene, tag, height):
    (image,) = barred(tag)
    assert (image.shape, image.frame_shape) == ((1, height, 90), (70, 90))
    assert_array_equal(image.read(0), scene[0, :height])
    assert ("data bar" in describe(image.paths[0])) == (height < 70)


def test_marks_and_masks_of_the_full_frame_are_accepted(barred, tmp_path, refusal):
    images = barred(fei(90, 60))
    mask = np.zeros((70, 90), np.uint8)
    mask[10:15, 20:25] = mask[63:68, 20:25] = 1
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    for source in (tmp_path / "mask.tif", [(12, 22), (65, 22)]):
        assert read_marks(source, images).points[["y", "x"]].to_numpy().tolist() == [[12, 22]]
    assert len(linked_profiles(tmp_path / "mask.tif", images)) == 1
    region = pd.DataFrame([{"y": 0, "x": 0, "label": "region", "height": 70, "width": 90}])
    assert read_marks([[(12, 22)], region], images).regions["y1"].item() == 60
    assert "outside" in refusal(read_marks, [(75, 22)], images)


def test_real_fei_files(reference_data):
    helios = reference_data / "formats/vendors/rosettasciio/FEI-Helios-Ebeam-8bits.tif"
    assert open_images(helios, OPTIONS)[0].shape == (1, 442, 512)
    assert describe(helios)["data bar"].startswith("29 more rows")


def test_an_image_with_a_bar_gives_the_results_of_the_cropped_one(reference_data, tmp_path):
    from synapse_detect import detect_to_folder

    files = [reference_data / f"formats/faults/{name}.tif" for name in ("databar", "databar-cropped")]
    model = reference_data / "released/format-1/fast.safetensors"
    summary = detect_to_folder(model, files, tmp_path, device="cpu").summary
    assert summary["tissue_um2"].tolist() == pytest.approx([19.15] * 2, rel=0.005)
    found = pd.read_csv(tmp_path / "detections.csv").groupby("image")[["y", "x", "score"]]
    with_bar, cropped = (rows.to_numpy() for _, rows in found)
    assert len(cropped) > 5
    assert_array_equal(with_bar, cropped)
