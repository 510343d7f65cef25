"""A source names a dataset and a resolution level."""

import pickle

import mrcfile
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal

from synapse_detect.io.describe import describe_image
from synapse_detect.io.images import open_images
from synapse_detect.io.options import ImageOptions

FACTORS = (1, 2, 4)  # The last divides neither side of the scene.
OME_SCALE = {"PhysicalSizeX": 0.005, "PhysicalSizeY": 0.005, "PhysicalSizeZ": 0.05}
TAGS = {"resolution": (2e6, 2e6), "resolutionunit": "centimeter", "photometric": "minisblack"}


def write_levels(writer, pixels, metadata, subifds=True, **keywords):
    """The resolution tags of the coarser levels are wrong, as many writers leave them."""
    writer.write(pixels, subifds=2 if subifds else None, metadata=metadata, **TAGS, **keywords)
    for factor in FACTORS[1:]:
        level = pixels[..., ::factor, ::factor]
        writer.write(level, subfiletype=1, metadata=None if metadata is None else {}, **TAGS, **keywords)


def tiff(metadata, **keywords):
    def write(path, scene):
        with tifffile.TiffWriter(path) as writer:
            write_levels(writer, scene, metadata, **keywords)

    return write


def write_layer_by_layer(path, scene):
    with tifffile.TiffWriter(path) as writer:
        for layer in scene:
            write_levels(writer, layer, {})


def add_multiscale(group, scene):
    datasets = []
    for factor in FACTORS:
        add_array(group, f"s{factor}", scene[:, ::factor, ::factor])
        scale = {"type": "scale", "scale": [50, 5 * factor, 5 * factor]}
        datasets.append({"path": f"s{factor}", "coordinateTransformations": [scale]})
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    attributes = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update({"ome": attributes} if group.metadata.zarr_format == 3 else attributes)


def add_array(group, name, pixels):
    group.create_array(name, shape=pixels.shape, dtype=pixels.dtype)[:] = pixels


PYRAMIDS = {
    "tiles.ome.tif": tiff({"axes": "ZYX", **OME_SCALE}, tile=(16, 16), compression="zlib"),
    "raw.ome.tif": tiff({"axes": "ZYX", **OME_SCALE}),
    "subifds.tif": tiff(None),
    "pages.tif": tiff(None, subifds=False),
    "shaped.tif": tiff({}, subifds=False),
    "layer-by-layer.tif": write_layer_by_layer,
    "2.zarr": lambda path, scene: add_multiscale(zarr.open_group(path, mode="w", zarr_format=2), scene),
    "3.zarr": lambda path, scene: add_multiscale(zarr.open_group(path, mode="w", zarr_format=3), scene),
}


@pytest.mark.parametrize("name", PYRAMIDS)
def test_each_level_has_its_pixels_and_their_size(tmp_path, scene, layers_of, refusal, name):
    PYRAMIDS[name](path := tmp_path / name, scene)
    for level, factor in enumerate(FACTORS):
        (image,) = open_images(path, ImageOptions(level=level))
        assert_array_equal(layers_of(pickle.loads(pickle.dumps(image))), scene[:, ::factor, ::factor])
        assert image.pixel_size_nm == 5 * factor
        assert image.section_thickness_nm == (50 if "ome" in name or "zarr" in name else None)
    assert open_images(path)[0].fingerprint != image.fingerprint
    assert describe_image(path, ImageOptions(level=1))["level"] == "1, of 0 to 2"
    assert "--level 0 to 2" in refusal(open_images, path, ImageOptions(level=3))


def test_a_level_that_is_no_whole_fraction(tmp_path, scene):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(scene[0, :60], subifds=1, metadata=OME_SCALE)
        writer.write(scene[0, :40, :60], subfiletype=1)
    assert open_images(tmp_path, ImageOptions(level=1))[0].pixel_size_nm == 7.5


@pytest.fixture(params=[2, 3])
def store(request, tmp_path, scene):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=request.param)
    volumes = group.create_group("volumes")
    add_multiscale(volumes.create_group("raw"), scene)
    add_array(volumes, "bare", 255 - scene)
    others = group.create_group("others")
    for name in ("one", "two"):
        add_array(others, name, scene)
    return tmp_path / "a.zarr"


def test_a_dataset_is_an_image_or_an_array_within_a_group(store, scene, layers_of):
    (image,) = open_images(store, ImageOptions(dataset="/volumes/raw/", level=1))
    assert (image.name, image.pixel_size_nm) == ("a.zarr", 10)
    assert_array_equal(layers_of(image), scene[:, ::2, ::2])
    assert_array_equal(layers_of(open_images(store, ImageOptions(5, dataset="volumes/bare"))[0]), 255 - scene)


@pytest.mark.parametrize(
    ("dataset", "level", "message"),
    [
        ("others", None, "such as others/one, others/two"),
        ("volumes/rae", None, "no dataset 'volumes/rae'; choose one with --dataset, such as volumes/bare"),
        ("../a.zarr", None, "no dataset"),
        ("volumes/bare/0", None, "no dataset"),
        ("volumes/bare", 1, "leave out --level"),
        ("volumes/raw", -1, "--level"),
    ],
)
def test_a_wrong_choice_in_a_group_names_the_right_ones(store, refusal, dataset, level, message):
    assert message in refusal(lambda: open_images(store, ImageOptions(5, dataset=dataset, level=level)))


def test_formats_without_datasets_or_levels_refuse_them(tmp_path, scene, refusal):
    tifffile.imwrite(tmp_path / "a.tif", scene)
    mrcfile.write(tmp_path / "a.mrc", scene)
    PIL.Image.fromarray(scene[0]).save(tmp_path / "a.png")
    for source in (*tmp_path.iterdir(), scene):
        assert "leave out" in refusal(open_images, source, ImageOptions(5, dataset="raw"))
        assert "leave out" in refusal(open_images, source, ImageOptions(5, level=1))
        assert_array_equal(open_images(source, ImageOptions(5, level=0))[0].read(0), scene[0])


@pytest.mark.parametrize(("axes", "leading"), [({}, (1, 1)), ({"axes": ["z", "y", "x"]}, ())])
def test_ome_zarr_before_0_4_has_levels_but_no_scale(tmp_path, scene, layers_of, refusal, axes, leading):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    for name, pixels in (("0", scene), ("1", scene[:, ::2, ::2])):
        add_array(group, name, np.reshape(pixels, leading + pixels.shape))
    group.attrs["multiscales"] = [{**axes, "datasets": [{"path": "0"}, {"path": "1"}]}]
    assert "--pixel-size-nm" in refusal(open_images, tmp_path, ImageOptions(level=1))
    assert_array_equal(layers_of(open_images(tmp_path, ImageOptions(10, level=1))[0]), scene[:, ::2, ::2])
