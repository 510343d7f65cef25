"""Types and partners, read back with each program's own library."""

import json

import imodmodel
import neuroglancer
import numpy as np
import pandas as pd
import pytest
import wknml
from neuroglancer.read_precomputed_annotations import AnnotationReader
from numpy.testing import assert_allclose

from synapse_detect import open_images, read_marks
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.exports import export_detections
from synapse_detect.io.exports import neuroglancer as ours
from tests.io.stores import precomputed

SYNAPSES = pd.DataFrame(
    [
        [4, 3.2, 10, 20, 0.9, "spine", 3, 10, 15, 3, 10, 25, 2**63 + 1, 7],
        [9, 1.0, 50, 60, 0.3, "shaft <ä>", 0, 50, 60, 2, 50, 60, None, 7],
        [11, 2.0, 30, 30, 0.5, *[None] * 9],
    ],
    columns=["id", "z", "y", "x", "score", "type", *PARTNER_COLUMNS, "pre_id", "post_id"],
    dtype=object,
).astype({"pre_id": "UInt64", "post_id": "UInt64"})
SYNAPSES = SYNAPSES.infer_objects()


@pytest.fixture(scope="module")
def image(tmp_path_factory, scene):
    """Its first voxel is the dataset's x = 50, y = 30 and z = 2."""
    return open_images(precomputed(tmp_path_factory.mktemp("v") / "v", scene, [40, 8, 8], [80, 240, 400]))[0]


@pytest.mark.parametrize("name", ["napari", "imagej", "nml", "neuroglancer", "state", "catmaid", "imod"])
def test_each_export_reads_back_as_marks(tmp_path, image, name):
    path = export_detections(name.replace("state", "neuroglancer"), SYNAPSES, image, tmp_path)
    marks = read_marks(
        {"neuroglancer": path.parent, "state": path.with_name("state.json")}.get(name, path), [image]
    )
    assert_allclose(marks.points[["z", "y", "x"]], [[1, 50, 60], [2, 30, 30], [3, 10, 20]], atol=1e-3)
    assert marks.details["type"].tolist() == ["shaft <ä>", "spine"]
    if name not in ("imagej", "imod"):
        assert_allclose(marks.details[PARTNER_COLUMNS], SYNAPSES.loc[[1, 0], PARTNER_COLUMNS], atol=1e-3)


def test_nml(tmp_path, image):
    with export_detections("nml", SYNAPSES, image, tmp_path).open("rb") as file:
        nml = wknml.parse_nml(file)
    first, *_, last = nml.trees
    assert [len(tree.nodes) for tree in nml.trees] == [2, 2, 1] and last.nodes[0].position == (80, 60, 4)
    assert [node.position for node in first.nodes] == [(65, 40, 5), (75, 40, 5)]
    assert tuple(first.edges[0]) == (first.nodes[0].id, first.nodes[1].id)
    assert {group.id: group.name for group in nml.groups}[first.groupId] == "spine"


def test_imod(tmp_path, image):
    model = imodmodel.ImodModel.from_file(export_detections("imod", SYNAPSES, image, tmp_path))
    objects = {part.header.name: part for part in model.objects}
    assert objects["spine"].header.flags.scattered and (model.header.xmax, model.header.zscale) == (90, 5)
    assert_allclose(objects["spine"].contours[0].points, [[20.5, 59.5, 3.2]])
    assert_allclose(objects["partners, pre to post"].contours[0].points, [[15.5, 59.5, 3], [25.5, 59.5, 3]])


def test_catmaid(tmp_path, image):
    table = pd.read_csv(export_detections("catmaid", SYNAPSES, image, tmp_path), dtype={"pre_id": "UInt64"})
    assert table.iloc[0, :5].tolist() == [4, 560, 320, 200, 5]
    assert table["pre_id"][0] == 2**63 + 1 and table["post_x"][0] == 600


def test_neuroglancer(tmp_path, image):
    folder = export_detections("neuroglancer", SYNAPSES, image, tmp_path).parent
    reader = AnnotationReader(f"file://{folder}/")
    first = reader.by_id[4]
    assert_allclose([first.point_a, first.point_b], [[65.5, 40.5, 5.5], [75.5, 40.5, 5.5]])
    assert_allclose(first.props, [0.9, 1], rtol=1e-6)
    assert [list(side) for side in first.segments] == [[2**63 + 1], [7]]
    assert sorted(int(line.id) for line in reader.relationships["post_id"][7]) == [4, 9]
    state = neuroglancer.ViewerState(json.loads((folder / "state.json").read_text()))
    assert len(state.layers["synapses"].annotations) == 3
    assert state.layers["image"].source[0].url.startswith("precomputed://")


def test_the_spatial_index_has_levels_and_finds_all_in_a_box(tmp_path, image, monkeypatch):
    monkeypatch.setattr(ours, "CELL_LIMIT", 20)
    places = np.random.default_rng(0).uniform(0, np.subtract(image.shape, 1), (600, 3))
    table = pd.DataFrame(places, columns=["z", "y", "x"]).assign(score=0.5)
    folder = export_detections("neuroglancer", table, image, tmp_path).parent
    reader = AnnotationReader(f"file://{folder}/")
    assert len(reader.spatial) >= 3
    assert sorted(int(point.id) for point in reader.get_within_spatial_bounds()) == list(range(1, 601))
    near = {int(point.id) for point in reader.get_within_spatial_bounds(upper_bound=np.array([70, 50, 7]))}
    assert set(table.query("x < 19 and y < 19").index + 1) <= near and len(near) < 400
