"""XML files of marks, told apart by their root element."""

import logging
from itertools import repeat
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
from defusedxml import DefusedXmlException, ElementTree

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.images.calibration import length_nm
from synapse_detect.io.marks.entries import (
    BACKGROUND,
    MOST_PAIR_NM,
    SYNAPSE,
    Entries,
    entry_table,
    label_from_name,
    type_from_name,
)

USUAL_PIXEL_NM = 5.0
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
        [float(kind.findtext("Type", "")), kind.findtext("Name", "").strip()]
        + [float(marker.findtext(f"Marker{axis}", "")) for axis in "ZYX"]
        for kind in root.iterfind("Marker_Data/Marker_Type")
        for marker in kind.iterfind("Marker")
    ]
    table = pd.DataFrame(markers, columns=["counter", "type", "plane", "y", "x"])
    # The plugin names each counter after its number until the user renames it.
    table["type"] = table["type"].replace(r"(?i)^type \d+$", "", regex=True)
    title = root.findtext("Image_Properties/Image_Filename", "").strip().removeprefix("Counter Window - ")
    table = table.assign(plane=table["plane"] - 1, image=title, number=table.index + 1)
    return Entries(source, "marker", entry_table(table))


def _read_nml(source: str, root: Element) -> Entries:
    """webKnossos's nodes and boxes, in 0-based voxels of the full-resolution dataset. Groups are types."""
    # KNOSSOS, where the format began, counts from 1 unless it says otherwise.
    is_knossos = root.find("parameters/createdin") is not None
    first = 1 if is_knossos and root.find("parameters/nodes_0_based") is None else 0
    scale = root.find("parameters/scale")
    voxel_nm = [None if scale is None else length_nm(scale.get(at), scale.get("unit", "nm")) for at in "zyx"]
    groups = {group.get("id"): group.get("name", "") for group in root.iterfind("groups//group")}
    outer = (group for group in root.iterfind("groups//group") if _is_background(group.get("name", "")))
    backgrounds = {inner.get("id") for group in outer for inner in group.iter("group")}
    comments = {note.get("node"): note.get("content", "") for note in root.iterfind("comments/comment")}
    trees, is_linked = [], []
    for tree in root.iterfind("thing"):
        group = groups.get(tree.get("groupId"), "")
        label = (
            BACKGROUND
            if _is_background(tree.get("name", "")) or tree.get("groupId") in backgrounds
            else SYNAPSE
        )
        nodes = _pre_first(tree, comments)
        is_linked.append(tree.find("edges/edge") is not None or any(map(_side_of, nodes, repeat(comments))))
        trees.append(
            [_row(node, _NODE_ATTRIBUTES, label, first) | {"type": type_from_name(group)} for node in nodes]
        )
    has_chains = any(len(rows) > 2 and rows[0]["label"] == SYNAPSE for rows in trees)
    rows = [
        row
        for rows, linked in zip(trees, is_linked, strict=True)
        for row in (_paired(rows, voxel_nm, has_chains) if linked else rows)
    ]
    rows += [
        _row(box, _BOX_ATTRIBUTES, label_from_name(box.get("name", ""), is_box=True), first=0)
        for box in root.iterfind("parameters/userBoundingBox")
    ]
    if root.find("volume") is not None:
        fix = "to use them, export them from webKnossos as a TIFF or Zarr mask"
        if not any(trees):
            raise InputError(f"{source}: has only volume layers, which are not read; {fix}")
        logging.getLogger(__name__).warning("Warning: %s: its volume layers are not read; %s.", source, fix)
    return Entries(
        source, "node or box", entry_table(pd.DataFrame(rows)), pixel_size_nm=voxel_nm[2], has_offset=True
    )


def _is_background(name: str) -> bool:
    return label_from_name(name, is_box=False) == BACKGROUND


def _side_of(node: Element, comments: dict[str | None, str]) -> int:
    """-1 if its comment starts with pre, 1 if with post, and else 0."""
    said = (comments.get(node.get("id")) or node.get("comment", "")).strip().casefold()
    return said.startswith("post") - said.startswith("pre")


def _pre_first(tree: Element, comments: dict[str | None, str]) -> list[Element]:
    """By their comments, or else by the direction of an edge."""
    sources = {edge.get("source") for edge in tree.iterfind("edges/edge")}
    return sorted(
        tree.iterfind("nodes/node"),
        key=lambda node: (_side_of(node, comments), node.get("id") not in sources),
    )


def _paired(rows: list[dict], voxel_nm: list[float | None], has_chains: bool) -> list[dict]:
    """A tree of two linked nodes is one synapse between them.

    Not so if they lie too far apart for that, or go from layer to layer as the longer trees of a file do.
    """
    if len(rows) != 2 or rows[0]["label"] != SYNAPSE:
        return rows
    pre, post = (np.array([row[axis] for axis in "zyx"]) for row in rows)
    apart_nm = np.linalg.norm((pre - post) * [side_nm or USUAL_PIXEL_NM for side_nm in voxel_nm])
    if apart_nm > MOST_PAIR_NM or (has_chains and pre[0] != post[0]) or (pre == post).all():
        return rows
    z, y, x = (pre + post) / 2
    return [rows[0] | {"z": z // 1, "y": y, "x": x} | dict(zip(PARTNER_COLUMNS, [*pre, *post], strict=True))]


def _row(element: Element, attributes: dict[str, str], label: str, first: int) -> dict[str, float | str]:
    numbers = {column: float(element.attrib[name]) - first for column, name in attributes.items()}
    return {"number": int(element.get("id", 0)), "label": label, **numbers}
