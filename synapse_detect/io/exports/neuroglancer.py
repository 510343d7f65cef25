"""Neuroglancer's precomputed annotations, and a viewer state that shows them.

Neuroglancer's own writer puts all into one cell, and makes a file for each annotation.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, px_to_edge
from synapse_detect.io.addresses import Address
from synapse_detect.io.images import Image

ANNOTATIONS_TYPE = "neuroglancer_annotations_v1"
FOLDER_SUFFIX, STATE = ".annotations", "state.json"
SERVER = "http://localhost:9000"
CELL_LIMIT, MOST_LEVELS = 2000, 24
MOST_IN_STATE = 2000
IDS_IN_A_MINISHARD = 4096
SOURCES = {"Neuroglancer precomputed": "precomputed", "N5": "n5", "Zarr": "zarr", "OME-Zarr": "zarr"}


def record_type(coordinates: int, properties: list[dict[str, Any]]) -> np.dtype:
    """The widest properties come first, and a record is padded to four bytes."""
    kinds = {"rgb": "3u1", "rgba": "4u1"}
    fields = [(part["id"], np.dtype(kinds.get(part["type"], part["type"]))) for part in properties]
    fields.sort(key=lambda field: -field[1].alignment)
    return np.dtype([("geometry", "<f4", (coordinates,)), *fields], align=True)


def write_annotations(points: pd.DataFrame, image: Image, info_path: Path) -> None:
    """Lines from pre to post where partners are known, else points. The other files go beside `info_path`."""
    folder, ids = info_path.parent, points["id"].to_numpy("<u8")
    places = points[["z", "y", "x", *PARTNER_COLUMNS]].to_numpy(float).reshape(-1, 3, 3)
    has_lines = bool(np.isfinite(places[:, 1:]).any())
    places = np.where(np.isnan(places), places[:, :1], places)[:, slice(1, 3) if has_lines else slice(1)]
    places = (px_to_edge(places) + image.offset_px)[..., ::-1]
    codes, types = pd.factorize(points["type"])
    properties: list[dict[str, Any]] = [{"id": "score", "type": "float32"}]
    values = {"score": points["score"].to_numpy(float)}
    if len(types):
        labels = {"enum_values": list(range(len(types) + 1)), "enum_labels": ["", *types]}
        properties, values["type"] = [*properties, {"id": "type", "type": "uint16", **labels}], codes + 1
    records = np.zeros(len(points), record_type(places.shape[1] * 3, properties))
    for name, column in (values | {"geometry": places.reshape(len(points), places.shape[1] * 3)}).items():
        records[name] = column
    sides = [name for name in ("pre_id", "post_id") if name in points]
    neurons = {side: points[side].to_numpy("<u8", na_value=0) for side in sides}

    def listed(rows: np.ndarray) -> bytes:
        return np.array(len(rows), "<u8").tobytes() + records[rows].tobytes() + ids[rows].tobytes()

    def alone(row: int) -> bytes:
        related = (own[row : row + bool(own[row])] for own in neurons.values())
        parts = (np.array(len(part), "<u4").tobytes() + part.tobytes() for part in related)
        return records[row].tobytes() + b"".join(parts)

    lower, size = image.offset_px[::-1], np.array(image.shape[::-1], float)
    dimensions = {
        axis: [side_nm * 1e-9, "m"] for axis, side_nm in zip("xyz", image.voxel_nm[::-1], strict=True)
    }
    info = {
        "@type": ANNOTATIONS_TYPE,
        "dimensions": dimensions,
        "lower_bound": lower.tolist(),
        "upper_bound": (lower + size).tolist(),
        "annotation_type": "line" if has_lines else "point",
        "properties": properties,
        "relationships": [
            {"id": side}
            | _write_index(
                folder / side,
                (
                    (int(neuron), listed(rows))
                    for neuron, rows in pd.Series(own).groupby(own).indices.items()
                    if neuron
                ),
            )
            for side, own in neurons.items()
        ],
        "by_id": _write_index(folder / "by_id", ((key, alone(row)) for row, key in enumerate(ids.tolist()))),
        "spatial": [],
    }
    for level, (grid, cells) in enumerate(
        _spatial_levels(places - lower, size, np.array(image.voxel_nm[::-1]))
    ):
        (folder / (key := f"spatial{level}")).mkdir(exist_ok=True)
        for cell, rows in cells.items():
            (folder / key / "_".join(map(str, cell))).write_bytes(listed(rows))
        stated = {"grid_shape": grid.tolist(), "chunk_size": (size / grid).tolist(), "limit": CELL_LIMIT}
        info["spatial"].append({"key": key} | stated)
    info_path.write_text(json.dumps(info, indent=2) + "\n")
    (folder / STATE).write_text(
        json.dumps(_state(info, image, folder.name, places, ids, values), indent=2) + "\n"
    )


def _spatial_levels(
    places: np.ndarray, size: np.ndarray, voxel_nm: np.ndarray
) -> Iterable[tuple[np.ndarray, dict[tuple[int, ...], np.ndarray]]]:
    """Each level has a random share of what the coarser ones left, in every cell that it touches."""
    left, grid = np.random.default_rng(0).permutation(len(places)), np.ones(3, int)
    for level in range(MOST_LEVELS):
        ends = (places[left] / size * grid).astype(int).clip(0, grid - 1)
        crowd = np.unique(ends[:, 0], axis=0, return_counts=True)[1].max(initial=1)
        taken = len(left) if level == MOST_LEVELS - 1 else len(left) * CELL_LIMIT // crowd
        cells: dict[tuple[int, ...], list[int]] = {}
        for row, low, high in zip(left[:taken], ends.min(1), ends.max(1), strict=False):
            for step in np.ndindex(*(high - low + 1)):
                cells.setdefault(tuple((low + step).tolist()), []).append(row)
        yield grid, {cell: np.array(rows) for cell, rows in cells.items()}
        if not len(left := left[taken:]):
            return
        sides_nm = size * voxel_nm / grid
        grid = grid * np.where(2 * sides_nm > sides_nm.max(), 2, 1)


def _write_index(folder: Path, entries: Iterable[tuple[int, bytes]]) -> dict[str, Any]:
    """In one shard, as a file for each id would be millions."""
    import tensorstore as ts

    contents = dict(entries)
    sharding = {
        "@type": "neuroglancer_uint64_sharded_v1",
        **{"hash": "murmurhash3_x86_128", "preshift_bits": 0, "shard_bits": 0},
        "minishard_bits": (len(contents) // IDS_IN_A_MINISHARD).bit_length(),
        **{"minishard_index_encoding": "raw", "data_encoding": "raw"},
    }
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    index = ts.KvStore.open(
        {"driver": "neuroglancer_uint64_sharded", "base": base, "metadata": sharding}
    ).result()
    with ts.Transaction() as transaction:
        pending = index.with_transaction(transaction)
        for key, content in contents.items():
            pending[key.to_bytes(8)] = content
    return {"key": folder.name, "sharding": sharding}


def _state(
    info: dict[str, Any],
    image: Image,
    name: str,
    places: np.ndarray,
    ids: np.ndarray,
    values: dict[str, np.ndarray],
) -> dict[str, Any]:
    """A few synapses are held in the state itself, so that no server is needed to see them."""
    layers: list[dict[str, Any]] = []
    if (scheme := SOURCES.get(image.volumes[0].reader().variant or "")) and len(image.paths) == 1:
        path = image.paths[0]
        address = str(path) if isinstance(path, Address) else f"{SERVER}/{quote(path.name)}"
        inner = f"/{image.options.dataset.strip('/')}" if image.options.dataset else ""
        layers.append({"type": "image", "name": "image", "source": f"{scheme}://{address}{inner}"})
    are_few = len(ids) <= MOST_IN_STATE
    served = {
        "name": "synapses, served",
        "source": f"precomputed://{SERVER}/{quote(name)}",
        "archived": are_few,
    }
    layers.append({"type": "annotation"} | served)
    if are_few:
        keys = ("pointA", "pointB") if info["annotation_type"] == "line" else ("point",)
        annotations = [
            {
                "type": info["annotation_type"],
                "id": str(key),
                "props": [part[row].item() for part in values.values()],
            }
            | dict(zip(keys, places[row].round(2).tolist(), strict=True))
            for row, key in enumerate(ids.tolist())
        ]
        source = {"url": "local://annotations", "transform": {"outputDimensions": info["dimensions"]}}
        own = {"source": source, "annotationProperties": info["properties"], "annotations": annotations}
        layers.append({"type": "annotation", "name": "synapses"} | own)
    middle = places[0].mean(0) if len(places) else np.add(info["lower_bound"], info["upper_bound"]) / 2
    return {"dimensions": info["dimensions"], "position": middle.tolist(), "layers": layers, "layout": "xy"}
