"""However pixels change, a run gives the results of the new ones."""

import os
import shutil

import pytest
import zarr

from synapse_detect import ImageOptions, InputError, detect_to_folder, open_images

OPTIONS = ImageOptions(pixel_size_nm=9)


def write_in_place(path, content):
    status = path.stat()
    assert len(content) == status.st_size
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("opened_once", [False, True])
@pytest.mark.parametrize("kind", ["zarr", "linked zarr", "tiff"])
def test_pixels_of_the_same_size_and_time_are_scored_anew(
    detector, tissue, write_tiff, tmp_path, kind, opened_once
):
    before, after = tissue[0][0, :300, :300], tissue[0][0, 300:, :300]
    if kind == "tiff":
        image = file = write_tiff(tmp_path / "s.tif", before[None])
        content = write_tiff(tmp_path / "other.tif", after[None]).read_bytes()
    else:
        image, content = tmp_path / "s.zarr", after.tobytes()
        zarr.create_array(image, data=before, chunks=before.shape, compressors=None)
        file = image / "c/0/0"
    if kind == "linked zarr":
        (image / "c").symlink_to(shutil.move(image / "c", tmp_path / "chunks"))
        (image / "loop").symlink_to(image)
        (image / "dangling").symlink_to(tmp_path / "absent")
    source = open_images(image, OPTIONS) if opened_once else image

    def detect(folder, **options):
        detect_to_folder(detector, source, tmp_path / folder, image_options=OPTIONS, **options)
        return (tmp_path / folder / "detections.csv").read_bytes()

    old = detect("out")
    assert detect("out") == old
    write_in_place(file, content)
    with pytest.raises(InputError, match="changed images"):
        detect("out")
    assert old != detect("out", overwrite=True) == detect("fresh")


def test_an_array_that_is_changed_after_opening_is_scored_anew(detector, tissue, tmp_path):
    pixels = tissue[0][0, :300, :300].copy()
    images = open_images(pixels, OPTIONS)
    detect_to_folder(detector, images, tmp_path)
    pixels[:] = 0
    assert detect_to_folder(detector, images, tmp_path, overwrite=True).summary["profiles"][0] == 0


def test_a_store_is_opened_by_its_present_header(tmp_path):
    zarr.create_array(tmp_path, shape=(40, 50), dtype="u1")
    assert open_images(tmp_path, OPTIONS)[0].shape == (1, 40, 50)
    header = tmp_path / "zarr.json"
    write_in_place(header, header.read_bytes().replace(b"40", b"80"))
    assert open_images(tmp_path, OPTIONS)[0].shape == (1, 80, 50)
