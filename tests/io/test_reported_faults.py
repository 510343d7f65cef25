"""Inputs that went wrong for users of such tools, each with its right result."""

import mrcfile
import numpy as np
import pytest
import tifffile
from ncempy.io import dm
from numpy.testing import assert_array_equal

from synapse_detect import ImageOptions, MarkOptions, describe, open_images, read_marks
from synapse_detect.io.images.montage import piece_places


@pytest.fixture
def faults(reference_data):
    return reference_data / "formats/faults"


@pytest.mark.parametrize(
    ("name", "shape", "size_nm"),
    [
        ("montage.mrc", (1, 1024, 1024), 4.6),
        ("amt.tif", (1, 192, 256), 4.6),
        ("fibics.tif", (1, 192, 256), 4.6),
        ("green-scale-bar.tif", (1, 192, 256), 4.6),
        ("section.jpg", (1, 192, 256), None),
        ("cremi.hdf", (4, 192, 256), 4.6),
        ("volume.n5/raw", (4, 192, 256), 4.6),
        ("volume.n5", (4, 192, 256), 4.6),
        ("../vendors/rosettasciio/JEOL-SightX-TEM-mag-dummy.tif", (1, 556, 556), 1.8208),
        ("../vendors/rosettasciio/test_loading_image_saved_with_DM.tif", (1, 68, 68), 168.67),
        ("../vendors/rosettasciio/olympus_SIS.tif", (1, 101, 112), 0.02393),
        ("../vendors/rosettasciio/test_tiff_Zeiss_SEM_512pix.tif", (1, 384, 512), 11.65),
        ("../vendors/rosettasciio/FEI-Helios-Ebeam-8bits.tif", (1, 442, 512), 3372.4),
        ("../vendors/rosettasciio/test_STEM_image.dm3", (1, 68, 68), 0.24854),
        ("../vendors/rosettasciio/test-MonarcCL_mono-image.dm4", (1, 2, 2), 18325),
    ],
)
def test_shapes_and_pixel_sizes(faults, name, shape, size_nm):
    (image,) = open_images(faults / name, ImageOptions(5))
    assert image.shape == shape and image.read(0).shape == shape[1:]
    assert image.volumes[0].calibration.pixel_width_nm == (size_nm and pytest.approx(size_nm, rel=1e-4))
    assert describe(faults / name)["layers"] == str(shape[0])


def test_pixels(faults):
    for path in (faults / "../vendors/rosettasciio").glob("*.dm?"):
        assert_array_equal(open_images(path, ImageOptions(5))[0].read(0), dm.dmReader(path)["data"])
    montage, pieces = open_images(faults / "montage.mrc")[0].read(0), mrcfile.read(faults / "montage.mrc")
    assert_array_equal(montage[456:, :568], pieces[1])
    assert_array_equal(montage[:568, 456:], pieces[2])
    grey, plain = open_images(faults / "green-scale-bar.tif")[0].read(0), tifffile.imread(faults / "one.tif")
    assert np.abs(grey[:180].astype(int) - plain[:180]).max() <= 1 and 80 < grey[180, 20] < 180
    assert open_images(faults / "cremi.hdf")[0].section_thickness_nm == 50
    assert len(open_images(faults / "mixed", ImageOptions(4.6))) == 2


def test_a_real_montages_metadata(faults):
    places = piece_places(faults / "../vendors/mdocfile/montage_section", b"", 0, 0, 62)
    assert places[:2].tolist() == [[38, -65, 0], [-43, 3113, 0]]


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("catmaid-nm.csv", "stack.tif", {"units": "nm"}, [[1, 100, 200], [2, 50, 100]]),
        ("catmaid-nm.csv", "stack.tif", {}, [[1, 100, 200], [2, 50, 100]]),
        ("offset-nm.csv", "offset.zarr", {"units": "nm"}, [[0, 100, 100]]),
        ("pre-post-pair.nml", "stack.tif", {}, [[3, 100, 110]]),
        ("cremi.hdf", "cremi.hdf", {}, [[1, 100, 110]]),
        ("points.mod", "stack.tif", {}, [[3, 91, 200], [4, 131, 50]]),
        ("model2point.txt", "stack.tif", {}, [[3, 91, 200], [4, 131.5, 49.5]]),
        ("imod-signed-mask.mrc", "one.tif", {}, 2),
        ("ilastik-labels.tif", "one.tif", {"synapse_types": (1,)}, 2),
    ],
)
def test_marks(faults, name, image, options, expected):
    points = read_marks(faults / name, open_images(faults / image), MarkOptions(**options)).points
    assert (
        len(points) if expected == 2 else points[["z", "y", "x"]].round(3).to_numpy().tolist()
    ) == expected


def test_axes_that_disagree_with_the_shape(faults, refusal):
    assert "disagree" in refusal(open_images, faults / "axes-short.zarr")


def test_models_that_3dmod_wrote(faults):
    image = open_images(np.broadcast_to(np.uint8(0), (128, 128, 128)), ImageOptions(0.448))
    marks = read_marks(faults / "../vendors/imodmodel/two_contour_example.mod", image)
    assert len(marks.points) == marks.details["outline"].count() == 2
