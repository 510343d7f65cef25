"""webKnossos's NML, which has whole voxels only."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.images import Image

_INVALID_IN_XML = "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"
_YELLOW = {"color.r": 1, "color.g": 1, "color.b": 0, "color.a": 1}


def write_nml(points: pd.DataFrame, image: Image, path: Path) -> None:
    """A tree for each synapse, in the group of its type: one node, or an edge from pre to post."""
    root = ElementTree.Element("things")
    parameters = _add(root, "parameters")
    _add(parameters, "experiment", name=image.name)
    _add(parameters, "scale", **dict(zip("xyz", image.voxel_nm[::-1], strict=True)))
    groups = {name: number for number, name in enumerate(points["type"].dropna().unique(), start=1)}
    places = points[["z", "y", "x", *PARTNER_COLUMNS]].to_numpy(float).reshape(-1, 3, 3)
    places = places.round().clip(0, np.subtract(image.shape, 1)) + image.offset_px.round()
    comments, last_node = [], 0
    for number, (row, own) in enumerate(zip(points.itertuples(), places, strict=True), start=1):
        group = {"groupId": groups[row.type]} if row.type in groups else {}
        tree = _add(
            root, "thing", id=number, name=f"synapse {row.id}, score {row.score:.3f}", **_YELLOW, **group
        )
        nodes, edges = _add(tree, "nodes"), _add(tree, "edges")
        has_partners = np.isfinite(own).all() and (own[1] != own[2]).any()
        for z, y, x in (own[1:] if has_partners else own[:1]).astype(int).tolist():
            _add(nodes, "node", id=(last_node := last_node + 1), x=x, y=y, z=z, radius=1)
        if has_partners:
            _add(edges, "edge", source=last_node - 1, target=last_node)
            comments += [(last_node - 1, "pre"), (last_node, "post")]
    _, notes, listed = (_add(root, tag) for tag in ("branchpoints", "comments", "groups"))
    for node, side in comments:
        _add(notes, "comment", node=node, content=side)
    for name, number in groups.items():
        _add(listed, "group", id=number, name=name)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    texts = {key: re.sub(_INVALID_IN_XML, "?", str(value)) for key, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, texts)
