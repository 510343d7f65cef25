"""XML files of marks, told apart by their root element."""

from xml.etree.ElementTree import Element

import pandas as pd
from defusedxml import DefusedXmlException, ElementTree

from synapse_detect.errors import InputError
from synapse_detect.io.images.calibration import length_nm
from synapse_detect.io.marks.entries import Entries, entry_table, label_from_name

_NODE_ATTRIBUTES = {"z": "z", "y": "y", "x": "x"}
_BOX_SIZES = {name: name for name in ("depth", "height", "width")}
_BOX_ATTRIBUTES = {"z": "topLeftZ", "y": "topLeftY", "x": "topLeftX", **_BOX_SIZES}


def read_xml(source: str, content: bytes) -> Entries:
    """Cell Counter XML or NML."""
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise InputError(f"{source}: declares XML entities, which are refused; export it again") from error
    readers = {"CellCounter_Marker_File": _read_cell_counter, "things": _read_nml}
    if root.tag not in readers:
        raise InputError(f"{source}: is XML, but neither Cell Counter's nor NML; export the marks as CSV")
    return readers[root.tag](source, root)


def _read_cell_counter(source: str, root: Element) -> Entries:
    """Every marker, with its type: whole pixels, and a 1-based Z that counts channels too."""
    markers = [
        [float(kind.findtext("Type", ""))] + [float(marker.findtext(f"Marker{axis}", "")) for axis in "ZYX"]
        for kind in root.iterfind("Marker_Data/Marker_Type")
        for marker in kind.iterfind("Marker")
    ]
    table = pd.DataFrame(markers, columns=["type", "plane", "y", "x"])
    title = root.findtext("Image_Properties/Image_Filename", "").strip().removeprefix("Counter Window - ")
    table = table.assign(plane=table["plane"] - 1, image=title, number=table.index + 1)
    return Entries(source, "marker", entry_table(table))


def _read_nml(source: str, root: Element) -> Entries:
    """webKnossos's nodes, linked or not, and boxes, in 0-based voxels of the full-resolution dataset."""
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
