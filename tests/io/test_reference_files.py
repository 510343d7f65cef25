"""Files that other programs wrote."""

import json
import re

import mrcfile
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
import wknml
from numpy.testing import assert_allclose, assert_array_equal
from read_roi import read_roi_zip
from skimage.measure import label

from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks
from synapse_detect.io.options import ImageOptions, MarkOptions

COLOUR_NAMES = ("BigTIFF", "rgb", "palette", "quad")
ANY_SHAPE = MarkOptions(rectangles="synapses")


@pytest.fixture
def formats(reference_data):
    return reference_data / "formats"


def blank(layers, name="blank", pixel_size_nm=5):
    return open_images(
        {name: np.broadcast_to(np.uint8(0), (layers, 20000, 20000))}, ImageOptions(pixel_size_nm)
    )


def test_tiff_suite(formats, refusal):
    paths = sorted((formats / "tiff/image-tiff").glob("*.tif*"))
    assert len(paths) == 23
    for path in paths:
        assert refusal(open_images, path)
        is_colour = any(word in path.name for word in COLOUR_NAMES)
        if is_colour:
            assert "--channel" in refusal(lambda path: open_images(path, ImageOptions(5))[0].read(0), path)
        pixels = open_images(path, ImageOptions(5, channel=1 if is_colour else None))[0].read(0)
        # libtiff ships twins of the files that Pillow cannot decode.
        twin = path.with_name(re.sub("Motorola|(?<=cramps)-tile", "", path.name))
        if bits := re.fullmatch(r"flower-minisblack-(12|32).tif", path.name):
            twin, pixels = path.with_name("flower-minisblack-08.tif"), pixels >> (int(bits[1]) - 8)
        with PIL.Image.open(twin) as picture:  # applies palettes and min-is-white itself
            if is_colour:
                shown = np.asarray(picture.convert("RGB"))[..., 1]
            else:
                shown = np.asarray(picture.convert("L") if picture.mode == "1" else picture)
        if "rgb-planar-16" in path.name:
            shown = tifffile.imread(path)[1]
        elif is_colour and pixels.dtype == np.uint16:
            pixels = pixels >> 8
        assert_allclose(pixels, shown, atol=1 if bits else 0, err_msg=path.name)


def test_imagej_files(formats, refusal, layers_of):
    folder = formats / "tiff/neubias"
    (image,) = open_images(folder / "xy_8bit__em_mitochondria_er.tif")
    assert (image.shape, image.pixel_size_nm) == ((1, 517, 497), 8)
    assert "time is not taken for depth" in refusal(open_images, folder / "xyt_8bit__em_fly_eye.tif")
    for name in ("xyzc_16bit__spots.tif", "xyzc_8bit_spheres.tif"):
        assert "--channel" in refusal(open_images, folder / name)
        (image,) = open_images(folder / name, ImageOptions(5, channel=1))
        assert_array_equal(layers_of(image), tifffile.imread(folder / name)[:, 1])


def test_mrc_files(formats, refusal, layers_of):
    for path in (formats / "mrc").glob("*.map"):
        assert_array_equal(layers_of(open_images(path, ImageOptions(5))[0]), mrcfile.read(path))
    assert open_images(formats / "mrc/EMD-3197.map")[0].pixel_size_nm == 1.14
    assert "implausible" in refusal(open_images, formats / "mrc/EMD-3001.map")


def assert_marks_match_rois(points, rois):
    """Every point is a mark, and any other shape has one mark within its bounds."""
    found = points[["x", "y"]].to_numpy()
    assert len(found) <= sum(roi["n"] if roi["type"] == "point" else 1 for roi in rois)
    for roi in rois:
        if roi["type"] == "point":
            assert set(zip(roi["x"], roi["y"], strict=True)) <= set(map(tuple, found))
            continue
        if "left" in roi:
            corners = [[roi["left"], roi["top"]], [roi["left"] + roi["width"], roi["top"] + roi["height"]]]
        elif "x" in roi:
            corners = np.transpose([roi["x"], roi["y"]])
        else:
            prefix = "e" if "ex1" in roi else ""
            corners = [[roi[f"{prefix}x{end}"], roi[f"{prefix}y{end}"]] for end in (1, 2)]
        assert ((found >= np.min(corners, 0) - 0.5) & (found <= np.max(corners, 0))).all(1).any()


def test_roi_files(formats, refusal):
    outside = {"oval-left", "oval-top", "polygon-left", "polygon-top", "ellipse-left", "ellipse-top"}
    paths = list((formats / "marks").glob("*/*.roi"))
    assert len(paths) == 24
    for path in paths:
        try:
            points = read_marks(path, blank(1), ANY_SHAPE).points
        except ValueError as error:
            assert path.stem in outside and "is outside" in str(error)
            continue
        assert len(points)
        if path.with_suffix(".json").exists():
            assert_marks_match_rois(points, json.loads(path.with_suffix(".json").read_text()).values())
    assert "--rectangles" in refusal(read_marks, formats / "marks/read-roi/rectangle.roi", blank(1))


def test_roi_sets(formats):
    paths = list((formats / "marks").glob("*/*.zip"))
    assert len(paths) == 3
    for path in paths:
        assert_marks_match_rois(read_marks(path, blank(1), ANY_SHAPE).points, read_roi_zip(path).values())


def test_overlay_and_label_image(formats):
    path = formats / "marks/neubias/xy_16bit__h2b_withROIs.tif"
    (image,) = open_images(path, ImageOptions(5))
    points = read_marks(path, [image]).points
    values = image.read(0)[points["y"].round().astype(int), points["x"].round().astype(int)]
    assert points["is_synapse"].sum() == 2
    assert (points["is_synapse"] == (values > 120)).all()  # two nuclei, and a box named "bg"

    path = formats / "marks/neubias/xy_8bit_labelimage_glialcell.tif"
    profiles = label(tifffile.imread(path))
    points = read_marks(path, open_images(profiles, ImageOptions(5))).points.astype(int)
    large = np.flatnonzero(np.bincount(profiles.ravel()) >= 10)[1:]
    assert sorted(profiles[points["y"], points["x"]]) == large.tolist()


def test_napari_and_fiji_tables(formats, refusal, tmp_path):
    path = formats / "marks/napari_fiji_csv/cells3d_annotations.csv"
    expected = sorted(np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:].tolist())
    assert read_marks(path, blank(60)).points[["z", "y", "x"]].to_numpy().tolist() == expected

    path = formats / "marks/napari_fiji_csv/Results.csv"
    assert "line 4: has no y or no x" in refusal(read_marks, path, blank(1))
    table = pd.read_csv(path, sep=";").dropna(subset=["X", "Y"])
    table.to_csv(tmp_path / "complete.csv", sep=";", index=False)
    points = read_marks(tmp_path / "complete.csv", blank(1), MarkOptions("px")).points
    expected = table[["Y", "X"]].sub(0.5 * (table["Area"] > 0), axis=0)
    assert_allclose(points[["y", "x"]], sorted(expected.to_numpy().tolist()))


def test_cell_counter_and_nml(formats, refusal):
    path = formats / "marks/cellcounter/CellCounter_51715_glom6.xml"
    points = read_marks(path, blank(200, "51715_glom6.tif")).points
    assert len(points) == path.read_text().count("<Marker>")
    assert [40, 59, 97] in points[["z", "y", "x"]].to_numpy().tolist()
    assert "51715_glom6.tif" in refusal(read_marks, path, blank(200))

    path = formats / "marks/nml/dataset.fixture.nml"
    points = read_marks(path, blank(1000, pixel_size_nm=11.24)).points
    with path.open("rb") as file:
        expected = {node.position for tree in wknml.parse_nml(file).trees for node in tree.nodes}
    assert set(map(tuple, points[["x", "y", "z"]].to_numpy())) == expected


@pytest.mark.parametrize("half", ["vnc/a", "epfl/b"])
def test_masks_give_the_published_points(reference_data, half):
    folder = reference_data / "data" / half
    images = open_images(folder)
    assert read_marks(f"{folder}-masks", images) == read_marks(f"{folder}.csv", images)
