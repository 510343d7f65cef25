"""The sources of --within and --exclude, as the pixels that they select."""

import pickle

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
import torch
import zarr
from matplotlib.path import Path as Polygon
from numpy.testing import assert_array_equal
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi, roiread, roiwrite

from synapse_detect import ImageOptions, open_images, read_marks
from synapse_detect.io.areas import masks, with_areas
from tests.io.test_data_bars import fei

BOX = np.zeros((70, 90), bool)
BOX[10:30, 20:60] = True
SHAPES = "index,shape-type,vertex-index,axis-0,axis-1"
REGIONS = "image,z,y,x,label,height,width\n"


def selected(images, source, number=0):
    image = pickle.loads(pickle.dumps(with_areas(images, source, None)[number]))
    layers, height, width = image.shape
    return np.stack([image.area.read_within(z, range(height), range(width)) for z in range(layers)])


def roi(kind=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=kind, **{"top": 10, "left": 20, "bottom": 30, "right": 60} | fields)


def outline(xy, kind=ROI_TYPE.POLYGON):
    drawn = ImagejRoi.frompoints(np.array(xy, float), name="drawn")
    drawn.roitype = kind
    return drawn


def composite(*path):
    return roi(shape_roi_size=len(path), multi_coordinates=np.array(path, np.float32))


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif not isinstance(content, np.ndarray):
            roiwrite(path, content)
        elif path.suffix == ".png":
            PIL.Image.fromarray(content).save(path)
        elif path.suffix == ".zarr":
            zarr.create_array(path, data=content, chunks=(16, 16))
        else:
            tifffile.imwrite(path, content)
        return path

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.png", BOX),
        ("m.png", (BOX[..., None] * (0, 200, 0)).astype(np.uint8)),
        ("m.tif", np.where(BOX, 0.25, np.nan)),
        ("m.tif", BOX[::10, ::10].astype(np.uint16)),
        ("m.tif", BOX.repeat(3, 0).repeat(3, 1)),
        ("m.tif", np.stack([BOX] * 5).astype(np.uint8)),
        ("m.tif", np.where(BOX, 127, -128).astype(np.int8)),
        ("m.zarr", BOX.astype(np.uint8)),
        ("a.roi", roi()),
        ("RoiSet.zip", [roi(right=45, name="a"), roi(left=40, name="b"), outline([(5, 5)], ROI_TYPE.POINT)]),
        ("a.roi", outline([(20, 10), (60, 10), (60, 30), (20, 30)], ROI_TYPE.FREEHAND)),
        ("a.csv", f"{REGIONS}stack.tif,,10,20,region,20,40\nstack.tif,0,5,5,synapse,,\n"),
        (
            "a.csv",
            f"{SHAPES}\n0,polygon,0,9.5,19.5\n0,polygon,2,29.5,59.5\n0,polygon,1,9.5,59.5\n0,polygon,3,29.5,19.5",
        ),
    ],
)
def test_every_format_gives_the_same_box_in_all_layers(stack, saved, monkeypatch, name, content):
    monkeypatch.setattr(masks, "READ_PIXELS", 1000)
    assert_array_equal(selected(stack, saved(name, content)), [BOX] * 5)


def test_arrays_tensors_tables_and_their_unions(stack):
    table = pd.DataFrame([{"y": 10, "x": 20, "label": "region", "height": 20, "width": 40}])
    for source in (BOX, torch.tensor(BOX), {"stack.tif": BOX}, table, [BOX & (np.arange(90) < 30), table]):
        assert_array_equal(selected(stack, source), [BOX] * 5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.roi", roi(position=3)),
        ("a.roi", roi(name="0003-0020-0040")),
        ("a.csv", f"{REGIONS},2,10,20,region,20,40\n"),
        (
            "a.csv",
            f"{SHAPES},axis-2\n"
            + "".join(
                f"0,rectangle,{n},2,{y},{x}\n"
                for n, (y, x) in enumerate([(9.5, 19.5), (9.5, 59.5), (29.5, 59.5), (29.5, 19.5)])
            ),
        ),
        ("m.tif", BOX * (np.arange(5) == 2)[:, None, None]),
    ],
)
def test_a_source_with_a_layer_holds_only_there(stack, saved, name, content):
    assert_array_equal(selected(stack, saved(name, content)), BOX * (np.arange(5) == 2)[:, None, None])


def test_three_layers_that_were_saved_as_colours_are_layers(tmp_path):
    mask = (BOX * np.array([0, 1, 0])[:, None, None]).astype(np.uint8)
    tifffile.imwrite(tmp_path / "m.tif", mask, photometric="rgb", planarconfig="separate")
    assert_array_equal(selected(open_images(mask, ImageOptions(5)), tmp_path / "m.tif"), mask)


ANGLES = np.arange(8) * np.pi / 4
SPLINE = outline(np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]) * 30 + 35)
SPLINE.options |= ROI_OPTIONS.SPLINE_FIT


@pytest.mark.parametrize(
    ("name", "content", "area_px"),
    [
        ("a.roi", roi(ROI_TYPE.OVAL), np.pi * 10 * 20),
        ("a.roi", roi(rounded_rect_arc_size=20), 400 + np.pi * 100),
        ("a.roi", roi(left=-10), 20 * 60),
        ("a.roi", SPLINE, np.pi * 900),
        (
            "a.roi",
            composite(
                0, 0, 0, 1, 50, 0, 1, 50, 50, 1, 0, 50, 4, 0, 10, 10, 1, 30, 10, 1, 30, 30, 1, 10, 30, 4
            ),
            2100,
        ),
        ("a.roi", composite(0, 0, 0, 2, 30, 60, 60, 0, 4), 1200),
        (
            "a.csv",
            f"{SHAPES}\n0,ellipse,0,5,25\n0,ellipse,1,45,65\n0,ellipse,2,65,45\n0,ellipse,3,25,5",
            np.pi * 400,
        ),
    ],
)
def test_curves_and_holes_have_their_area(stack, saved, name, content, area_px):
    assert selected(stack, saved(name, content))[0].sum() == pytest.approx(area_px, rel=0.015)


def test_any_window_of_a_polygon_is_what_matplotlib_finds(stack, saved):
    xy = np.random.default_rng(0).uniform(-20, 100, (15, 2)).astype(np.float32)
    centres = np.stack(np.meshgrid(np.arange(90), np.arange(70)), 2) + 0.5
    expected = Polygon(xy).contains_points(centres.reshape(-1, 2)).reshape(70, 90)
    area = with_areas(stack, saved("a.roi", outline(xy)), None)[0].area
    assert_array_equal(area.read_within(0, range(70), range(90)), expected)
    assert_array_equal(area.read_within(0, range(13, 41), range(37, 80)), expected[13:41, 37:80])
    yx = np.argwhere(np.ones_like(expected))[::7]
    assert_array_equal(area.are_within(np.zeros(len(yx), int), yx + 0.3), expected[tuple(yx.T)])


def test_rois_that_imagej_wrote_fill_their_bounds(reference_data):
    images = open_images(np.zeros((300, 300)), ImageOptions(5))
    folder = reference_data / "formats/marks/read-roi"
    for path in (
        *folder.glob("composite*.roi"),
        *(folder / f"{name}.roi" for name in ("oval", "freehand", "polygon")),
    ):
        drawn = roiread(path)
        pixels = np.argwhere(selected(images, path)[0])
        found = (*pixels.min(0), *pixels.max(0) + 1)
        assert found == pytest.approx((drawn.top, drawn.left, drawn.bottom, drawn.right), abs=2), path.name
    assert selected(images, folder / "composite-rect-in-rect.roi").sum() == 61 * 42 - 31 * 18


def test_sources_drawn_with_or_without_the_data_bar(tmp_path, scene, saved):
    tifffile.imwrite(tmp_path / "s1.tif", scene[0], extratags=[fei(90, 60)])
    images = open_images(tmp_path / "s1.tif", ImageOptions(5))
    on_the_bar = saved("a.roi", roi(top=62, bottom=70))
    for source in (BOX, BOX[:60], BOX[::5, ::5], BOX[:60:5, ::5], [BOX, on_the_bar]):
        assert_array_equal(selected(images, source)[0], BOX[:60])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.tif", BOX.T, "has the shape (1, 90, 70), but stack.tif has (5, 70, 90)"),
        ("m.tif", BOX[1:, 1:], "has the shape"),
        ("m.tif", np.stack([BOX] * 2), "has the shape"),
        ("a.roi", "", "holds no area"),
        ("a.roi", "Iout", "damaged"),
        ("a.zip", [], "holds no area"),
        ("a.roi", outline([(5, 5)], ROI_TYPE.POINT), "holds no area"),
        ("a.roi", outline([(5, 5), (9, 9), (5, 9)], ROI_TYPE.FREELINE), "is a line"),
        ("a.roi", roi(position=9), "layers are 0 to 4"),
        ("a.roi", roi(left=200, right=300), "is outside stack.tif"),
        ("a.csv", "y,x\n1,2\n", "holds no area"),
        ("a.csv", SHAPES, "holds no area"),
        ("a.csv", f"{REGIONS},,10,20,region,,\n", "without a size"),
        ("a.csv", f"{SHAPES}\n0,line,0,1,1\n0,line,1,5,5", "line 2: 'line' encloses no area"),
        ("a.csv", f"{SHAPES}\n0,rectangle,0,1,1\n0,rectangle,1,5,5", "lacks or repeats a corner"),
        ("a.csv", f"{SHAPES}\n0,polygon,0,1,", "a coordinate"),
    ],
)
def test_a_bad_source_gets_one_line(stack, saved, refusal, name, content, words):
    message = refusal(with_areas, stack, saved(name, content), None)
    assert name in message and words in message


def test_a_folder_is_matched_by_name(tmp_path, scene, saved, refusal, caplog):
    files = [saved(f"s{number}.tif", scene[number]) for number in (1, 2, 3)]
    images = open_images(files, ImageOptions(5))
    saved("areas/s1_mask.png", ~BOX)
    folder = saved("areas/s2_exclude.roi", roi()).parent
    assert_array_equal(selected(images[:2], folder, 1)[0], BOX)
    assert "--within has nothing for s3.tif" in refusal(with_areas, images, folder, None)
    assert with_areas(images, None, folder)[2].area is None is images[0].area

    assert_array_equal(selected(images[:1], folder)[0], ~BOX)
    assert "skipped s2_exclude.roi" in caplog.text
    assert "s2_exclude.roi: does not say which image" in refusal(with_areas, images[:1], None, folder)
    assert with_areas(images[:1], None, folder, lacks_images=True)[0].area
    assert "dictionary" in refusal(with_areas, images, BOX, None)

    stacked = open_images(files, ImageOptions(5, stack=True))
    assert_array_equal(selected(stacked, folder), [~BOX, BOX, np.zeros_like(BOX)])
    saved("areas/all.csv", f"{REGIONS}s3.tif,,10,20,region,20,40\n")
    assert_array_equal(selected(images, folder, 2)[0], BOX)


def test_an_unzipped_roi_set_and_an_overlay(stack, saved, tmp_path, scene):
    assert_array_equal(selected(stack, saved("RoiSet/0020-0040.roi", roi()).parent), [BOX] * 5)
    tifffile.imwrite(tmp_path / "s1.tif", scene[0], imagej=True, metadata={"Overlays": [roi().tobytes()]})
    assert_array_equal(
        selected(open_images(tmp_path / "s1.tif", ImageOptions(5)), tmp_path / "s1.tif")[0], BOX
    )


def test_a_region_holds_through_its_depth(stack, saved):
    table = saved("deep.csv", "z,y,x,label,height,width,depth\n1,10,20,region,20,40,3\n")
    assert selected(stack, table).any((1, 2)).tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("suffix", ["txt", "xls"])
def test_a_table_of_any_kind_counts_in_a_folder_and_a_note_does_not(scene, saved, suffix):
    images = open_images([saved(f"s{number}.tif", scene[number]) for number in (1, 2)], ImageOptions(5))
    row = "y,x,label,height,width\n10,20,region,20,40\n11,22,synapse,,\n"
    saved("areas/README.txt", "Drawn last spring.")
    saved("areas/s1.csv", row)
    folder = saved(f"areas/s2.{suffix}", row).parent
    assert_array_equal(selected(images, folder, 1)[0], BOX)
    assert read_marks(folder, images).synapses["image"].tolist() == [0, 1]


def test_the_axes_of_an_image_with_channels_do_not_stop_its_mask(scene, saved):
    images = open_images(np.stack([scene] * 2, 1), ImageOptions(5, axes="ZCYX", channel=0))
    marks = read_marks(saved("mask.tif", np.stack([BOX] * 5).astype(np.uint8) * 255), images)
    assert marks.synapses["z"].tolist() == [0, 1, 2, 3, 4]
