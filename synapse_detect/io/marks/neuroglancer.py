"""Neuroglancer's annotations, in a viewer state or precomputed. They count from a voxel's corner."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.exports.neuroglancer import ANNOTATIONS_TYPE, record_type
from synapse_detect.io.files import check_size
from synapse_detect.io.images.calibration import length_nm
from synapse_detect.io.limits import MAX_ANNOTATION_BYTES
from synapse_detect.io.marks.entries import Entries, entry_table, label_from_name, paired, type_from_name


def read_state(source: str, state: dict[str, Any]) -> list[Entries]:
    """The annotations that each layer holds itself. A layer's name works as an ROI's does."""
    layers, found = state["layers"], []
    for layer in (
        [{"name": name} | own for name, own in layers.items()] if isinstance(layers, dict) else layers
    ):
        if not layer.get("annotations") or layer.get("archived"):
            continue
        dimensions, name = _dimensions(source, state, layer), layer.get("name", "")
        order = [list(dimensions).index(axis) for axis in "zyx"]
        names = [part["id"] for part in layer.get("annotationProperties", [])]
        firsts, seconds, rows = [], [], []
        for item in layer["annotations"]:
            kind, first = item["type"], item.get("point") or item.get("center") or item.get("pointA")
            if first is None:
                raise InputError(f"{source}: has a {kind}; mark with points, lines, ellipsoids and boxes")
            first, second = (np.array(at, float)[order] for at in (first, item.get("pointB", [np.nan] * 9)))
            row = {"label": label_from_name(item.get("description") or name, is_box="box" in kind)}
            if "box" in kind:
                sizes = np.abs(second - first) * _steps(dimensions)
                first, second = np.minimum(first, second), np.full(3, np.nan)
                row |= dict(zip(("depth", "height", "width"), np.maximum(sizes, 1), strict=True))
            elif row["label"] != "background":
                row["label"] = label_from_name(name, is_box=False)
            stated = dict(zip(names, item.get("props", []), strict=False)).get("type")
            row["type"] = _type_labels(layer.get("annotationProperties", [])).get(
                stated, type_from_name(name)
            )
            firsts.append(first), seconds.append(second), rows.append(row)  # type: ignore[func-returns-value]
        found.append(_entries(source, dimensions, np.array(firsts), np.array(seconds), pd.DataFrame(rows)))
    if not found:
        raise InputError(f"{source}: is a Neuroglancer state without annotations; give their own folder")
    return found


def _dimensions(source: str, state: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    origin = layer.get("source")
    origin = origin[0] if isinstance(origin, list) else origin
    own = origin.get("transform", {}) if isinstance(origin, dict) else {}
    if "matrix" in own:
        raise InputError(f"{source}: its layer {layer.get('name')!r} is moved or turned; reset its transform")
    dimensions = own.get("inputDimensions") or own.get("outputDimensions") or state.get("dimensions")
    if dimensions is None:  # as versions before 2020 wrote it
        sizes_nm = layer.get("voxelSize") or state["navigation"]["pose"]["position"]["voxelSize"]
        dimensions = {axis: [size_nm, "nm"] for axis, size_nm in zip("xyz", sizes_nm, strict=True)}
    return dimensions


def read_precomputed(folder: Path, info: dict[str, Any]) -> Entries:
    """Each annotation lies in one level of the spatial index, and in each cell that it touches."""
    import tensorstore as ts

    if info["@type"] != ANNOTATIONS_TYPE or (kind := info["annotation_type"].lower()) not in (
        "point",
        "line",
    ):
        raise InputError(f"{folder}: holds no annotations of points or lines; give such")
    rank, properties = len(info["dimensions"]), info.get("properties", [])
    dtype, size_bytes = record_type(rank * (1 + (kind == "line")), properties), 0
    parts, ids = [np.empty(0, dtype)], [np.empty(0, "<u8")]
    for level in info["spatial"]:
        spec = {"driver": "file", "path": f"{folder.absolute() / level['key']}/"}
        if "sharding" in level:
            spec = {"driver": "neuroglancer_uint64_sharded", "base": spec, "metadata": level["sharding"]}  # type: ignore[dict-item]
        cells = ts.KvStore.open(spec).result()
        for key in cells.list().result():
            content = cells[key]
            check_size(folder, size_bytes := size_bytes + len(content), MAX_ANNOTATION_BYTES)
            count = int(np.frombuffer(content, "<u8", 1)[0])
            parts.append(np.frombuffer(content, dtype, count, 8))
            ids.append(np.frombuffer(content, "<u8", count, 8 + count * dtype.itemsize))
    records = np.concatenate(parts)[np.unique(np.concatenate(ids), return_index=True)[1]]
    points = records["geometry"].astype(float).reshape(len(records), 1 + (kind == "line"), rank)
    points = points[..., [list(info["dimensions"]).index(axis) for axis in "zyx"]]
    rows = pd.DataFrame(index=range(len(records)))
    if labels := _type_labels(properties):
        rows["type"] = pd.Series(records["type"]).map(labels)
    seconds = points[:, 1] if kind == "line" else np.full((len(points), 3), np.nan)
    return _entries(str(folder), info["dimensions"], points[:, 0], seconds, rows)


def _type_labels(properties: list[dict[str, Any]]) -> dict[Any, str]:
    stated = next((part for part in properties if part["id"] == "type"), {})
    return dict(zip(stated.get("enum_values", []), stated.get("enum_labels", []), strict=True))


def _steps(dimensions: dict[str, Any]) -> np.ndarray:
    """Along z, y and x in nanometres; or all 1, where the axes have no unit."""
    sizes_nm = [length_nm(*dimensions[axis]) for axis in "zyx"]
    return np.array(sizes_nm) if all(sizes_nm) else np.ones(3)


def _entries(
    source: str, dimensions: dict[str, Any], firsts: np.ndarray, seconds: np.ndarray, rows: pd.DataFrame
) -> Entries:
    """A line runs from the presynaptic side to the postsynaptic one."""
    steps = _steps(dimensions)
    table = paired(firsts * steps, seconds * steps).join(rows)
    table = entry_table(table.assign(is_edge=True, number=table.index + 1))
    if length_nm(*dimensions["x"]):
        return Entries(source, "annotation", table, units="nm", z_is="length")
    table[["z", "pre_z", "post_z"]] //= 1
    return Entries(source, "annotation", table)
