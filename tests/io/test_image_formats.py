"""One scene in every lossless form reads back the same."""

import struct

import imagecodecs
import mrcfile
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from synapse_detect.io.describe import describe_image
from synapse_detect.io.images import open_images
from synapse_detect.io.options import ImageOptions

GIVEN_SIZE = ImageOptions(pixel_size_nm=4.6)
OME_SCALE = {"PhysicalSizeX": 0.0046, "PhysicalSizeY": 0.0046, "PhysicalSizeZ": 50, "PhysicalSizeZUnit": "nm"}


def tiff(convert=lambda scene: scene, **keywords):
    return lambda path, scene: tifffile.imwrite(path, convert(scene), **keywords)


def as_rgb(scene):
    return np.stack([scene] * 3, -1)


def write_appended(path, scene):
    for layer in scene:
        tifffile.imwrite(path, layer, append=True)


def write_mixed_codecs_and_thumbnail(path, scene):
    with tifffile.TiffWriter(path) as writer:
        for z, layer in enumerate(scene):
            writer.write(layer, compression="zlib" if z % 2 else None, metadata=None)
        writer.write(scene[0, ::8, ::8], metadata=None)


def write_pyramid(path, scene):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(scene, subifds=1, tile=(32, 32), metadata={"axes": "ZYX", **OME_SCALE})
        writer.write(scene[:, ::2, ::2], subfiletype=1, tile=(32, 32))


def write_with_libtiff(path, scene):
    first, *others = map(PIL.Image.fromarray, scene)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


def write_mrc(path, scene):
    with mrcfile.new(path, scene.astype(">i2")) as mrc:
        mrc.voxel_size = (46, 46, 500)
        mrc.set_extended_header(np.zeros(24, "V4"))


def ome_zarr(zarr_format):
    def write(path, scene):
        group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
        array = group.create_array("full", shape=(1, 1, *scene.shape), dtype="u1", chunks=(1, 1, 2, 32, 32))
        array[0, 0] = scene
        axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
        axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
        level = {"path": "full", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, 2, 2]}]}
        overall = [{"type": "scale", "scale": [1, 1, 0.05, 0.0023, 0.0023]}]
        attributes = {
            "multiscales": [{"axes": axes, "datasets": [level], "coordinateTransformations": overall}]
        }
        group.attrs.update({"ome": attributes} if zarr_format == 3 else attributes)

    return write


CALIBRATED = {
    "imagej-single-directory.tif": tiff(
        imagej=True,
        truncate=True,
        byteorder=">",
        resolution=(1 / 0.0046,) * 2,
        metadata={"axes": "ZYX", "unit": "\\u00B5m", "spacing": 0.05},
    ),
    "plain.ome.tif": tiff(metadata={"axes": "ZYX", **OME_SCALE}),
    "pyramid.ome.tif": write_pyramid,
    "volume.mrc": write_mrc,
    "version-0.4.ome.zarr": ome_zarr(2),
    "version-0.5.ome.zarr": ome_zarr(3),
}
FORMS = {
    **CALIBRATED,
    "CAPITALS.TIF": tiff(),
    "one-directory.tif": tiff(truncate=True),
    "bigtiff.tif": tiff(bigtiff=True, rowsperstrip=7, metadata=None),
    "tiles.tif": tiff(tile=(16, 32)),
    "deflate-tiles.tif": tiff(tile=(32, 16), compression="zlib", predictor=True),
    **{
        f"{codec}.tif": tiff(compression=codec, rowsperstrip=16)
        for codec in ("lzw", "packbits", "zstd", "lzma", "png", "jpeg2000")
    },
    "big-endian-16.tif": tiff(lambda scene: scene.astype("u2"), byteorder=">"),
    "big-endian-lzw.tif": tiff(lambda scene: scene.astype("i4"), byteorder=">", compression="lzw"),
    "float.tif": tiff(lambda scene: scene.astype("f4"), compression="zlib", predictor=True),
    "min-is-white.tif": tiff(lambda scene: 255 - scene, photometric="miniswhite"),
    "palette.tif": tiff(
        lambda scene: 255 - scene, colormap=np.tile(np.arange(256, dtype="u2")[::-1] * 257, (3, 1))
    ),
    "rgb.tif": tiff(as_rgb, photometric="rgb"),
    "rgba.tif": tiff(lambda scene: np.stack([scene] * 3 + [scene * 0], -1), photometric="rgb", tile=(16, 16)),
    "rgb-planar.tif": tiff(
        lambda scene: np.stack([scene] * 3, 1), photometric="rgb", planarconfig="separate"
    ),
    "rgb-planar-lzw.tif": tiff(
        lambda scene: np.stack([scene] * 3, 1), photometric="rgb", planarconfig="separate", compression="lzw"
    ),
    "appended.tif": write_appended,
    "mixed.tif": write_mixed_codecs_and_thumbnail,
    "libtiff.tif": write_with_libtiff,
    "bare.zarr": lambda path, scene: zarr.save_array(path, scene),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, scene):
    folder = tmp_path_factory.mktemp("forms")
    for name, write in FORMS.items():
        write(folder / name, scene)
    return folder


@pytest.fixture(scope="module")
def forms(folder):
    return {image.name: image for image in open_images(folder, GIVEN_SIZE)}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_scene(forms, name, scene, layers_of):
    assert_array_equal(layers_of(forms[name]), scene)
    assert forms[name].read(0).dtype.isnative


@given(st.integers(0, 4), st.slices(80), st.slices(100))
def test_any_window_equals_the_slice(forms, scene, z, rows, columns):
    rows, columns = (slice(part.start, part.stop, abs(part.step or 1)) for part in (rows, columns))
    for name, image in forms.items():
        assert_array_equal(image.read(z, rows, columns), scene[z, rows, columns], name)


@pytest.mark.parametrize("name", CALIBRATED)
def test_scale_comes_from_the_file(folder, name):
    (image,) = open_images(folder / name)
    assert (image.pixel_size_nm, image.section_thickness_nm) == (4.6, 50)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
def test_png(tmp_path, scene, mode):
    PIL.Image.fromarray(scene[0]).convert(mode).save(tmp_path / "a.png")
    assert_array_equal(open_images(tmp_path, GIVEN_SIZE)[0].read(0, slice(3, 9)), scene[0, 3:9])


def test_png_of_one_bit(tmp_path, scene):
    PIL.Image.fromarray(scene[0] > 99).save(tmp_path / "a.png")
    assert_array_equal(open_images(tmp_path, GIVEN_SIZE)[0].read(0), (scene[0] > 99) * 255)


def test_png_keeps_16_bits_in_colour(tmp_path, scene):
    deep = scene[0].astype("u2") * 200
    imagecodecs.imwrite(tmp_path / "a.png", as_rgb(deep))
    assert_array_equal(open_images(tmp_path, GIVEN_SIZE)[0].read(0), deep)


def test_jpeg_tiles_of_grey_stored_as_colour(tmp_path, scene):
    tifffile.imwrite(tmp_path / "a.tif", as_rgb(scene[0]), compression="jpeg", tile=(32, 32))
    assert_array_equal(
        open_images(tmp_path, GIVEN_SIZE)[0].read(0), tifffile.imread(tmp_path / "a.tif")[..., 0]
    )


def test_mrc_bytes_are_unsigned_where_imod_says_so(tmp_path, scene):
    mrcfile.write(tmp_path / "signed.mrc", scene.view("i1"))
    content = bytearray((tmp_path / "signed.mrc").read_bytes())
    content[152:160] = struct.pack("<ii", 1146047817, 0)
    content[208:216] = bytes(8)  # no map ID or machine stamp, as from older microscopes
    (tmp_path / "unsigned.mrc").write_bytes(content)
    signed, unsigned = open_images(tmp_path, GIVEN_SIZE)
    assert_array_equal(signed.read(1), scene[1].view("i1"))
    assert_array_equal(unsigned.read(1), scene[1])


def test_one_file_of_an_ome_set_is_read_alone(tmp_path, scene, layers_of):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(5)
    )
    for z, layer in enumerate(scene):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels DimensionOrder="XYZCT" '
            'Type="uint8" SizeX="90" SizeY="70" SizeZ="5" SizeC="1" SizeT="1" '
            'PhysicalSizeX="0.0046" PhysicalSizeZ="0.05">'
            f"{planes}</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"z{z}.ome.tif", layer, description=description, metadata=None)
    (image,) = open_images(tmp_path, ImageOptions(stack=True))
    assert_array_equal(layers_of(image), scene)
    assert (image.pixel_size_nm, image.section_thickness_nm) == (4.6, 50)


def test_describe_needs_no_pixel_size(folder):
    facts = describe_image(folder / "min-is-white.tif")
    assert (facts["layers"], facts["values"]) == ("5", "uint8, min-is-white")
    assert "--pixel-size-nm" in facts["pixel size"]
    assert describe_image(folder / "volume.mrc")["section thickness"] == "50 nm"
