"""Montages, bytes without a sign, JPEG, gzip, coloured labels, and what a folder passes over."""

import gzip

import mrcfile
import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from synapse_detect import ImageOptions, open_images

GIVEN = ImageOptions(5)
_NOISE = gaussian_filter(np.random.default_rng(0).normal(size=(2, 100, 160)), (0, 2, 2))
SMOOTH = (128 + 35 * _NOISE / _NOISE.std()).clip(0, 255).astype(np.uint8)
PLACES = [(x, y, z) for z in (1, 0) for x in (0, 45, 90) for y in (40, 0)]


def write_pieces(path, in_header):
    with mrcfile.new(path) as file:
        file.set_data(np.stack([SMOOTH[z, y : y + 60, x : x + 70] for x, y, z in PLACES]).astype(np.uint16))
        file.voxel_size = 50
        if in_header:
            file.set_extended_header(np.array([(0, *place) for place in PLACES], "<u2").view("V1").ravel())
    with path.open("rb+") as file:
        file.seek(128)
        file.write(np.array([8, 3] if in_header else [0, 0], "<u2").tobytes())
    return path


def test_a_montage_is_put_together(tmp_path, layers_of, refusal):
    (image,) = open_images(write_pieces(tmp_path / "a.mrc", in_header=True))
    assert_array_equal(layers_of(image), SMOOTH)
    assert_array_equal(image.read(1, slice(33, 71), slice(50, 120)), SMOOTH[1, 33:71, 50:120])
    assert image.section_thickness_nm is None
    entries = [
        f"[ZValue = {n}]\nPieceCoordinates = {2 * x} {y} {z}\nAlignedPieceCoords = {x - 7} {y + 3} {z}\n\n"
        for n, (x, y, z) in enumerate(PLACES)
    ]
    path, mdoc = write_pieces(tmp_path / "b.mrc", in_header=False), tmp_path / "b.mrc.mdoc"
    mdoc.write_text("PixelSpacing = 50\nMontage = 1\n\n" + "".join(entries))
    assert_array_equal(layers_of(open_images(path)[0]), SMOOTH)
    mdoc.write_text("Montage = 1\n\n" + "".join(entries[:-1]))
    assert "lists 11 pieces" in refusal(open_images, path)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("suffix", [".mrc", ".MRC.gz"])
def test_bytes_without_a_flag_are_read_so_that_the_greys_run_on(tmp_path, layers_of, dtype, suffix):
    pixels = SMOOTH if dtype == np.uint8 else (SMOOTH ^ 128).view(np.int8)
    mrcfile.write(tmp_path / "stored", pixels.view(np.int8))
    content = (tmp_path / "stored").read_bytes()
    (path := tmp_path / f"a{suffix}").write_bytes(gzip.compress(content) if "gz" in suffix else content)
    assert_array_equal(layers_of(open_images(path, GIVEN)[0]), pixels, strict=True)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.JPG"])
def test_a_coloured_bar_is_painted_over(tmp_path, name):
    rgb = np.dstack([SMOOTH[0]] * 3)
    rgb[88:96, 8:48] = 0, 255, 0
    PIL.Image.fromarray(rgb).save(tmp_path / name, quality=98, subsampling=0) if "JPG" in name else (
        PIL.Image.fromarray(rgb).save(tmp_path / name)
    )
    grey = open_images(tmp_path / name, GIVEN)[0].read(0).astype(int)
    assert_allclose(grey[:88], SMOOTH[0, :88], atol=4 * ("JPG" in name))
    assert_allclose(grey[88:96, 8:48], np.median(SMOOTH[0]), atol=8)


def test_a_folder_names_what_it_passes_over(tmp_path, caplog):
    for name in ("s1.tif", "s1.jpg", "s2.jpeg", "s3.bmp"):
        PIL.Image.fromarray(SMOOTH[0]).save(tmp_path / name)
    (tmp_path / "marks.csv").touch()
    (tmp_path / "more").mkdir()
    assert [image.name for image in open_images(tmp_path, GIVEN)] == ["s1.tif", "s2.jpeg"]
    assert all(name in caplog.text for name in ("s1.jpg", "s3.bmp", "more/")) and "marks" not in caplog.text


@pytest.mark.parametrize(
    "tags",
    [
        {"description": "AMT Camera System\rXpixCal=0,25\rYpixCal=0,25\rUnit=nm\r##fv3"},
        {"extratags": [(51023, "s", 0, "<Fibics><Scan><Ux>0.0024</Ux><Uy>-0.0032</Uy></Scan></Fibics>")]},
        {"extratags": [(51023, "s", 0, '<Fibics><Scan><FOV_X units="um">0.64</FOV_X></Scan></Fibics>')]},
        {"extratags": [(65003, "s", 0, "nm"), (65009, "d", 1, 4.0)]},
    ],
)
def test_makers_pixel_sizes_win_over_a_screens(tmp_path, tags):
    tifffile.imwrite(tmp_path / "a.tif", SMOOTH[0], resolution=(72, 72), metadata=None, **tags)
    assert open_images(tmp_path / "a.tif")[0].pixel_size_nm == 4


def test_a_preview_in_colour_needs_no_option(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(np.dstack([SMOOTH[1, :80]] * 3), metadata=None)
        writer.write(SMOOTH[0], metadata=None)
    assert_array_equal(open_images(tmp_path, GIVEN)[0].read(0), SMOOTH[0])
