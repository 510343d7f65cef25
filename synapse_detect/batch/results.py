"""From a stream of selected layers to the files of a run. Only a few layers are held at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from synapse_detect.batch.journal import Journal
from synapse_detect.batch.volumes import ROWS_AT_ONCE, SynapseTable, VolumeCounter
from synapse_detect.config import BlockSettings
from synapse_detect.detection.familiarity import clear_and_plausible, familiarity
from synapse_detect.detection.profiles import detections_table, select_layers, whole_layers
from synapse_detect.detection.synapses import Found, find_synapses
from synapse_detect.geometry.blocks import Block, grid, is_volume
from synapse_detect.io.exports import EXPORTS, export_detections, safe_file_name
from synapse_detect.io.files import atomic_path, write_table
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.progress import Progress

DETECTIONS, SUMMARY, SYNAPSES = "detections.csv", "summary.csv", "synapses.csv"
OVERLAY = "overlay"
EXPORT_NAMES = (*EXPORTS, OVERLAY)
FOUND = np.dtype(
    [("layer", "i8"), ("is_outside", "?")] + [(name, "f8") for name in ("y", "x", "score", "y_nm", "x_nm")]
)
Layer = tuple[Found, np.ndarray]
"""A selected layer, and its detections as records of type `FOUND`, with those beside the area that counts."""

SUMMARY_COLUMNS = {
    "image": "str",
    "layers": "int",
    "profiles": "int",
    "tissue_um2": "float",
    "profiles_per_um2": "float",
    "synapses": "Int64",
    "counted_synapses": "Int64",
    "counted_volume_um3": "float",
    "synapses_per_um3": "float",
    "familiarity": "float",
    "familiarity_patches": "int",
    "threshold": "float",
    "inverted_share": "float",
}


def file_names(images: Sequence[Image], exports: Sequence[str]) -> list[str]:
    """All that `write_results` writes, the detections first."""
    names = [DETECTIONS, SUMMARY, *([SYNAPSES] if any(map(is_volume, images)) else [])]
    for image in images:
        names += [_density_name(image)] if is_volume(image) else []
        names += [
            f"{name}/{safe_file_name(image.name)}{export.suffix}"
            for name, export in EXPORTS.items()
            if name in exports
        ]
        names += [_overlay_name(image, z) for z in range(image.shape[0] if OVERLAY in exports else 0)]
    return names


def _density_name(image: Image) -> str:
    return f"density/{safe_file_name(image.name)}.density.tif"


def _overlay_name(image: Image, z: int) -> str:
    return f"{OVERLAY}/{safe_file_name(image.name)}.z{z:0{len(str(image.shape[0] - 1))}}.png"


def write_results(
    folder: Path,
    model: Model,
    images: Sequence[Image],
    journal: Journal,
    scored: Sequence[int],
    threshold: float,
    counted_threshold: float,
    exports: Sequence[str],
    progress: Progress,
) -> None:
    """Write the results of the images whose indices are in `scored`.

    The tables list the scores from `threshold`. Counts, maps and exports hold those from `counted_threshold`.
    """
    layers = select_layers(
        model, images, whole_layers(itertools.chain.from_iterable(map(journal.read, scored)))
    )
    rows = []
    with ExitStack() as stack:
        detections = stack.enter_context(_open_table(folder / DETECTIONS))
        synapses = None
        if any(is_volume(images[index]) for index in scored):
            synapses = SynapseTable(stack.enter_context(_open_table(folder / SYNAPSES)), model)
        listed = find_synapses(model, images, layers, threshold, counted_threshold)
        found = _write_detections(detections, model, images, listed)
        found = _reporting(found, sum(images[index].shape[0] for index in scored), progress)
        for index, group in itertools.groupby(found, lambda pair: pair[0].layer.image):
            image, counter = images[index], None
            if synapses is not None and is_volume(image):
                counter = VolumeCounter(image, index, journal, model.settings, synapses)
            own: Iterable[Layer] = group
            if OVERLAY in exports:
                own = _with_overlays(folder, image, own, journal, model.settings.grid, counted_threshold)
            row = _write_image(folder, image, own, counter, model.clear_share, counted_threshold, exports)
            rows.append(row | {"inverted_share": journal.inverted_share(index)})
        if synapses is not None:
            synapses.flush()
    summary = pd.DataFrame(rows, columns=list(SUMMARY_COLUMNS)).astype(SUMMARY_COLUMNS)
    write_table(summary.round(4), folder / SUMMARY)


@contextmanager
def _open_table(path: Path) -> Iterator[IO[str]]:
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        yield file


def _reporting(layers: Iterable[Layer], total: int, progress: Progress) -> Iterator[Layer]:
    for done, layer in enumerate(layers, start=1):
        yield layer
        progress("Writing", done, total)


def _write_detections(
    file: IO[str], model: Model, images: Sequence[Image], layers: Iterable[Found]
) -> Iterator[Layer]:
    """Write the table, and pass each layer on with its rows."""
    for number, batch in enumerate(_in_batches(layers)):
        parts = [layer.profiles for layer in batch]
        table = detections_table(model, images, [layer.layer for layer in batch], parts)
        are_outside = [part["is_outside"] for part in parts]
        is_outside = np.concatenate([np.empty(0, bool), *are_outside])
        write_table(table[~is_outside], file, header=number == 0)
        found = table.assign(is_outside=is_outside)[list(FOUND.names or ())].to_records(index=False)
        ends = np.cumsum(list(map(len, are_outside)), dtype=int)
        yield from zip(batch, np.split(np.asarray(found, FOUND), ends), strict=False)


def _in_batches(layers: Iterable[Found]) -> Iterator[list[Found]]:
    batch: list[Found] = []
    rows = 0
    for layer in layers:
        if rows >= ROWS_AT_ONCE:
            yield batch
            batch, rows = [], 0
        batch.append(layer)
        rows += len(layer.layer.candidates) + len(layer.profiles) + 1
    yield batch


def _counted(listed: np.ndarray, counted_threshold: float) -> np.ndarray:
    return listed[(listed["score"] >= counted_threshold) & ~listed["is_outside"]]


def _with_overlays(
    folder: Path,
    image: Image,
    layers: Iterable[Layer],
    journal: Journal,
    settings: BlockSettings,
    counted_threshold: float,
) -> Iterator[Layer]:
    """Write the overlay of each layer, and pass the layer on."""
    from synapse_detect.report.pictures import overlay, write_png

    for result, listed in layers:
        layer, found = result.layer, _counted(listed, counted_threshold)
        blocks = (Block(layer.image, layer.z, *spans) for spans in itertools.product(*grid(image, settings)))
        coverages = ((block, journal.coverage(block)) for block in blocks)
        picture = overlay(image, layer.z, np.column_stack([found["y"], found["x"]]), coverages=coverages)
        write_png(folder / _overlay_name(image, layer.z), picture)
        yield result, listed


def _write_image(
    folder: Path,
    image: Image,
    layers: Iterable[Layer],
    counter: VolumeCounter | None,
    clear_share: float,
    counted_threshold: float,
    exports: Sequence[str],
) -> dict[str, Any]:
    """Write the image's synapses and points, and return its row of the summary."""
    point_formats = [name for name in exports if name in EXPORTS]
    kept, profiles, tissue_um2, clarity = [], 0, 0.0, np.zeros(2, int)
    for (layer, _, synapses), listed in layers:
        found = _counted(listed, counted_threshold)
        profiles += len(found)
        tissue_um2 += layer.tissue_um2
        clarity += clear_and_plausible(layer.candidates)
        if counter is not None:
            counter.add(synapses, counted_threshold)
        if point_formats:
            kept.append(found)
    for name in point_formats:
        points = pd.DataFrame(np.concatenate(kept)).rename(columns={"layer": "z"})
        export_detections(name, points, image, folder / name)
    return {
        "image": image.name,
        "layers": image.shape[0],
        "profiles": profiles,
        "tissue_um2": tissue_um2,
        "profiles_per_um2": profiles / (tissue_um2 or math.nan),
        **familiarity(clarity, clear_share),
        "threshold": counted_threshold,
    } | (counter.finish(folder / _density_name(image)) if counter is not None else {})
