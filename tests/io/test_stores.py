"""Chunked volumes, here and on a server."""

import json
import os
import pickle
import subprocess
import sys
import time

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from synapse_detect import ImageOptions, describe, open_images
from synapse_detect.io.images import block_cache, chunked, keys
from tests.io.stores import WRITERS, binned, cloudvolume, ome, serving

PIXELS = np.random.default_rng(0).integers(1, 256, (40, 70, 300), np.uint8)
VOXEL_NM, OFFSET_NM = [40, 8, 8], [80, 240, 400]
ALL = slice(0, 70), slice(0, 300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    for name, write in WRITERS.items():
        write(folder / name, PIXELS, VOXEL_NM, OFFSET_NM)
    return folder


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setattr(keys, "RETRIES", {"max_retries": 3, "initial_delay": "2ms", "max_delay": "10ms"})
    with serving(folder) as server:
        yield server


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_here_and_on_a_server(folder, server, layers_of, name):
    for source in (folder / name, f"{server.url}/{name}"):
        (image,) = pickle.loads(pickle.dumps(open_images(source)))
        assert (image.name, image.voxel_nm) == (name, (40, 8, 8))
        assert_allclose(image.offset_nm, 0 if name == "webknossos" else OFFSET_NM)
        assert_array_equal(layers_of(image), PIXELS)
        assert describe(source)["layers"] == "40"


def test_a_folder_of_stores_lists_them_all(folder):
    assert sorted(image.name for image in open_images(folder)) == sorted(WRITERS)


@given(st.integers(0, 39), st.slices(70), st.slices(300))
def test_any_window_with_any_budget(folder, z, rows, columns):
    rows, columns = (slice(*span.indices(side)[:2]) for span, side in ((rows, 70), (columns, 300)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked, "LEAST_BRICK_PX", 50)
        patch.setattr(block_cache, "MAX_BUDGET_BYTES", 100_000)
        window = open_images(folder / "fiji.n5")[0].read(z, rows, columns)
    assert_array_equal(window, PIXELS[z, rows, columns])


def test_s3_and_gcs(server):
    """In a process of its own, whose services, credentials and metadata all lie on the test's server."""
    settings = dict.fromkeys(("AWS_ENDPOINT_URL", "TENSORSTORE_GCS_HTTP_URL"), server.url)
    settings |= dict.fromkeys(
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_AUTH_TOKEN_FOR_TESTING"), "x"
    )
    settings |= {"AWS_EC2_METADATA_DISABLED": "true", "GCE_METADATA_ROOT": server.url.removeprefix("http://")}
    program = "import sys, synapse_detect as sd\n"
    program += "print([int(image.read(35).sum()) for image in sd.open_images(sys.argv[1:])])"
    addresses = ["s3://bucket/ome.zarr", "s3://bucket/cremi.hdf", "precomputed://gs://bucket/precomputed/"]
    done = subprocess.run(
        [sys.executable, "-c", program, *addresses], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.stdout.strip() == str([int(PIXELS[35].sum())] * 3), done.stderr


def test_each_chunk_is_fetched_once(server, layers_of):
    layers_of(open_images(f"{server.url}/ome.zarr")[0])
    fetches = [count for key, count in server.asked.items() if "/c/" in key]
    assert fetches == [1] * (2 * 3 * 10)


@pytest.mark.parametrize("fault", [503, 500, 429, "cut", "slow"])
def test_a_failed_read_is_tried_again(server, fault):
    def first_two_fail(key, attempt):
        if key.endswith("c/0/1/1") and attempt <= 2:
            return time.sleep(0.3) if fault == "slow" else fault
        return None

    server.fault = first_two_fail
    assert_array_equal(open_images(f"{server.url}/ome.zarr")[0].read(0), PIXELS[0])


@pytest.mark.parametrize("fault", [503, 403, "cut"])
@pytest.mark.parametrize("name", ["ome.zarr", "precomputed-shards", "cremi.hdf"])
def test_a_read_that_keeps_failing_is_reported_and_never_blank(server, refusal, name, fault):
    (image,) = open_images(address := f"{server.url}/{name}")
    server.fault = lambda key, attempt: fault
    assert refusal(image.read, 0).startswith(f"{address}: could not be fetched")
    server.fault = lambda key, attempt: None
    assert_array_equal(open_images(image)[0].read(0), PIXELS[0])


def test_absent_chunks_are_counted(server):
    server.fault = lambda key, attempt: 404 if key.endswith("c/0/0/1") else None
    (image,) = open_images(f"{server.url}/ome.zarr")
    assert not image.read(3)[:32, 32:64].any()
    assert image.absent_share(0, 3, *ALL) == pytest.approx(32 * 32 / (70 * 300))
    image.read(33)
    assert image.absent_share(0, 33, *ALL) == 0


def test_addresses_that_lead_nowhere(server, refusal):
    assert "holds no Zarr" in refusal(open_images, f"{server.url}/nothing")
    assert "not on the server" in refusal(open_images, f"{server.url}/nothing.h5")
    assert "download it" in refusal(open_images, f"{server.url}/a.tif")
    for address in (server.url.replace("//", "//me:secret@") + "/ome.zarr", f"{server.url}/a?key=secret"):
        assert "password" in (said := refusal(open_images, address)) and "secret" not in said


def test_a_damaged_chunk_is_no_absent_one(tmp_path, refusal):
    path = ome(tmp_path / "a.zarr", PIXELS, VOXEL_NM)
    (path / "0/c/0/0/0").write_bytes(b"")
    assert "cut off or damaged" in refusal(open_images(path)[0].read, 0)


def test_chunks_that_cloudvolume_gzipped(tmp_path, layers_of, refusal):
    path = cloudvolume(tmp_path / "v", PIXELS, VOXEL_NM, OFFSET_NM)
    assert_array_equal(layers_of(open_images(path)[0]), PIXELS)
    (path / "full/50-82_30-62_2-34.gz").write_bytes(b"cut")
    assert "damaged" in refusal(open_images(path)[0].read, 0)


def test_a_pyramid_whose_arrays_state_their_own_grid(tmp_path):
    group = zarr.create_group(
        tmp_path / "a.zarr", attributes={"multiscales": [{"datasets": [{"path": "s0"}]}]}
    )
    group.create_array("s0", data=PIXELS, attributes={"resolution": VOXEL_NM})
    for path in (tmp_path / "a.zarr", tmp_path / "a.zarr/s0"):
        assert open_images(path)[0].voxel_nm == (40, 8, 8)


def test_codecs_that_only_zarr_knows(tmp_path):
    codecs = {"compressors": numcodecs.LZMA(), "filters": numcodecs.Delta("u1")}
    zarr.create_array(tmp_path / "a.zarr", data=PIXELS[:2], chunks=(2, 35, 300), zarr_format=2, **codecs)
    (tmp_path / "a.zarr/0.1.0").unlink()
    (image,) = open_images(tmp_path / "a.zarr", ImageOptions(8))
    assert_array_equal(image.read(1)[:35], PIXELS[1, :35])
    assert image.absent_share(0, 1, *ALL) == 0.5


@pytest.mark.parametrize(("wanted_nm", "factor"), [(4, 1), (9, 2), (15, 4), (100, 4)])
def test_the_coarsest_level_that_serves(tmp_path, wanted_nm, factor):
    path = ome(tmp_path / "a.zarr", PIXELS[:2], [40, 4, 4], factors=(1, 2, 4))
    (image,) = open_images(path)
    assert image.shape == (2, 70, 300) and image.binning(wanted_nm) == factor
    window = image.read_for(wanted_nm, 1, slice(8, 48), slice(20, 300))
    assert_array_equal(window, binned(PIXELS[1:2, 8:48, 20:], factor)[0])
    assert open_images(path, ImageOptions(level=0))[0].binning(wanted_nm) == 1


def test_datasets_of_hdf5(tmp_path, refusal):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["one"], file["group/two"] = PIXELS[:6], PIXELS[6:12].T
        file["one"].attrs["element_size_um"] = [0.04, 0.008, 0.008]
        file["group/two"].attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "xyz"]})
    assert "--dataset, such as group/two, one" in refusal(open_images, path)
    assert open_images(path, ImageOptions(dataset="/one"))[0].voxel_nm == (40, 8, 8)
    assert_array_equal(open_images(path / "group/two", ImageOptions(8))[0].read(2), PIXELS[8])
    with h5py.File(path, "w") as file:
        file["exported_data"] = PIXELS[..., None]
    assert open_images(path, ImageOptions(8))[0].shape == PIXELS.shape


def test_limits(tmp_path, refusal):
    zarr.create_array(tmp_path / "a.zarr", shape=(2048,) * 3, chunks=(2048,) * 3, dtype="u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (9, 9, 2**23), "u1", chunks=(1, 9, 99))
    for name in ("a.zarr", "a.h5"):
        assert "above the limit" in refusal(open_images, tmp_path / name, ImageOptions(8))


def test_boxes(folder, refusal):
    (image,) = open_images(folder / "precomputed", ImageOptions(box="[30:, 5:60, :999]"))
    assert (image.corner, image.shape, image.whole.shape) == ((30, 5, 0), (10, 55, 300), PIXELS.shape)
    assert_array_equal(image.read(4, slice(2, 9)), PIXELS[34, 7:14])
    assert "lies outside" in refusal(open_images, folder / "precomputed", ImageOptions(box="40:50,:,:"))
    for text in ("1:2", "1-2,3-4,5-6", "-1:2,:,:", "1:2:3,:,:"):
        assert "Z0:Z1,Y0:Y1,X0:X1" in refusal(lambda text: ImageOptions(box=text), text)
