"""Where the arrays of a Zarr, N5 or Neuroglancer store lie, and what grid each has.

ome-zarr-models and yaozarrs refuse OME-Zarr 0.1 to 0.3 and untyped axes; ngff-zarr needs Dask.
"""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address
from synapse_detect.io.images.formats import WEBKNOSSOS_MARKER
from synapse_detect.io.images.grids import Grid, stated_grid
from synapse_detect.io.images.keys import Keys, subfolders
from synapse_detect.io.images.reader import DATASETS_SHOWN, RAW_DATASETS

MOST_NESTING = 6
_AXES_BEFORE_0_3 = "tczyx"


class Level(NamedTuple):
    """One array of a pyramid."""

    variant: str
    path: Path
    grid: Grid
    scale_index: int | None = None
    extent: dict[str, int] = {}  # noqa: RUF012
    """By axis, where the data ends before the array does."""
    gzipped_chunks: Path | None = None
    """Their folder, where CloudVolume has stored them so."""


class Node(NamedTuple):
    driver: str
    """TensorStore's name for the format."""
    is_array: bool
    attributes: dict[str, Any]


def read_node(keys: Keys, path: Path) -> Node | None:
    if header := keys.header(path / "zarr.json"):
        names = {"_ARRAY_DIMENSIONS": header.get("dimension_names")}
        return Node("zarr3", header["node_type"] == "array", names | header.get("attributes", {}))
    array, attributes = keys.header(path / ".zarray"), keys.header(path / ".zattrs")
    if array or attributes is not None or keys.header(path / ".zgroup"):
        return Node("zarr", bool(array), attributes or {})
    if (header := keys.header(path / "attributes.json")) is not None:
        return Node("n5", "dimensions" in header, header)
    if header := keys.header(path / "info"):
        return Node("neuroglancer_precomputed", False, header)
    return None


def find_levels(keys: Keys, root: Path, dataset: str | None) -> list[Level]:
    """The finest first."""
    path = _below(root, dataset or "")
    if properties := keys.header(root / WEBKNOSSOS_MARKER):
        return _webknossos(root, properties, dataset)
    if levels := _levels_at(keys, path):
        return levels
    if dataset and not path.is_dir() and read_node(keys, path) is None:
        nearest = next((above for above in path.parents if above.is_dir()), root)
        raise InputError(f"{root}: has no dataset {dataset!r}; {_choices(keys, root, nearest)}")
    for _ in range(MOST_NESTING):
        for name in RAW_DATASETS:
            if levels := _levels_at(keys, path / name):
                return levels
        if len(names := subfolders(path)) != 1:
            break
        if levels := _levels_at(keys, path := path / names[0]):
            return levels
    if isinstance(path, Address) and read_node(keys, path) is None:
        raise InputError(
            f"{path}: holds no Zarr, N5 or Neuroglancer volume that may be read; check the address and "
            "the credentials, and download files of other formats"
        )
    raise InputError(f"{path}: is a group, not an image; {_choices(keys, root, path)}")


def _below(root: Path, relative: str) -> Path:
    """A header or an option must not lead out of its store."""
    parts = [part for part in relative.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        raise InputError(f"{root}: has no dataset {relative!r}; name one within it")
    return root.joinpath(*parts)


def _levels_at(keys: Keys, path: Path) -> list[Level]:
    node = read_node(keys, path)
    if node and node.is_array:
        return [_lone_array(keys, path, node)]
    attributes = node.attributes.get("ome", node.attributes) if node else {}
    if node and node.driver == "neuroglancer_precomputed":
        return _precomputed(path, attributes)
    if "bioformats2raw.layout" in attributes and read_node(keys, path / "1") is None:
        return _levels_at(keys, path / "0")
    if node and node.driver != "n5" and "multiscales" in attributes:
        multiscale = attributes["multiscales"][0]
        first = (
            None if "axes" in multiscale else read_node(keys, _below(path, multiscale["datasets"][0]["path"]))
        )
        if not (first and stated_grid(first.attributes).sizes):  # Older funlib leaves the grid to each array.
            return _multiscale(path, multiscale)
    paths = (path / f"s{number}" for number in itertools.count())
    arrays = itertools.takewhile(
        lambda pair: pair[1] and pair[1].is_array, ((p, read_node(keys, p)) for p in paths)
    )
    return [_plain_level(at, array, attributes) for at, array in arrays if array]


def _lone_array(keys: Keys, path: Path, node: Node) -> Level:
    """An array of a pyramid may say nothing itself, not even that x comes first."""
    group: dict[str, Any] = {}
    with suppress(InputError, ValueError):
        group = (read_node(keys, path.parent) or node._replace(attributes={})).attributes
    says_nothing = node.driver != "n5" and not stated_grid(node.attributes).sizes
    for multiscale in group.get("ome", group).get("multiscales", [])[:says_nothing]:
        for level in _multiscale(path.parent, multiscale):
            if level.path == path:
                return level
    return _plain_level(path, node, group if path.name[:1] == "s" and path.name[1:].isdigit() else {})


def _plain_level(path: Path, node: Node, group: dict[str, Any]) -> Level:
    own, factors = stated_grid(node.attributes), node.attributes.get("downsamplingFactors")
    if not own.sizes and (factors or path.name == "s0"):
        own = stated_grid(group | {key: part for key, part in node.attributes.items() if part is not None})
    # Fiji repeats the finest level's voxel size in each of the others.
    if factors and own.sizes and "resolution" not in node.attributes and "transform" not in node.attributes:
        own = own._replace(sizes=np.multiply(own.sizes, factors[: len(own.sizes)]).tolist())
    if node.driver == "n5":
        own = own.reversed()  # N5 lists the fastest axis first, and the reader turns its arrays round.
    if isinstance(cosem := node.attributes.get("transform"), dict) and "scale" in cosem:
        own = Grid(cosem["axes"], cosem["scale"], cosem["units"], cosem.get("translate", ()))
    return Level("N5" if node.driver == "n5" else "Zarr", path, own)


def _multiscale(path: Path, multiscale: dict[str, Any]) -> list[Level]:
    stated = multiscale.get("axes", _AXES_BEFORE_0_3)
    axes: list[Any] = [axis if isinstance(axis, dict) else {"name": axis} for axis in stated]
    names = [{"channel": "c", "time": "t"}.get(axis.get("type", ""), axis["name"]) for axis in axes]
    levels = []
    for level in multiscale["datasets"]:
        sizes, offsets = np.ones(len(axes)), np.zeros(len(axes))
        for owner in (level, multiscale):
            for step in owner.get("coordinateTransformations", []):
                sizes = sizes * step.get("scale", 1)
                offsets = offsets * step.get("scale", 1) + step.get("translation", 0)
        grid = Grid(names, sizes.tolist(), [axis.get("unit") for axis in axes], offsets.tolist())
        levels.append(Level("OME-Zarr", _below(path, level["path"]), grid))
    return levels


def _precomputed(path: Path, info: dict[str, Any]) -> list[Level]:
    if "scales" not in info:
        raise InputError(f"{path}: holds Neuroglancer's {info.get('@type')}, not a volume; give the image")
    levels = []
    for number, scale in enumerate(info["scales"]):
        folder = _below(path, scale["key"])
        is_gzipped = folder.is_dir() and next(folder.iterdir(), folder).suffix == ".gz"
        if is_gzipped and scale["encoding"] != "raw":
            raise InputError(f"{folder}: its chunks are gzipped files; unpack them with gunzip -r")
        offsets = np.multiply(scale["resolution"], scale.get("voxel_offset", 0)).tolist()
        grid = Grid("xyzc", scale["resolution"], (), offsets)
        levels.append(
            Level(
                "Neuroglancer precomputed", path, grid.reversed(), number, {}, folder if is_gzipped else None
            )
        )
    return sorted(levels, key=lambda level: np.prod(level.grid.sizes))


def _webknossos(root: Path, properties: dict[str, Any], name: str | None) -> list[Level]:
    layers = {layer["name"]: layer for layer in properties["dataLayers"]}
    chosen = [name.strip("/")] if name else [key for key in layers if layers[key].get("category") == "color"]
    if len(chosen) != 1 or chosen[0] not in layers:
        raise InputError(f"{root}: has the layers {', '.join(layers)}; choose one with --dataset")
    layer, scale = layers[chosen[0]], properties["scale"]
    if layer["dataFormat"] == "wkw":
        raise InputError(f"{root}: is in the WKW format; convert it to Zarr with webKnossos")
    factor, unit = (scale["factor"], scale.get("unit", "nm")) if isinstance(scale, dict) else (scale, "nm")
    box = layer["boundingBox"]
    ends = np.add(box["topLeft"], [box["width"], box["height"], box["depth"]])
    levels = []
    for level in sorted(layer["mags"], key=lambda level: np.prod(level["mag"])):
        mag = np.broadcast_to(level["mag"], 3).tolist()
        usual = str(mag[0]) if len(set(mag)) == 1 else "-".join(map(str, mag))
        order = level.get("axisOrder") or {"x": 1, "y": 2, "z": 3}
        order = order if 0 in order.values() else {"c": 0} | order
        names, sizes = (
            sorted(order, key=order.__getitem__),
            dict(zip("xyz", np.multiply(factor, mag), strict=True)),
        )
        grid = Grid(names, [sizes.get(axis, 1) for axis in names], [unit])
        extent = dict(zip("XYZ", (-(-ends // mag)).tolist(), strict=True))
        path = _below(root, level.get("path") or f"{layer['name']}/{usual}")
        levels.append(Level("webKnossos", path, grid, None, extent))
    return levels


def _choices(keys: Keys, root: Path, group: Path) -> str:
    node = read_node(keys, group)
    names = [] if node and node.is_array else subfolders(group)[:DATASETS_SHOWN]
    shown = ", ".join((group / name).relative_to(root).as_posix() for name in names)
    return f"choose one with --dataset, such as {shown}" if names else "give an array or an image's group"
