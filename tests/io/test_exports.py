"""Exports land on the right pixel and layer for readers that share no code with ours."""

import csv

import numpy as np
import pandas as pd
import pytest
import wknml
from hypothesis import given
from hypothesis import strategies as st
from read_roi import read_roi_zip

from synapse_detect.io.exports import EXPORTS, export_detections
from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks
from synapse_detect.io.options import ImageOptions

POINTS = [[0, 10.25, 80.0], [0, 0.0, 0.0], [4, 69.0, 20.75]]


def detections(points=POINTS):
    return pd.DataFrame(points, columns=["z", "y", "x"]).astype({"z": int}).assign(score=0.5)


def read_napari(path):
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["index", "axis-0", "axis-1", "axis-2", "score"]
    return [[float(cell) for cell in row[1:4]] for row in rows]


def read_imagej(path):
    rois = read_roi_zip(path).values()
    assert {roi["type"] for roi in rois} == {"point"}
    return [[roi["position"] - 1, y, x] for roi in rois for y, x in zip(roi["y"], roi["x"], strict=True)]


def read_nml(path):
    with path.open("rb") as file:
        return wknml.parse_nml(file)


def test_independent_readers(tmp_path, stack):
    paths = {name: export_detections(name, detections(), stack[0], tmp_path) for name in EXPORTS}
    assert read_napari(paths["napari"]) == read_imagej(paths["imagej"]) == POINTS
    nml = read_nml(paths["nml"])
    assert [list(tree.nodes[0].position[::-1]) for tree in nml.trees] == np.round(POINTS).tolist()
    assert nml.parameters.scale == (4.6, 4.6, 50)


@pytest.mark.parametrize("name", ["napari", "imagej", "nml"])
@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 99_999), st.floats(0, 199_999)), max_size=4))
def test_exports_read_back_as_marks(tmp_path_factory, name, points):
    images = open_images(np.broadcast_to(np.uint8(0), (5, 100_000, 200_000)), ImageOptions(5))
    stored = {"napari": np.float64, "imagej": np.float32, "nml": np.round}[name](np.reshape(points, (-1, 3)))
    path = export_detections(name, detections(points), images[0], tmp_path_factory.getbasetemp())
    assert read_marks(path, images) == read_marks(stored, images)


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(("axes", "given_axes"), [("ZCYX", None), ("TCYX", "ZCYX")])
def test_layers_of_a_hyperstack(tmp_path, scene, write_imagej, name, axes, given_axes):
    path = write_imagej(tmp_path / "a.tif", np.stack([scene] * 2, 1), axes)
    images = open_images(path, ImageOptions(section_thickness_nm=50, axes=given_axes, channel=1))
    exported = export_detections(name, detections(), images[0], tmp_path)
    exported = exported.parent if name == "neuroglancer" else exported
    assert read_marks(exported, images).points["z"].tolist() == [0, 0, 4]


@pytest.mark.parametrize("name", EXPORTS)
def test_awkward_names_keep_their_own_files(tmp_path, scene, name):
    images = open_images(dict.fromkeys(["a/1.tif", "b/1.tif", "../up", '<&">'], scene[0]), ImageOptions(5))
    for number, image in enumerate(images):
        path = export_detections(name, detections([[0, number, 0]]), image, tmp_path)
        assert path.parents[name == "neuroglancer"] == tmp_path
    points = read_marks(tmp_path, images).points
    assert points["image"].tolist() == points["y"].round(3).tolist() == [0, 1, 2, 3]


def test_name_stays_text_in_xml(tmp_path, scene):
    (image,) = open_images({'<a b="c">&': scene}, ImageOptions(5))
    assert read_nml(export_detections("nml", detections(), image, tmp_path)).parameters.name == image.name
