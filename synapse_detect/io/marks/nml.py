"""webKnossos NML: nodes and bounding boxes in 0-based voxels of the full-resolution dataset."""

from xml.etree.ElementTree import Element

import pandas as pd

from synapse_detect.io.images.calibration import length_nm
from synapse_detect.io.marks.entries import Entries, entry_table, label_from_name

_NODE_ATTRIBUTES = {"z": "z", "y": "y", "x": "x"}
_BOX_ATTRIBUTES = {
    "z": "topLeftZ",
    "y": "topLeftY",
    "x": "topLeftX",
    "depth": "depth",
    "height": "height",
    "width": "width",
}


def read_nml(source: str, root: Element) -> Entries:
    """Every node is a mark, linked or not."""
    # KNOSSOS, where the format began, counts from 1 unless it says otherwise.
    is_knossos = root.find("parameters/createdin") is not None
    first = 1 if is_knossos and root.find("parameters/nodes_0_based") is None else 0
    rows = [
        _row(node, _NODE_ATTRIBUTES, label_from_name(tree.get("name", ""), is_box=False), first)
        for tree in root.iterfind("thing")
        for node in tree.iterfind("nodes/node")
    ] + [
        _row(box, _BOX_ATTRIBUTES, label_from_name(box.get("name", ""), is_box=True), first=0)
        for box in root.iterfind("parameters/userBoundingBox")
    ]
    scale = root.find("parameters/scale")
    size_nm = None if scale is None else length_nm(scale.get("x"), scale.get("unit", "nm"))
    return Entries(source, "node or box", entry_table(pd.DataFrame(rows)), pixel_size_nm=size_nm)


def _row(element: Element, attributes: dict[str, str], label: str, first: int) -> dict[str, float | str]:
    numbers = {column: float(element.attrib[name]) - first for column, name in attributes.items()}
    return {"number": int(element.get("id", 0)), "label": label, **numbers}
