"""Marks in nanometres, and from IMOD, CREMI, CATMAID, Neuroglancer, KNOSSOS, Excel and ilastik."""

import json
import zipfile

import h5py
import imodmodel
import mrcfile
import neuroglancer
import numpy as np
import openpyxl
import pandas as pd
import pytest
import tifffile
from neuroglancer.write_annotations import AnnotationWriter
from numpy.testing import assert_allclose

from synapse_detect import ImageOptions, MarkOptions, open_images, read_marks
from synapse_detect.io.marks import write_marks
from tests.io.stores import ome

NM = MarkOptions(units="nm")
SPACE = neuroglancer.CoordinateSpace(names=list("xyz"), units="nm", scales=[4, 4, 40])


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    """Of 8 × 8 × 40 nm. Its first voxel is the dataset's x = 50, y = 30 and z = 2."""
    pixels = np.zeros((100, 70, 90), np.uint8)
    return open_images(ome(tmp_path_factory.mktemp("v") / "v.zarr", pixels, [40, 8, 8], [80, 240, 400]))


def places(*arguments):
    return read_marks(*arguments).points[["z", "y", "x"]].round(3).to_numpy().tolist()


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("z,y,x\n200,320,560", NM),
        ("z,y,x\n3,320,560", NM),
        ("layer,y,x\n3,320,560", NM),
        ("z,y,x\n0.2,0.32,0.56", MarkOptions(units="um")),
        ("X (nm);Y (nm);Z (nm)\n560;320;195,5", MarkOptions()),
        ("Layer,y [µm],x [µm]\n3,0.32,0.56", MarkOptions()),
        ("z_nm,y,x\n200,320,560", NM),
        ("Connector ID,x,y,z,type\n7,560,320,200,presynaptic_to", MarkOptions()),
        ("connector_id,x,y,z\n7,20,10,3", MarkOptions(units="px")),
    ],
)
def test_lengths_count_from_the_datasets_origin(tmp_path, volume, text, options):
    assert places(written(tmp_path / "a.csv", text), volume, options) == [[3, 10, 20]]


def test_a_z_that_fits_as_a_layer_and_as_a_length_is_refused(tmp_path, volume, refusal):
    assert "two things" in refusal(read_marks, written(tmp_path / "a.csv", "z,y,x\n80,320,560"), volume, NM)
    path = written(tmp_path / "b.csv", "z_nm,y,x\n200,10,20")
    assert "one unit" in refusal(read_marks, path, volume)


def test_imods_y_runs_upwards_except_in_its_own_files(tmp_path, stack, scene):
    table = pd.DataFrame({"x": [20.5, 80.5], "y": [10.5, 60.5], "z": [1.0, 3.2]})
    imodmodel.ImodModel.from_dataframe(table).to_file(tmp_path / "a.mod")
    written(
        tmp_path / "a.txt",
        "     1     1       20.50       10.50        1.00\n     1     2  80.50  60.50  3.20\n",
    )
    mrcfile.write(tmp_path / "v.mrc", scene, voxel_size=46)
    for name in ("a.mod", "a.txt"):
        assert places(tmp_path / name, stack) == [[1, 59, 20], [3, 9, 80]]
        assert places(tmp_path / name, open_images(tmp_path / "v.mrc")) == [[1, 10, 20], [3, 60, 80]]


def test_an_imod_contour_is_one_profile(tmp_path, stack):
    table = pd.DataFrame({"x": [10.5, 30.5, 30.5, 10.5], "y": [10.5, 10.5, 20.5, 20.5], "z": 2.0})
    model = imodmodel.ImodModel.from_dataframe(table, imodmodel.models.ContourType.CLOSED)
    model.objects[0].header.name = "Ribbon synapses"
    model.to_file(tmp_path / "a.mod")
    marks = read_marks(tmp_path / "a.mod", stack)
    assert_allclose(marks.points[["z", "y", "x"]], [[2, 54, 20]], atol=0.51)
    assert marks.details["type"].tolist() == ["Ribbon"]
    assert_allclose(marks.details["outline"].iloc[0], [[59, 10], [59, 30], [49, 30], [49, 10]])


def test_cremi(tmp_path, volume):
    with h5py.File(path := tmp_path / "a.hdf", "w") as file:
        file["annotations/ids"] = np.array([9, 4, 5, 6, 7], np.uint64)
        file["annotations/types"] = [
            f"{side}synaptic_site" for side in ("pre", "post", "post", "pre", "post")
        ]
        file["annotations/locations"] = [[120, 80, 80], [120, 80, 240], [0, 0, 0], [120, 88, 80], [0, 8, 8]]
        file["annotations/presynaptic_site/partners"] = np.array([[9, 4], [9, 5], [6, 7]], np.uint64)
        file["annotations"].attrs["offset"] = [80, 240, 400]
    marks = read_marks(path, volume)
    assert marks.points[["z", "y", "x"]].to_numpy().tolist() == [[3, 10, 20]]
    assert marks.details[["pre_z", "pre_x", "post_x"]].to_numpy().tolist() == [[3, 10, 30]]
    with h5py.File(path, "w") as file:
        clefts = file.create_dataset("volumes/labels/clefts", volume[0].shape, "u8", fillvalue=2**64 - 1)
        clefts[3, 8:13, 18:23] = 77
    assert places(path, volume) == [[3, 10, 20]]


def test_neuroglancers_states_and_annotations(tmp_path, volume, refusal):
    point, line = [141, 81, 5.5], ([201, 121, 9.5], [221, 121, 9.5])
    annotations = [
        neuroglancer.PointAnnotation(id="a", point=point),
        neuroglancer.LineAnnotation(id="b", point_a=line[0], point_b=line[1]),
    ]
    state = neuroglancer.ViewerState(dimensions=SPACE)
    state.layers["shaft"] = neuroglancer.LocalAnnotationLayer(dimensions=SPACE, annotations=annotations)
    path = written(tmp_path / "state.json", neuroglancer.to_json_dump(state))
    assert places(path, volume) == [[3, 10, 20], [7, 30, 55]]
    details = read_marks(path, volume).details
    assert details["type"].tolist() == ["shaft"] * 2 and details["post_x"].iloc[1] == 60
    old = {
        "layers": [{"type": "annotation", "voxelSize": [4, 4, 40], "annotations": [annotations[0].to_json()]}]
    }
    assert places(written(path, neuroglancer.to_json_dump(old)), volume) == [[3, 10, 20]]
    colour = neuroglancer.AnnotationPropertySpec(id="colour", type="rgb")
    writer = AnnotationWriter(SPACE, "point", properties=[colour])
    writer.add_point(point)
    writer.add_point(line[0])
    writer.write(tmp_path / "points")
    assert places(tmp_path / "points", volume) == [[3, 10, 20], [7, 30, 50]]
    assert "without annotations" in refusal(read_marks, written(path, '{"layers": []}'), volume)
    assert places(written(path, json.dumps({"connectors": [[7, 560, 320, 200, 5]]})), volume) == [[3, 10, 20]]


def test_knossos_archives_groups_and_volume_layers(tmp_path, volume, caplog, refusal):
    tree = '<thing id="1" groupId="2"><nodes><node id="1" x="71" y="41" z="6"/></nodes></thing>'
    groups = '<groups><group id="1" name="background"><group id="2" name="mitochondria"/></group></groups>'
    text = (
        f'<things><parameters><createdin/></parameters>{tree}{groups}<volume location="data.zip"/></things>'
    )
    for name, member in (("a.nmx", "skeletons/one.nml"), ("a.k.zip", "annotation.xml")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, text)
        assert read_marks(tmp_path / name, volume).background[["z", "y", "x"]].to_numpy().tolist() == [
            [3, 10, 20]
        ]
    assert "volume layers are not read" in caplog.text
    assert "only volume layers" in refusal(
        read_marks, written(tmp_path / "b.nml", text.replace(tree, "")), volume
    )


def test_spreadsheets(tmp_path, stack, refusal):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for row in (
        ["My marks"],
        [],
        [None, "Z", "Y", "X", "Type"],
        [None, 1, 1.234, "20", "a, b"],
        [],
        [None, 2, 5, 6],
    ):
        (book["Marks"] if "Marks" in book else book.create_sheet("Marks")).append(row)
    book.save(path := tmp_path / "a.XLSX")
    assert places(path, stack) == [[1, 1.234, 20], [2, 5, 6]]
    book.create_sheet("More").append(["y", "x"])
    book.save(path)
    assert "Marks, More" in refusal(read_marks, path, stack)


@pytest.mark.parametrize("rows", ["0,1,10,20\n0,3,5,6", "1,2,10,20\n3,2,5,6", "1,10,20,0\n3,5,6,0"])
def test_napari_with_a_constant_axis(tmp_path, stack, rows):
    path = written(tmp_path / "a.csv", f"axis-0,axis-1,axis-2,axis-3\n{rows}")
    assert places(path, stack) == [[1, 10, 20], [3, 5, 6]]


def test_masks_of_classes(tmp_path, stack, refusal):
    classes = np.full(stack[0].shape, 2, np.uint8)
    classes[1, 8:13, 18:23] = 1
    tifffile.imwrite(path := tmp_path / "a.tif", classes)
    assert places(path, stack) == [[1, 10, 20]]
    assert "mostly of the value 2" in refusal(read_marks, path, stack, MarkOptions(synapse_types=(2,)))
    classes[1, 30:35, 30:35] = 3
    tifffile.imwrite(path, classes)
    assert "--synapse-type" in refusal(read_marks, path, stack)
    assert places(path, stack, MarkOptions(synapse_types=(3,))) == [[1, 32, 32]]


@pytest.mark.parametrize(("name", "word"), [("a.am", "Amira"), ("a.mat", "MATLAB"), ("a.xyz", "a .xyz file")])
def test_other_files_are_named_for_what_they_are(tmp_path, stack, refusal, name, word):
    (tmp_path / name).write_bytes(b"\x89\x00\x01 AmiraMesh\n\xff")
    assert word in (said := refusal(read_marks, tmp_path / name, stack)) and "header" not in said


def test_marks_in_a_box_are_stored_as_those_of_the_whole(tmp_path, volume):
    boxed = open_images(volume[0].paths, ImageOptions(box="2:9,5:40,10:50"))
    text = "z,y,x,pre_y,pre_x,outline,label,height,width\n3,10,20,10,25,9 19 11 21,,,\n3,60,20,,,,,,\n"
    marks = read_marks(written(tmp_path / "a.csv", text + "3,0,0,,,,region,20,90"), boxed)
    assert marks.points[["z", "y", "x"]].to_numpy().tolist() == [[1, 5, 10]]
    assert marks.regions.to_numpy().tolist() == [[0, 1, 0, 0, 15, 40]]
    write_marks(tmp_path / "b.csv", marks, boxed)
    whole = read_marks(tmp_path / "b.csv", volume)
    assert whole.details[["pre_z", "pre_y", "pre_x"]].to_numpy().tolist() == [[3, 10, 25]]
    assert whole.details["outline"].iloc[0].tolist() == [[9, 19], [11, 21]]
    assert read_marks(marks, boxed) == marks
