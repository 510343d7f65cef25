"""Damaged files are refused in one line. A cut-off file never reads as a smaller or different one."""

import gzip
import io
import itertools
import json
import shutil
import struct
import zipfile

import h5py
import mrcfile
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from synapse_detect.errors import InputError
from synapse_detect.io.exports import EXPORTS, export_detections
from synapse_detect.io.images import open_images
from synapse_detect.io.marks import formats, read_marks
from synapse_detect.io.options import ImageOptions, MarkOptions
from tests.io import stores

GIVEN_SIZE = ImageOptions(pixel_size_nm=5)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 16, 20), np.uint8)
IMAGE_WRITERS = {
    "pages.tif": lambda path: tifffile.imwrite(path, PIXELS, metadata=None, compression="zlib"),
    "shaped.tif": lambda path: tifffile.imwrite(path, PIXELS),
    "shaped-single.tif": lambda path: tifffile.imwrite(path, PIXELS, truncate=True),
    "imagej.tif": lambda path: tifffile.imwrite(path, PIXELS, imagej=True, metadata={"axes": "ZYX"}),
    "single.tif": lambda path: tifffile.imwrite(
        path, PIXELS, imagej=True, truncate=True, metadata={"axes": "ZYX"}
    ),
    "tiles.ome.tif": lambda path: tifffile.imwrite(path, PIXELS, tile=(16, 16), metadata={"axes": "ZYX"}),
    "a.mrc": lambda path: mrcfile.write(path, PIXELS),
    "a.png": lambda path: PIL.Image.fromarray(PIXELS[0]).save(path),
    "a.mrc.gz": lambda path: path.write_bytes(gzip.compress(path.with_suffix("").read_bytes())),
    "a.h5": lambda path: stores.cremi(path, PIXELS, [50, 5, 5]),
}
MARK_TEXTS = {
    "own.csv": "image,z,y,x,label,height,width\nstack.tif,1,2.5,3,,,\nstack.tif,1,0,0,region,20,30\n",
    "fiji.csv": " ,Area,X,Y,Slice\n1,0,3.25,4,2\n2,9,13.5,14,3\n",
    "lengths.csv": "z_nm,y_nm,x_nm\n50,23,46\n",
    "points.txt": "     1     1       20.50       10.50        1.00\n     1     1  22.50  12.50  1.00\n",
    "counter.xml": "<CellCounter_Marker_File><Marker_Data><Marker_Type><Type>1</Type><Marker>"
    "<MarkerX>3</MarkerX><MarkerY>4</MarkerY><MarkerZ>2</MarkerZ></Marker></Marker_Type>"
    "</Marker_Data></CellCounter_Marker_File>",
}
MARK_NAMES = [*MARK_TEXTS, "one.roi", "state.json", "cremi.hdf", "a.xlsx"]
MARK_NAMES += [f"stack.tif{export.suffix}" for name, export in EXPORTS.items() if name != "neuroglancer"]
EDITS = st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=4)
SERIAL_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stack):
    folder = tmp_path_factory.mktemp("damaged")
    for name, write in IMAGE_WRITERS.items():
        write(folder / name)
    for name, text in MARK_TEXTS.items():
        (folder / name).write_text(text)
    for format_name in EXPORTS:
        export_detections(
            format_name, pd.DataFrame({"z": [1], "y": 2.5, "x": 3.0, "score": 1}), stack[0], folder
        )
    with zipfile.ZipFile(folder / "stack.tif.RoiSet.zip") as archive:
        (folder / "one.roi").write_bytes(archive.read(archive.namelist()[0]))
    shutil.copy(folder / "stack.tif.annotations/state.json", folder)
    pd.read_csv(folder / "own.csv").to_excel(folder / "a.xlsx")
    with h5py.File(folder / "cremi.hdf", "w") as file:
        sites = {"ids": [1], "types": ["presynaptic_site"], "locations": [[50, 9, 9]]}
        file.update({f"annotations/{name}": values for name, values in sites.items()})
    return folder


def changed_copy(path, kept_share=1.0, edits=()):
    content = bytearray(path.read_bytes())
    reach = len(content) if path.suffix in (".json", ".mod", ".dm3") else 400  # Headers come first.
    for share, value in edits:
        content[int(share * min(len(content), reach))] = value
    copy = path.with_name(f"{next(SERIAL_NUMBERS)}-{path.name}")
    copy.write_bytes(content[: int(kept_share * len(content))])
    return copy


def assert_is_one_line_about(error, path):
    assert path.name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_cut_off_image_is_refused_at_open_or_whole(folder, layers_of, caplog, name):
    whole = layers_of(open_images(folder / name, GIVEN_SIZE)[0])
    for kept_share in np.linspace(0, 0.999, 60):
        path = changed_copy(folder / name, kept_share)
        try:
            (image,) = open_images(path, GIVEN_SIZE)
            if name.endswith(".gz"):  # Its length shows only when it is unpacked.
                image.read(0)
        except InputError as error:
            assert_is_one_line_about(error, path)
        else:
            assert_array_equal(layers_of(image), whole)
    assert not caplog.records


@pytest.mark.parametrize("name", IMAGE_WRITERS)
@given(EDITS)
def test_corrupt_image_is_refused_or_keeps_its_stated_shape(folder, name, edits):
    path = changed_copy(folder / name, edits=edits)
    try:
        (image,) = open_images(path, GIVEN_SIZE)
        window = image.read(image.shape[0] - 1, slice(50), slice(50))
    except InputError as error:
        assert_is_one_line_about(error, path)
    else:
        assert window.shape == tuple(min(size, 50) for size in image.shape[1:])


@pytest.mark.parametrize("name", MARK_NAMES)
@given(st.just(1.0) | st.floats(0, 1), EDITS)
def test_corrupt_marks_are_refused_or_lie_in_the_image(folder, stack, name, kept_share, edits):
    path = changed_copy(folder / name, kept_share, edits)
    try:
        points = read_marks(path, stack, MarkOptions(units="px")).points
    except InputError as error:
        assert_is_one_line_about(error, path)
    else:
        positions = points[["z", "y", "x"]].to_numpy()
        assert ((positions >= -0.5) & (positions < stack[0].shape)).all()


def places_in(value, keys=()):
    yield keys
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*keys, key))


def with_odd_value(path, data):
    """Still JSON, so that it reaches our own code."""
    content = holder = json.loads(path.read_text())
    *keys, last = data.draw(st.sampled_from(list(places_in(content))[1:]))
    for key in keys:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from([None, -1, 0, 1e30, float("nan"), "", "../x", [], [0], {}]))
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", [name for name in stores.WRITERS if name != "cremi.hdf"])
@given(st.data())
def test_odd_headers_of_stores(folder, name, data):
    path = stores.WRITERS[name](folder / f"{next(SERIAL_NUMBERS)}-{name}", PIXELS, [50, 5, 5])
    headers = sorted(file for pattern in ("*.json", ".z*", "info") for file in path.rglob(pattern))
    with_odd_value(data.draw(st.sampled_from([file for file in headers if file.stat().st_size > 2])), data)
    try:
        (image,) = open_images(path)
        assert np.isfinite(image.offset_nm).all()
        assert image.read_for(20, 0, slice(0, 1), slice(0, 1)).shape == (1, 1)
    except InputError as error:
        assert_is_one_line_about(error, path)


@pytest.mark.parametrize("name", ["info", "state.json"])
@given(st.data())
def test_odd_annotations(folder, stack, name, data):
    path = shutil.copytree(folder / "stack.tif.annotations", folder / f"{next(SERIAL_NUMBERS)}.annotations")
    with_odd_value(path / name, data)
    try:
        points = read_marks(path if name == "info" else path / name, stack).points[["z", "y", "x"]].to_numpy()
        assert ((points >= -0.5) & (points < stack[0].shape)).all()
    except InputError as error:
        assert_is_one_line_about(error, path)


@given(st.just(1.0) | st.floats(0, 1), EDITS)
def test_corrupt_gatan_file(reference_data, folder, kept_share, edits):
    source = shutil.copyfile(
        reference_data / "formats/vendors/rosettasciio/test_STEM_image.dm3", folder / "a.dm3"
    )
    path = changed_copy(source, kept_share, edits)
    try:
        assert open_images(path, GIVEN_SIZE)[0].read(0).shape == (68, 68)
    except InputError as error:
        assert_is_one_line_about(error, path)


@pytest.mark.parametrize("keywords", [{}, {"compression": "zlib"}, {"compression": "zlib", "tile": (16, 16)}])
def test_tiff_of_absurd_size(tmp_path, refusal, keywords):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[0], metadata=None, **keywords)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for name in {"ImageWidth", "ImageLength", "RowsPerStrip"} & {tag.name for tag in tiff.pages[0].tags}:
            tiff.pages[0].tags[name].overwrite(2**20)
    assert "a.tif" in refusal(open_images, tmp_path, GIVEN_SIZE)


@pytest.mark.parametrize(
    "description",
    [
        "ImageJ=1.54\nimages=2000000000\nslices=2000000000\n",
        '<?xml version="1.0"?><OME><Image><Pixels SizeZ="2000000000"/></Image></OME>',
        '<?xml version="1.0"?><!DOCTYPE OME [<!ENTITY a "b">]><OME>&a;</OME>',
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_with_absurd_description(tmp_path, refusal, description, compression):
    tifffile.imwrite(
        tmp_path / "a.tif", PIXELS[0], description=description, metadata=None, compression=compression
    )
    assert "damaged" in refusal(open_images, tmp_path, GIVEN_SIZE)


@pytest.mark.parametrize("offset_bytes", [0, 8, 92])
def test_mrc_of_absurd_size(folder, tmp_path, refusal, offset_bytes):
    content = bytearray((folder / "a.mrc").read_bytes())
    struct.pack_into("<i", content, offset_bytes, 2**31 - 1)
    (tmp_path / "a.mrc").write_bytes(content)
    assert "header claims" in refusal(open_images, tmp_path, GIVEN_SIZE)


def test_png_of_absurd_size(tmp_path, refusal):
    with (tmp_path / "a.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, data in (b"IHDR", struct.pack(">IIBBBBB", 10**6, 10**6, 8, 0, 0, 0, 0)), (b"IDAT", b""):
            PIL.PngImagePlugin.putchunk(file, kind, data)
    assert "above the limit" in refusal(open_images, tmp_path, GIVEN_SIZE)


@pytest.mark.parametrize(("shape", "chunks"), [((2**40, 9), (9, 9)), ((2**20, 2**20), (2**20, 2**20))])
def test_zarr_of_absurd_size(tmp_path, refusal, shape, chunks):
    zarr.create_array(tmp_path / "a.zarr", shape=shape, chunks=chunks, dtype="u1")
    assert "above the limit" in refusal(open_images, tmp_path, GIVEN_SIZE)


def test_corrupt_zarr_chunk(tmp_path, refusal):
    zarr.create_array(tmp_path / "a.zarr", data=PIXELS[0])
    (tmp_path / "a.zarr/c/0/0").write_bytes(b"cut")
    assert "damaged" in refusal(open_images(tmp_path, GIVEN_SIZE)[0].read, 0)


def test_cut_off_roi(folder, stack, refusal):
    for kept_share in np.linspace(0, 0.999, 30):
        assert "cut off" in refusal(read_marks, changed_copy(folder / "one.roi", kept_share), stack)


def test_zip_bomb(tmp_path, stack, refusal, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROI_BYTES", 2**20)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.roi", bytes(2**21))
    (tmp_path / "honest.zip").write_bytes(buffer.getvalue())
    (tmp_path / "false.zip").write_bytes(
        buffer.getvalue().replace(struct.pack("<I", 2**21), struct.pack("<I", 99))
    )
    assert "above the limit" in refusal(read_marks, tmp_path / "honest.zip", stack)
    assert "CRC" in refusal(read_marks, tmp_path / "false.zip", stack)


def test_xml_entities(tmp_path, stack, refusal):
    (tmp_path / "a.nml").write_text(
        '<!DOCTYPE things [<!ENTITY a "b"><!ENTITY c "&a;&a;">]><things>&c;</things>'
    )
    assert "entities" in refusal(read_marks, tmp_path / "a.nml", stack)
