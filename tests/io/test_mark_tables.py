import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks, read_points_table, write_marks
from synapse_detect.io.options import ImageOptions, MarkOptions

POINTS = [[1, 10.5, 80], [3, 60, 20.25]]
BOXES = "z,y,x,label,height,width\n"


@pytest.fixture
def read(tmp_path, stack):
    def read_text(text, options=None, images=stack):
        (tmp_path / "marks.csv").write_bytes(text.encode())
        return read_marks(tmp_path / "marks.csv", images, options or MarkOptions())

    return read_text


def positions(marks):
    return marks.points[["z", "y", "x"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "image,z,y,x\nstack.tif,1,10.5,80\nstack.tif,3,60,20.25",
        "\ufeffImage;Z;Y;X\r\nstack.tif;1;10,5;80\r\n;;;\r\n\r\nstack.tif;3;60;20,25\r\n",
        'Clicks in x and y, by day\n\nnote\tx (px)\tz\ty_px\n"a\tb"\t80\t1\t10.5\n\t20.25\t3.0\t60\n',
        'sep=,\nz, y, x,\n3, 60, "20,25",\n1, "10,5", 8e1,\n1,"10,5",80\n',
        "# z y x\n1 10.5  80\n3 60 20.25\n",
        ",image,z,y,x\n0,C:\\data\\STACK.TIF,1,10.5,80\n1,stack,3,60,20.25\n",
        "index,axis-0,axis-1,axis-2,x\n0.0,0.9999,10.5,80.0,a\n1.0,3.0,60.0,20.25,b\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert positions(read(text)) == POINTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("1,2,3\n", "no header"),
        ("z,y,x\n1,2,3\n1,abc,3\n", "line 3: y 'abc' is not a number"),
        ("z,y,x\n1,2\n", "line 2: has no y or no x"),
        ("z,y,x\n1,2,1e999\n", "line 2: has no y or no x"),
        ("z,y,x\n1,2,5,3,5\n", "5 values under 3 headers"),
        ("z,y,x\n1.5,2,3\n", "whole number"),
        ("z,y,x,X\n1,2,3,4\n", "2 columns named x"),
        ('z,y,x\n1,"1,234",3\n', "thousands"),
        ("z;y;x\n1;1.234;3\n", "thousands"),
        ("y,x\n2,3\n", "names no layer"),
        ("z,y,x\n5,2,3\n", "layers are 0 to 4"),
        ("z,y,x\n1,80,3\n1,5,60\n", "swapping x and y would fit"),
        ("z,y,x\n1,80,3\n1,5,80\n", "check the image and the units"),
        ("image,z,y,x\nother.tif,1,2,3\n", "'other.tif', which is not among those given"),
        ("image,z,y,x\na/stack.tif,1,2,3\nb/stack.tif,1,2,3\n", "names both"),
        ("z,y,x,label\n1,2,3,vesicle\n", "'vesicle' is none of"),
        ("index,axis-0,axis-1,axis-2\n0,1,2,3\nTotal,1,2,3\n", "line 3: is a row of 'Total'"),
        (BOXES + "1,2,3,,,\n1,0,0,,20,20\n", "line 3: has a height and a width but no label"),
        (BOXES + "1,2,3,region,,\n", "without a size"),
        ("index,shape-type,vertex-index,axis-0,axis-1\n0,line,0,1,2\n", "shapes layer"),
        (" ,Area,X,Y,Slice\n1,0,80,10,2\n", "--mark-units"),
    ],
)
def test_bad_tables_give_their_cause(read, refusal, text, cause):
    assert cause in refusal(read, text)


@pytest.mark.parametrize("row", ['"1,234.5","2,000"', '"1.234,5",2.000', "1 234.5,2'000"])
def test_thousands_separators_where_another_cell_settles_them(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"y,x\n{row}\n")
    assert read_points_table(tmp_path / "a.csv")[["y", "x"]].to_numpy().tolist() == [[1234.5, 2000]]


def test_fiji_units(read, tmp_path, scene, write_imagej):
    images = open_images(write_imagej(tmp_path / "a.tif", scene, pixel_size=0.005, unit="um", xorigin=10))
    for text, units in [
        (" ,Label,Area,X,Y,Slice\n1,a.tif:roi,0,80,10.5,2\n2,a.tif,12,20.75,60.5,4\n", "px"),
        ("X\tY\tSlice\n0.35\t0.0525\t2\n0.05125\t0.3\t4\n", "calibrated"),
        ("z,y,x\n1,52.5,400\n3,300,101.25\n", "nm"),
    ]:
        assert np.allclose(positions(read(text, MarkOptions(units), images)), POINTS)


def test_fiji_summary_rows_are_no_marks(read):
    summary = "".join(f"3,{label},5,5,1\n" for label in ("Mean", "SD", "Min", "Max"))
    assert (
        positions(read(" ,Label,X,Y,Slice\n1,,80,10.5,2\n2,,20.25,60,4\n" + summary, MarkOptions("px")))
        == POINTS
    )


def test_regions(read):
    points = BOXES + "1,2,3\n2,4,5,Background\n3,6,7,synapse\n"
    assert read(points).points["is_synapse"].tolist() == [True, False, True]
    assert read(points).regions.to_numpy().tolist() == [[0, 1, 0, 0, 70, 90], [0, 3, 0, 0, 70, 90]]
    assert read(points, MarkOptions(all_layers_marked=True)).regions["z"].tolist() == [0, 1, 2, 3, 4]
    assert read(points + "4,-5,80,region,25,40\n").regions.to_numpy().tolist() == [[0, 4, 0, 80, 20, 90]]
    assert read(points + ",0,0,region,10,10\n").regions["z"].tolist() == [1, 3]


def test_header_alone_gives_no_marks(read):
    marks = read("image,z,y,x\n")
    assert marks.points.empty and marks.regions.empty
    assert marks.points.dtypes.equals(read("z,y,x\n1,2,3\n").points.dtypes)


def test_later_sources_win(stack):
    correction = pd.DataFrame({"z": [1], "y": 10.5, "x": 80, "label": "background"})
    assert read_marks([np.array(POINTS), correction], stack).points["is_synapse"].tolist() == [False, True]
    assert read_marks([correction, np.array(POINTS)], stack).points["is_synapse"].tolist() == [True, True]


def test_marks_in_memory(stack, device, refusal):
    marks = read_marks(torch.tensor(POINTS, device=device), stack)
    assert positions(marks) == POINTS
    assert marks == read_marks(POINTS, stack) == read_marks(marks, stack, MarkOptions(units="nm"))
    assert "(z, y, x)" in refusal(read_marks, np.zeros((2, 4)), stack)


def test_images_are_matched_by_name_not_order(read, tmp_path, scene, write_imagej, refusal):
    images = open_images(
        [write_imagej(tmp_path / name, scene[0]) for name in ("a/1.tif", "b/1.tif", "2.tif")]
    )
    marks = read("image,y,x\n2.tif,1,1\n/elsewhere/b/1.tif,2,2\na/1.tif,3,3\n", images=images)
    assert marks.points[["image", "y"]].to_numpy().tolist() == [[0, 3], [1, 2], [2, 1]]
    assert "may be a/1.tif or b/1.tif" in refusal(read, "image,y,x\n1.tif,1,1\n", None, images)
    assert "which image" in refusal(read, "y,x\n1,1\n", None, images)


def test_stack_of_files_takes_either_name_or_z(read, tmp_path, scene, write_imagej):
    for z, layer in enumerate(scene):
        write_imagej(tmp_path / "series" / f"{z}.tif", layer)
    images = open_images(tmp_path / "series", ImageOptions(stack=True))
    for first, second in [("1.tif,0", "3.tif,"), ("1.tif,1", "3.tif,3"), (",1", "series,3")]:
        marks = read(f"image,z,y,x\n{first},10.5,80\n{second},60,20.25\n", images=images)
        assert positions(marks) == POINTS
    write_marks(tmp_path / "out.csv", marks, images)
    assert (tmp_path / "out.csv").read_text() == "image,z,y,x\n1.tif,0,10.5,80.0\n3.tif,0,60.0,20.25\n"


NAMES = ["=1+1.tif", "'=a", 'a,"b";c.tif', "007", "NA", "µ.tif", "#1", "-"]
PLACES = (st.sampled_from(NAMES), st.integers(0, 4))
POINT_ROWS = st.tuples(
    *PLACES, st.floats(-0.5, 69.5), st.floats(-0.5, 89.5), st.sampled_from(["", "background"])
)
REGION_ROWS = st.tuples(*PLACES, *[st.integers(0, 69)] * 2, st.just("region"), *[st.integers(1, 99)] * 2)


@given(st.lists(POINT_ROWS.map(lambda row: (*row, None, None)) | REGION_ROWS, max_size=5))
def test_written_marks_read_back_exactly(tmp_path_factory, scene, rows):
    images = open_images(dict.fromkeys(NAMES, scene), ImageOptions(5))
    marks = read_marks(
        pd.DataFrame(rows, columns=["image", "z", "y", "x", "label", "height", "width"]), images
    )
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_marks(path, marks, images)
    assert read_marks(path, images) == marks
    assert set(marks.points["y"]) == {row[2] for row in rows if row[4] != "region"}


def test_points_table(tmp_path):
    (tmp_path / "a.csv").write_text("Image;y;x;score;label\n'=a.tif;1;2;0,925;\nb.tif;3;4;;background\n")
    table = read_points_table(tmp_path / "a.csv")
    assert table.to_dict("records") == [{"image": "=a.tif", "z": 0, "y": 1, "x": 2, "score": 0.925}]
