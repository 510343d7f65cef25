"""The exports of one image. Each takes the stream of its layers, writes its files and passes them on."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.batch.counting_frame import Search
from synapse_detect.batch.tables import Layer, SynapseTable
from synapse_detect.detection.measurements import outlines_nm, type_column
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.exports import EXPORTS, OUTLINES, export_detections
from synapse_detect.io.files import readable_path, safe_file_name
from synapse_detect.io.images import Image
from synapse_detect.io.label_images import label_name, writing_labels
from synapse_detect.model import Model

OVERLAY, LABELS = "overlay", "labels"


def export_files(image: Image, exports: Sequence[str]) -> list[str]:
    """Of a store, only its header."""
    names = [
        f"{folder}/{safe_file_name(image.name)}{export.suffix}"
        for name, export in EXPORTS.items()
        for folder in [name, *[f"{name}/{OUTLINES}"] * bool(export.write_outlines)]
        if name in exports
    ]
    if LABELS in exports:
        names.append(f"{LABELS}/{label_name(image)}" + "/zarr.json" * label_name(image).endswith(".zarr"))
    return names + [_overlay_name(image, z) for z in range(image.shape[0] if OVERLAY in exports else 0)]


def with_overlays(layers: Iterable[Layer], folder: Path, image: Image, search: Search) -> Iterator[Layer]:
    from synapse_detect.report.pictures import overlay, write_png

    for layer in layers:
        z, found = layer.scored.z, layer.detections
        blocks = (Block(search.image, z, *spans) for spans in itertools.product(search.rows, search.columns))
        coverages = ((block, search.coverage(block)) for block in blocks)
        points, outlines = np.column_stack([found["y"], found["x"]]), list(_outlines_px(found, image))
        picture = overlay(image, z, points, coverages=coverages, outlines_px=outlines, ids=found["id"])
        write_png(folder / _overlay_name(image, z), picture)
        yield layer


def with_labels(layers: Iterable[Layer], folder: Path, image: Image, largest_id: int) -> Iterator[Layer]:
    with writing_labels(folder / LABELS, image, largest_id) as add_layer:
        for layer in layers:
            add_layer(layer.detections["id"], _outlines_px(layer.detections, image))
            yield layer


def with_points(
    layers: Iterable[Layer],
    folder: Path,
    image: Image,
    formats: Sequence[str],
    model: Model,
    table: SynapseTable | None,
    counted_threshold: float,
) -> Iterator[Layer]:
    """The points are the synapses if there is a `table` of them, and else the profiles."""
    detections, synapses = [], []
    for layer in layers:
        detections.append(layer.detections)
        synapses.append(layer.synapses[layer.synapses["score"] >= counted_threshold])
        yield layer
    profiles = _profiles(model, image, np.concatenate(detections))
    points = profiles if table is None else table.rows([image], [np.concatenate(synapses)])
    for name in formats:
        export_detections(name, points, image.whole, folder / name, profiles)


def _overlay_name(image: Image, z: int) -> str:
    return f"{OVERLAY}/{readable_path(image.name)}.z{z:0{len(str(image.shape[0] - 1))}}.png"


def _outlines_px(found: np.ndarray, image: Image) -> np.ndarray:
    return np.column_stack([found["y"], found["x"]])[:, None] + outlines_nm(found) / image.pixel_size_nm


def _profiles(model: Model, image: Image, found: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(found[["layer", "y", "x", "score", "id", *PARTNER_COLUMNS]])
    table = table.rename(columns={"layer": "z"})
    table[["z", "y", "x"]] = (table[["z", "y", "x"]] + list(image.corner)).round(1)
    table["pre_z"] = table["post_z"] = table["z"].where(table["pre_y"].notna())
    outlines = pd.Series(list(_outlines_px(found, image) + image.corner[1:]), dtype=object)
    return table.assign(type=type_column(model, found), outline=outlines.where(found["length_nm"] > 0))
