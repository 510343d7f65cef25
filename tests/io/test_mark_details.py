"""Types, outlines and partners, from each kind of file."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from roifile import ROI_TYPE, ImagejRoi, roiwrite

from synapse_detect import ImageOptions, InputError, MarkOptions, open_images, read_marks
from synapse_detect.geometry import polygons
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.marks import write_marks
from synapse_detect.io.marks.entries import type_from_name

SHAPE = (30, 200, 300)


@pytest.fixture
def images():
    return open_images(np.zeros(SHAPE, np.uint8), ImageOptions(10, 50))


@pytest.fixture
def read(images, tmp_path):
    def from_text(name, text, **options):
        (tmp_path / name).write_text(text)
        return read_marks(tmp_path / name, images, MarkOptions(**options))

    return from_text


def types(marks):
    return marks.details["type"].reindex(marks.points.index).fillna("").tolist()


def test_our_table_gives_types_in_one_spelling_and_some_may_have_none(read):
    marks = read(
        "m.csv", "z;y;x;Type\n1;10;10;Ribbon\n1;20;20; ribbon \n1;30;30;Ribbon\n1;40;40;\n1;50;50;N/A\n"
    )
    assert types(marks) == ["Ribbon", "Ribbon", "Ribbon", "", ""]


def test_partners_follow_the_units_and_one_alone_is_mirrored(read):
    text = "z,y,x,pre z,Pre Y,pre_x,post_z,post_y,post_x\n"
    text += "3,500,500,2,500,400,4,500,600\n3,900,900,,800,900,NA,NaN,NA\n"
    sides = read("m.csv", text, units="nm").details[PARTNER_COLUMNS].to_numpy().tolist()
    assert sides == [[2, 50, 40, 4, 50, 60], [3, 80, 90, 3, 100, 90]]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ("50,,50,60,", "without y or x"),
        ("50,40,50,40,", "both partners at one point"),
        ("500,400,500,600,", "more than 2 µm"),
        (",,,,1 2 3", "its outline is not"),
        (",,,,round", "its outline is not"),
    ],
)
def test_bad_details_name_their_line(read, cells, words):
    with pytest.raises(InputError, match=f"line 2: .*{words}"):
        read("m.csv", f"z,y,x,pre_y,pre_x,post_y,post_x,outline\n3,50,50,{cells}\n")


def test_details_survive_writing_also_in_a_stack_of_files(tmp_path):
    for z in range(4):
        tifffile.imwrite(tmp_path / f"s{z}.tif", np.zeros((99, 99), np.uint8))
    images = open_images(tmp_path, ImageOptions(10, 50, stack=True))
    table = pd.DataFrame({"image": ["s2.tif", "s3.tif"], "y": 50, "x": [20, 70], "type": ["=1+1", None]})
    table["outline"] = [None, np.array([[45.5, 60], [55, 60], [50, 80.25]])]
    table[PARTNER_COLUMNS] = [[-1, 50, 10, 1, 50, 30], [np.nan] * 6]
    marks = read_marks(table, images)
    write_marks(tmp_path / "m.csv", marks, images)
    again = read_marks(tmp_path / "m.csv", images)
    assert types(again) == ["=1+1", ""] and "'=1+1" in (tmp_path / "m.csv").read_text()
    assert again.details.loc[0, PARTNER_COLUMNS].tolist() == [1, 50, 10, 3, 50, 30]
    assert np.array_equal(again.details.loc[1, "outline"], table["outline"][1])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("asymmetric", "asymmetric"),
        ("synapse-ribbon-12", "ribbon"),
        ("Spine synapse (3)", "Spine"),
        ("shaft_synapse_04", "shaft"),
        ("type 2", "type 2"),
        ("Gray type 1-17", "Gray type 1"),
        ("0003-0120-0340", ""),
        ("synapses-slice4-part2", ""),
        ("synapse 7, score 0.912", ""),
        ("ROI 5", ""),
    ],
)
def test_a_name_gives_its_type(name, kind):
    assert type_from_name(name) == kind


def roi(points_xy, kind, name):
    made = ImagejRoi.frompoints(np.array(points_xy, float), name=name, position=3)
    made.roitype = kind
    return made


def test_rois_give_types_lines_and_polygons(images, tmp_path):
    line = roi([(10, 10), (40, 50), (40, 70)], ROI_TYPE.POLYLINE, "symmetric-1")
    square = roi([(100, 100), (120, 100), (120, 110), (100, 110)], ROI_TYPE.POLYGON, "asymmetric")
    roiwrite(tmp_path / "RoiSet.zip", [line, square])
    marks = read_marks(tmp_path / "RoiSet.zip", images)
    first, second = marks.details["outline"]
    assert types(marks) == ["symmetric", "asymmetric"]
    assert polygons.is_line(first) and polygons.drawn_length(first) == pytest.approx(70)
    assert polygons.enclosed_area(second) == 200 and second.min(0).tolist() == [99.5, 99.5]


def test_cell_counter_types_are_named_or_numbered(read):
    def kind(number, name, x):
        marker = f"<Marker><MarkerX>{x}</MarkerX><MarkerY>5</MarkerY><MarkerZ>1</MarkerZ></Marker>"
        return f"<Marker_Type><Type>{number}</Type><Name>{name}</Name>{marker}</Marker_Type>"

    kinds = kind(1, "ribbon", 10) + kind(2, "Type 2", 50) + kind(3, "mitochondrion", 90)
    text = f"<CellCounter_Marker_File><Marker_Data>{kinds}</Marker_Data></CellCounter_Marker_File>"
    assert types(read("c.xml", text, synapse_types=(1, 2))) == ["ribbon", "type 2"]


def nml(*trees, rest=""):
    things, number = "", 0
    for attributes, points, edge in trees:
        nodes = ""
        for z, y, x in points:
            number += 1
            nodes += f'<node id="{number}" z="{z}" y="{y}" x="{x}"/>'
        things += f"<thing {attributes}><nodes>{nodes}</nodes><edges>{edge}</edges></thing>"
    return f'<things><parameters><scale x="10" y="10" z="50"/></parameters>{things}{rest}</things>'


PAIR = [(3, 100, 80), (3, 100, 100)]


@pytest.mark.parametrize(
    ("edge", "rest", "pre_x"),
    [
        ('<edge source="1" target="2"/>', "", 80),
        ('<edge source="2" target="1"/>', "", 100),
        ('<edge source="1" target="2"/>', '<comments><comment node="1" content="Post"/></comments>', 100),
    ],
)
def test_a_tree_of_two_nodes_is_one_directed_synapse(read, edge, rest, pre_x):
    marks = read("a.nml", nml(("", PAIR, edge), rest=rest))
    assert marks.points[["z", "y", "x"]].to_numpy().tolist() == [[3, 100, 90]]
    assert marks.details.loc[0, ["pre_x", "post_x"]].tolist() == [pre_x, 180 - pre_x]


def test_two_nodes_far_apart_unlinked_or_among_chains_of_profiles_stay_two(read):
    edge = '<edge source="1" target="2"/>'
    for tree in ("", [(3, 10, 10), (3, 150, 200)], edge), ("", PAIR, ""):
        assert len(read("a.nml", nml(tree)).points) == 2
    chains = [("", [(z, 20, x) for z in range(count)], edge) for x, count in ((20, 2), (200, 3))]
    marks = read("b.nml", nml(*chains))
    assert len(marks.points) == 5 and marks.details.empty


def test_the_innermost_nml_group_is_the_type(read):
    groups = '<groups><group id="1" name="Synapses"><group id="2" name="spine"/></group>'
    groups += '<group id="3" name="background"/></groups>'
    marks = read("a.nml", nml(*[(f'groupId="{n}"', [(1, 10, 50 * n)], "") for n in (1, 2, 3)], rest=groups))
    assert types(marks) == ["", "spine", ""] and marks.points["is_synapse"].tolist() == [True, True, False]


def test_a_mask_gives_its_outline_to_the_click_on_it(images, tmp_path):
    mask = np.zeros(SHAPE, np.uint8)
    mask[2, 50:56, 100:130] = mask[2, 150:156, 100:130] = 255
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    clicks = pd.DataFrame({"z": 2, "y": [52, 20], "x": [105, 20], "type": ["spine", "shaft"]})
    marks = read_marks([clicks, tmp_path / "mask.tif"], images)
    assert marks.points["y"].round().tolist() == [20, 52, 152] and types(marks) == ["shaft", "spine", ""]
    assert np.array_equal(polygons.filled(marks.details.loc[1, "outline"], (100, 300)).sum(), 180)


def test_masks_add_no_marks_to_a_whole_synapse(images, tmp_path):
    mask = np.zeros(SHAPE, np.uint8)
    mask[4:9, 50:56, 100:130] = 255
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    marks = read_marks(
        [np.array([[6, 52, 115]]), tmp_path / "mask.tif"], images, MarkOptions(marking="synapses")
    )
    assert len(marks.points) == marks.details["outline"].count() == 1
