"""The same marks in every program's format read back the same."""

import numpy as np
import PIL.Image
import pytest
import tifffile
import wknml
from roifile import ROI_TYPE, ImagejRoi, roiwrite

from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks
from synapse_detect.io.options import ImageOptions, MarkOptions

POINTS = np.array([[1, 10, 80], [3, 60, 20]])


def roi(vertices_xy, roitype=ROI_TYPE.POINT, name="", **fields):
    made = ImagejRoi.frompoints(vertices_xy, name=name)
    for field, value in {"roitype": roitype, **fields}.items():
        setattr(made, field, value)
    return made


def box(y, x, side, roitype=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=roitype, top=y, left=x, bottom=y + side, right=x + side, **fields)


def cell_counter(points_by_type, image="stack.tif"):
    marker = "<Marker><MarkerX>{2}</MarkerX><MarkerY>{1}</MarkerY><MarkerZ>{0}</MarkerZ></Marker>"
    types = "".join(
        f"<Marker_Type><Type>{kind}</Type>{''.join(marker.format(*point) for point in points)}</Marker_Type>"
        for kind, points in points_by_type.items()
    )
    return (
        f"<CellCounter_Marker_File><Image_Properties><Image_Filename>{image}</Image_Filename>"
        f"</Image_Properties><Marker_Data>{types}</Marker_Data></CellCounter_Marker_File>"
    )


def write_nml(path, scale_nm=4.6, boxes=None):
    nodes = [wknml.Node(id=n, position=(x, y, z), radius=1) for n, (z, y, x) in enumerate(POINTS.tolist())]
    parameters = wknml.NMLParameters("data", (scale_nm, scale_nm, 50), userBoundingBoxes=boxes)
    trees = [wknml.Tree(id=1, color=(1, 0, 0, 1), name="clicks", nodes=nodes, edges=[])]
    with path.open("wb") as file:
        wknml.write_nml(file, wknml.NML(parameters, trees, [], [], []))


def mask(values=(255, 255), dtype="u1"):
    pixels = np.zeros((5, 70, 90), dtype)
    for (z, y, x), value in zip(POINTS, values, strict=True):
        pixels[z, y - 2 : y + 3, x - 2 : x + 3] = value
    return pixels


def soft_mask():
    pixels = mask()
    pixels[1, 8:13, 83] = 90  # the edge of a brush
    pixels[0, 5, 5] = 255  # a speck
    return pixels


def roi_set(make):
    return lambda path: roiwrite(path, [make(*point) for point in POINTS.tolist()], name=["a", "b"])


WRITERS = {
    "positions.zip": roi_set(lambda z, y, x: roi([[x, y]], position=z + 1)),
    "hyperstack.zip": roi_set(lambda z, y, x: roi([[x, y]], c_position=1, z_position=z + 1, t_position=1)),
    "names.zip": roi_set(lambda z, y, x: roi([[x, y]], name=f"{z + 1:04}-{y:04}-{x:04}")),
    "ovals.zip": roi_set(lambda z, y, x: box(y - 2, x - 2, 5, ROI_TYPE.OVAL, position=z + 1)),
    "triangles.zip": roi_set(
        lambda z, y, x: roi(
            np.add([[-1, -1], [5, -1], [2, 2], [-1, 5]], (x - 0.5, y - 0.5)), ROI_TYPE.POLYGON, position=z + 1
        )
    ),
    "lines.zip": roi_set(
        lambda z, y, x: roi([[x - 4, y], [x - 3, y], [x + 4, y]], ROI_TYPE.POLYLINE, position=z + 1)
    ),
    "mixed.zip": lambda path: roiwrite(
        path, [roi([[80, 10]], position=2), box(58, 18, 5, ROI_TYPE.OVAL, position=4)], name=["a", "b"]
    ),
    "multi-point.roi": lambda path: roi(
        POINTS[:, :0:-1], counters=np.zeros(2, int), counter_positions=POINTS[:, 0] + 1
    ).tofile(path),
    "overlay.tif": lambda path: tifffile.imwrite(
        path,
        mask()[:, ::-1],
        imagej=True,
        metadata={"Overlays": [roi([[x, y]], position=z + 1).tobytes() for z, y, x in POINTS.tolist()]},
    ),
    "counter.xml": lambda path: path.write_text(cell_counter({1: [], 2: np.add(POINTS, (1, 0, 0))})),
    "webknossos.nml": write_nml,
    "knossos.nml": lambda path: path.write_text(
        '<things><parameters><createdin version="4"/></parameters><thing><nodes><node x="81" y="11" z="2"/>'
        '<node x="21" y="61" z="4"/></nodes></thing></things>'
    ),
    "mask.tif": lambda path: tifffile.imwrite(path, mask()),
    "bits.tif": lambda path: tifffile.imwrite(path, mask() > 0),
    "inverted-lut.tif": lambda path: tifffile.imwrite(path, mask(), photometric="miniswhite"),
    "soft.tif": lambda path: tifffile.imwrite(path, soft_mask()),
    "labels.tif": lambda path: tifffile.imwrite(path, mask((1, 255))),
    "labels-16.tif": lambda path: tifffile.imwrite(path, mask((7, 900), "u2"), byteorder=">"),
    "probabilities.tif": lambda path: tifffile.imwrite(path, mask((0.7, 0.8), "f4") + 0.1),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_marks(tmp_path, stack, name):
    WRITERS[name](tmp_path / name)
    assert read_marks(tmp_path / name, stack) == read_marks(POINTS, stack)


def test_cell_counter_z_counts_channels(tmp_path, scene, write_imagej):
    path = write_imagej(tmp_path / "stack.tif", np.stack([scene] * 2, 1), "ZCYX")
    images = open_images(path, ImageOptions(channel=0))
    (tmp_path / "a.xml").write_text(cell_counter({1: [(3, 10, 80), (8, 60, 20)]}))
    assert read_marks(tmp_path / "a.xml", images) == read_marks(POINTS, images)


def test_several_marker_types_need_a_choice(tmp_path, stack, refusal):
    path = tmp_path / "a.xml"
    path.write_text(cell_counter({kind: [(1, kind, 0)] for kind in (1, 2, 3)}))
    assert "--synapse-type" in refusal(read_marks, path, stack)
    assert "--synapse-type" in refusal(read_marks, path, stack, MarkOptions(synapse_types=(4,)))
    points = read_marks(path, stack, MarkOptions(synapse_types=(3,), background_types=(1,))).points
    assert points[["y", "is_synapse"]].to_numpy().tolist() == [[1, False], [3, True]]


def test_rectangles_need_a_name_or_a_choice(tmp_path, stack, refusal):
    path = tmp_path / "a.roi"
    box(10, 20, 5, position=2).tofile(path)
    assert "--rectangles" in refusal(read_marks, path, stack)
    assert read_marks(path, stack, MarkOptions(rectangles="synapses")) == read_marks([(1, 12, 22)], stack)
    regions = read_marks(path, stack, MarkOptions(rectangles="regions")).regions
    assert regions.to_numpy().tolist() == [[0, 1, 10, 20, 15, 25]]
    roiwrite(
        tmp_path / "a.zip",
        [box(10, 20, 5, position=2, name="Region"), roi([[1, 1]], name="background", position=1)],
    )
    marks = read_marks(tmp_path / "a.zip", stack)
    assert marks.regions.equals(regions) and marks.points["is_synapse"].tolist() == [False]


def test_nml_boxes_and_scale(tmp_path, stack, refusal):
    write_nml(tmp_path / "a.nml", scale_nm=2.3, boxes=[(20, 10, 3, 30, 40, 1000)])
    assert "2.3 nm per pixel" in refusal(
        read_marks, tmp_path / "a.nml", stack, MarkOptions(rectangles="regions")
    )
    marks = read_marks(tmp_path / "a.nml", stack, MarkOptions("px", rectangles="regions"))
    assert marks.regions.to_numpy().tolist() == [[0, z, 10, 20, 50, 50] for z in (3, 4)]


def test_touching_labels_stay_apart(tmp_path, scene):
    labels = np.zeros((70, 90), "u1")
    labels[10:15, 10:15], labels[10:15, 15:20] = 1, 2
    picture = PIL.Image.fromarray(labels)
    picture.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0])
    picture.save(tmp_path / "labels.png")
    images = open_images(scene[0], ImageOptions(5))
    assert read_marks(tmp_path / "labels.png", images) == read_marks([(12, 12), (12, 17)], images)


def test_what_is_no_mask_is_refused(tmp_path, stack, refusal):
    tifffile.imwrite(tmp_path / "inverted.tif", 255 - mask())
    tifffile.imwrite(tmp_path / "small.tif", mask()[:, :50])
    assert "background 0" in refusal(read_marks, tmp_path / "inverted.tif", stack)
    assert "(5, 50, 90)" in refusal(read_marks, tmp_path / "small.tif", stack)
    assert "holds no marks" in refusal(read_marks, stack[0].paths[0], stack)


@pytest.mark.parametrize("is_stack", [False, True])
def test_folder_is_matched_by_name(tmp_path, scene, write_imagej, refusal, is_stack):
    for z, layer in enumerate(scene):
        write_imagej(tmp_path / "images" / f"s_{z}.tif", layer)
    images = open_images(tmp_path / "images", ImageOptions(stack=is_stack))
    PIL.Image.fromarray(mask()[1]).save(tmp_path / "s_1_mask.png")
    roiwrite(tmp_path / "RoiSet_s_3.zip", [roi([[20, 60]], name="a")])
    points = read_marks(tmp_path, images).points
    assert points[["z" if is_stack else "image", "y", "x"]].to_numpy().tolist() == POINTS.tolist()
    PIL.Image.fromarray(mask()[1]).save(tmp_path / "s_1_2.png")
    assert "s_1_2.png: does not say which image" in refusal(read_marks, tmp_path, images)
