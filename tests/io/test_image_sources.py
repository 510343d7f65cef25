import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import zarr
from numpy.testing import assert_array_equal

from synapse_detect.io.images import block_cache, open_images
from synapse_detect.io.images.tiff import TiffPlanes
from synapse_detect.io.options import ImageOptions

GIVEN_SIZE = ImageOptions(pixel_size_nm=5)


def names(images):
    return [image.name for image in images]


def test_folders_sort_naturally_and_skip_hidden_files(tmp_path, scene, write_imagej):
    for name in ("s10.tif", "s2.TIF", "S3.tiff"):
        write_imagej(tmp_path / name, scene[0])
    for name in ("._s2.TIF", "notes.txt"):
        (tmp_path / name).write_text("no image")
    assert names(open_images([tmp_path, tmp_path / "s10.tif"])) == ["s2.TIF", "S3.tiff", "s10.tif"]


def test_shared_names_get_just_enough_folders(tmp_path, scene, write_imagej):
    paths = [
        write_imagej(tmp_path / name, scene[0]) for name in ("a/r/1.tif", "b/r/1.tif", "b/s/1.tif", "b/2.tif")
    ]
    assert names(open_images(paths)) == ["a/r/1.tif", "b/r/1.tif", "s/1.tif", "2.tif"]
    opened_apart = open_images(paths[0]) + open_images(paths[2])
    assert names(open_images(opened_apart)) == ["r/1.tif", "s/1.tif"]
    assert names(opened_apart) == ["1.tif", "1.tif"]


def test_stack_of_files(tmp_path, scene, write_imagej, layers_of, refusal):
    paths = [write_imagej(tmp_path / "series" / f"{8 + z}.tif", layer) for z, layer in enumerate(scene)]
    for sources in (tmp_path / "series", sorted(paths)):
        (image,) = open_images(sources, ImageOptions(stack=True))
        assert_array_equal(layers_of(image), scene)
        assert (image.name, image.locate(2), image.paths) == ("series", ("10.tif", 0), tuple(paths))
    write_imagej(paths[3], scene[0, 1:])
    assert "11.tif" in refusal(open_images, paths, ImageOptions(stack=True))


def test_a_batch_goes_on_after_bad_files(tmp_path, scene, write_imagej):
    good = write_imagej(tmp_path / "a" / "1.tif", scene)
    (tmp_path / "empty").mkdir()
    errors = []
    images = open_images([tmp_path / "b" / "1.tif", good, tmp_path / "empty"], on_error=errors.append)
    assert names(images) == ["a/1.tif"]
    assert ["No such file" in str(errors[0]), "holds no TIFF" in str(errors[1])] == [True, True]


def test_arrays_and_tensors(scene, device, layers_of):
    tensor = torch.tensor(scene, device=device, dtype=torch.bfloat16, requires_grad=True)
    images = open_images([scene, tensor], GIVEN_SIZE) + open_images({"named": scene}, GIVEN_SIZE)
    assert names(images) == ["0", "1", "named"]
    for image in images:
        assert_array_equal(layers_of(image), scene)
        assert (image.paths, image.locate(3)) == ((), (image.name, 3))


@pytest.mark.parametrize("source", [np.zeros(5), np.zeros((0, 9)), np.zeros((9, 9), complex), 3, []])
def test_what_is_no_image_is_refused(refusal, source):
    assert "give" in refusal(open_images, source, GIVEN_SIZE)


def test_pickles_without_pixels(stack, scene):
    pickled = pickle.dumps(stack[0])
    assert len(pickled) < 2000
    assert_array_equal(pickle.loads(pickled).read(4), scene[4])


def test_fingerprint_follows_file_and_options(tmp_path, scene, write_imagej, refusal):
    path = write_imagej(tmp_path / "a.tif", scene)
    (before,) = open_images(path)
    assert (
        before.fingerprint == open_images(path)[0].fingerprint != open_images(path, GIVEN_SIZE)[0].fingerprint
    )
    fingerprint = before.fingerprint
    write_imagej(path, scene[::-1])
    os.utime(path, (1, 1))
    assert open_images(path)[0].fingerprint != fingerprint
    assert "changed" in refusal(before.read, 0)
    assert (
        len({open_images(array, GIVEN_SIZE)[0].fingerprint for array in (scene, scene.copy(), scene[::-1])})
        == 2
    )


def test_fingerprint_follows_a_zarr_chunk(tmp_path, scene):
    array = zarr.create_array(tmp_path / "a.zarr", data=scene, chunks=(1, 70, 90))
    os.utime(tmp_path / "a.zarr/c/2/0", (1, 1))
    before = open_images(tmp_path, GIVEN_SIZE)[0].fingerprint
    array[2] = 1
    assert open_images(tmp_path, GIVEN_SIZE)[0].fingerprint != before


def test_threads_share_an_image(tmp_path, scene):
    tifffile.imwrite(tmp_path / "a.tif", scene, compression="lzw", rowsperstrip=8)
    (image,) = open_images(tmp_path, GIVEN_SIZE)
    windows = [
        (z, slice(start, start + 20), slice(start, start + 30)) for z in range(5) for start in range(50)
    ]
    with ThreadPoolExecutor(4) as pool:
        for window, pixels in zip(windows, pool.map(lambda w: image.read(*w), windows), strict=True):
            assert_array_equal(pixels, scene[window])


@pytest.mark.skipif(sys.platform != "linux", reason="counts the entries of /proc")
def test_no_file_stays_open(tmp_path, scene, write_imagej):
    for number in range(80):
        write_imagej(tmp_path / f"{number}.tif", scene[0])
    before = len(list(Path("/proc/self/fd").iterdir()))
    windows = [image.read(0) for image in open_images(tmp_path)]
    assert len(windows) == 80 and len(list(Path("/proc/self/fd").iterdir())) <= before


@pytest.mark.parametrize(
    ("keywords", "blocks"),
    [
        ({}, 0),
        ({"tile": (64, 64), "compression": "zstd"}, 32 * 32),
        ({"rowsperstrip": 16, "compression": "zstd"}, 128),
    ],
)
def test_reading_through_decodes_each_block_once_in_little_memory(tmp_path, monkeypatch, keywords, blocks):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2048, 2048), "u2"), **keywords)
    monkeypatch.setattr(block_cache, "MIN_BUDGET_BYTES", 0)
    decoded, read_block = [], TiffPlanes._read_block
    monkeypatch.setattr(TiffPlanes, "_read_block", lambda *a: decoded.append(a[2]) or read_block(*a))
    (image,) = open_images(tmp_path, GIVEN_SIZE)
    spans = [slice(start, start + 128) for start in range(0, 2048, 128)]
    tracemalloc.start()
    total = sum(int(image.read(0, rows, columns).sum()) for rows in spans for columns in spans)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, len(decoded)) == (2048**2, blocks)
    assert peak_bytes < 3 * 2**20  # the image has 8 MiB


def test_heavy_libraries_load_only_on_demand():
    code = (
        "import sys, synapse_detect.io.options; print('numpy' in sys.modules);"
        "import synapse_detect.io.images;"
        "heavy = {'torch', 'pandas', 'zarr', 'mrcfile', 'roifile', 'skimage', 'tifffile', 'PIL'};"
        "heavy |= {'h5py', 'tensorstore'};"
        "print(heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "set()"]
