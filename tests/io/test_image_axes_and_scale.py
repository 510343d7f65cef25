import mrcfile
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from synapse_detect.io.describe import describe_image
from synapse_detect.io.images import open_images
from synapse_detect.io.options import ImageOptions, MarkOptions


@pytest.mark.parametrize("axes", ["TYX", "CYX"])
def test_time_and_channels_are_depth_only_on_request(tmp_path, scene, write_imagej, refusal, layers_of, axes):
    path = write_imagej(tmp_path / "a.tif", scene, axes)
    assert "--axes ZYX" in refusal(open_images, path)
    assert "--axes ZYX" in describe_image(path)["layers"]
    assert_array_equal(layers_of(open_images(path, ImageOptions(axes="zyx"))[0]), scene)


def test_channel_is_picked(tmp_path, scene, write_imagej, refusal, layers_of):
    path = write_imagej(tmp_path / "a.tif", np.stack([scene // 2, scene], 1), "ZCYX")
    assert "--channel 0 to 1" in refusal(open_images, path)
    assert "--channel 0 to 1" in refusal(open_images, path, ImageOptions(channel=2))
    assert_array_equal(layers_of(open_images(path, ImageOptions(channel=1))[0]), scene)


def test_three_layers_saved_as_rgb(tmp_path, scene, refusal, layers_of):
    tifffile.imwrite(tmp_path / "a.tif", scene[:3], photometric="rgb", planarconfig="separate")
    assert "--axes ZYX" in refusal(open_images, tmp_path, ImageOptions(5))
    assert_array_equal(layers_of(open_images(tmp_path, ImageOptions(5, axes="ZYX"))[0]), scene[:3])


def test_colour_in_a_later_layer_is_refused_when_read(tmp_path, scene, refusal):
    rgb = np.stack([scene] * 3, -1)
    rgb[1, :40] = (255, 0, 0)
    tifffile.imwrite(tmp_path / "a.tif", rgb)
    assert "--channel" in refusal(open_images(tmp_path, ImageOptions(5))[0].read, 1)
    assert_array_equal(open_images(tmp_path, ImageOptions(5, channel=1))[0].read(1), rgb[1, ..., 1])


def test_unnamed_axes_must_be_named(tmp_path, scene, refusal, layers_of):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([scene // 2, scene]))
    assert "--axes" in refusal(open_images, tmp_path, ImageOptions(5))
    assert "a letter for each" in refusal(open_images, tmp_path, ImageOptions(5, axes="ZYX"))
    assert "keep Y and X" in refusal(open_images, tmp_path, ImageOptions(5, axes="YXCZ"))
    assert_array_equal(layers_of(open_images(tmp_path, ImageOptions(5, axes="CZYX", channel=1))[0]), scene)


def test_array_in_any_axis_order(scene, layers_of):
    assert_array_equal(layers_of(open_images(scene.T, ImageOptions(5, axes="XYZ"))[0]), scene)


def test_separate_images_in_one_file_need_series(tmp_path, scene, refusal):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for layer, size_um in zip(scene, (0.004, 0.008), strict=False):
            writer.write(layer, metadata={"PhysicalSizeX": size_um})
    assert "--series 0 to 1" in refusal(open_images, tmp_path)
    (image,) = open_images(tmp_path, ImageOptions(series=1))
    assert image.pixel_size_nm == 8
    assert_array_equal(image.read(0), scene[1])


@pytest.mark.parametrize(
    "keywords",
    [
        {"resolution": (2e6, 2e6), "resolutionunit": "centimeter"},
        {"resolution": (5.08e6, 5.08e6), "resolutionunit": "inch"},
        {"imagej": True, "resolution": (200, 200), "metadata": {"unit": "microns"}},
        {"imagej": True, "resolution": (0.02, 0.02), "metadata": {"unit": "\\u00C5"}},
        {"extratags": [(34682, "s", 0, "[Scan]\r\nPixelWidth=5e-009\r\nPixelHeight=5e-009\r\n", True)]},
        {"extratags": [(34118, "s", 0, "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 5.000 nm\r\n", True)]},
    ],
)
def test_pixel_size_in_any_unit(tmp_path, scene, keywords):
    tifffile.imwrite(tmp_path / "a.tif", scene[0], **keywords)
    assert open_images(tmp_path)[0].pixel_size_nm == 5


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "no pixel size"),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, "implausible"),
        ({"imagej": True, "resolution": (0.2, 0.2), "metadata": {"unit": "pixel"}}, "no pixel size"),
        ({"imagej": True, "resolution": (0.2, 0.1), "metadata": {"unit": "nm"}}, "not square"),
    ],
)
def test_unusable_pixel_size_names_the_option(tmp_path, scene, refusal, keywords, cause):
    tifffile.imwrite(tmp_path / "a.tif", scene[0], **keywords)
    message = refusal(open_images, tmp_path)
    assert cause in message and "--pixel-size-nm" in message
    assert open_images(tmp_path, ImageOptions(7))[0].pixel_size_nm == 7


@pytest.mark.parametrize("metadata", [{}, {"spacing": 1.0}])
def test_default_spacing_is_no_thickness(tmp_path, scene, write_imagej, metadata):
    path = write_imagej(tmp_path / "a.tif", scene, **metadata)
    assert open_images(path)[0].section_thickness_nm is None
    assert open_images(path, ImageOptions(section_thickness_nm=40))[0].section_thickness_nm == 40


def test_mrc_defaults_are_no_scale(tmp_path, scene, refusal):
    with mrcfile.new(tmp_path / "images.mrc", scene) as mrc:
        mrc.set_image_stack()
        mrc.voxel_size = 46
    mrcfile.write(tmp_path / "unset.mrc", scene, voxel_size=1)
    assert open_images(tmp_path / "images.mrc")[0].section_thickness_nm is None
    assert "--pixel-size-nm" in refusal(open_images, tmp_path / "unset.mrc")


@pytest.mark.parametrize(
    ("make", "flag"),
    [
        (lambda: ImageOptions(pixel_size_nm=float("nan")), "--pixel-size-nm"),
        (lambda: ImageOptions(section_thickness_nm=0), "--section-thickness-nm"),
        (lambda: ImageOptions(axes="ZZX"), "--axes"),
        (lambda: ImageOptions(channel=-1), "--channel"),
        (lambda: MarkOptions(units="feet"), "--mark-units"),
        (lambda: MarkOptions(synapse_types=(1,), background_types=(1,)), "--background-type"),
    ],
)
def test_bad_options_name_their_flag(refusal, make, flag):
    assert flag in refusal(make)
