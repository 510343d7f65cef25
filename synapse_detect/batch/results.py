"""From a stream of selected layers to the files of a run. Only a few layers are held at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from synapse_detect.batch.audit_places import keeping_places
from synapse_detect.batch.counting_frame import FRAME_COLUMNS, CountingFrame
from synapse_detect.batch.journal import Journal
from synapse_detect.batch.tallies import TYPE_COLUMNS, Tally
from synapse_detect.batch.volumes import ROWS_AT_ONCE, SynapseTable, VolumeCounter
from synapse_detect.config import BlockSettings
from synapse_detect.detection.candidates import CANDIDATE
from synapse_detect.detection.familiarity import clear_and_plausible, familiarity
from synapse_detect.detection.measurements import outlines_nm, type_column
from synapse_detect.detection.profiles import ScoredLayer, detections_table, select_layers, whole_layers
from synapse_detect.detection.synapses import NO_SYNAPSES, Found, find_synapses
from synapse_detect.geometry.blocks import Block, grid, is_volume
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.exports import EXPORTS, OUTLINES, export_detections
from synapse_detect.io.files import atomic_path, readable_path, safe_file_name, write_table
from synapse_detect.io.images import Image
from synapse_detect.io.label_images import label_name, writing_labels
from synapse_detect.model import Model
from synapse_detect.progress import Progress

if TYPE_CHECKING:
    from synapse_detect.io.marks import Marks
    from synapse_detect.io.segmentation import Segmentation

DETECTIONS, SUMMARY, SYNAPSES = "detections.csv", "summary.csv", "synapses.csv"
TYPES, EDGES = "types.csv", "edges.csv"
OVERLAY, LABELS = "overlay", "labels"
EXPORT_NAMES = (*EXPORTS, OVERLAY, LABELS)
MOST_PROFILES = 1000  # Of one whole synapse, in the thinnest layers.
FROM_TABLE = {"layer": "i8"} | dict.fromkeys(("y", "x", "score", "length_nm", *PARTNER_COLUMNS), "f8")
FROM_RECORD = ("id", "is_outside", "is_cut", "type_example", "outline")
FOUND = np.dtype([*FROM_TABLE.items(), *((name, CANDIDATE[name]) for name in FROM_RECORD)])
Layer = tuple[Found, np.ndarray]
"""A selected layer, and its detections as records of type `FOUND`, with those beside the area that counts.

Their places count from the corner of the image's box, and their partners' from that of the whole.
"""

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
    "mean_length_nm": "float",
    "mean_area_um2": "float",
    **FRAME_COLUMNS,
    "animal": "str",
    "group": "str",
    "absent_share": "float",
}


def file_names(images: Sequence[Image], exports: Sequence[str], model: Model, has_neurons: bool) -> list[str]:
    """All that `write_results` writes, the detections first. Of a store, only its header."""
    names = [DETECTIONS, SUMMARY, *([SYNAPSES] if any(map(is_volume, images)) else [])]
    names += [TYPES] * bool(model.type_names) + [EDGES] * (has_neurons and SYNAPSES in names)
    for image in images:
        names += [_density_name(image)] if is_volume(image) else []
        names += [
            f"{folder}/{safe_file_name(image.name)}{export.suffix}"
            for name, export in EXPORTS.items()
            for folder in [name, *[f"{name}/{OUTLINES}"] * bool(export.write_outlines)]
            if name in exports
        ]
        if LABELS in exports:
            names.append(f"{LABELS}/{label_name(image)}" + "/zarr.json" * label_name(image).endswith(".zarr"))
        names += [_overlay_name(image, z) for z in range(image.shape[0] if OVERLAY in exports else 0)]
    return names


def _density_name(image: Image) -> str:
    return f"density/{safe_file_name(image.name)}.density.tif"


def _overlay_name(image: Image, z: int) -> str:
    return f"{OVERLAY}/{readable_path(image.name)}.z{z:0{len(str(image.shape[0] - 1))}}.png"


def write_results(
    folder: Path,
    model: Model,
    images: Sequence[Image],
    journal: Journal,
    scored: Sequence[int],
    threshold: float,
    counted_threshold: float,
    exports: Sequence[str],
    neurons: "Segmentation | None",
    decisions: "Marks | None",
    progress: Progress,
) -> None:
    """Write the results of the images whose indices are in `scored`.

    The tables list the scores from `threshold`. Counts, maps and exports hold those from `counted_threshold`.
    """

    def read_layers() -> Iterator[ScoredLayer]:
        blocks = itertools.chain.from_iterable(map(journal.read, scored))
        return keeping_places(select_layers(model, images, whole_layers(blocks)), model, images, journal)

    layers, marked = read_layers(), 0
    if decisions is not None:
        from synapse_detect.batch.decisions import decided

        layers, marked = decided(read_layers, images, decisions, model.settings), len(decisions.points)
    rows, type_rows = [], []
    ids_each = MOST_PROFILES if model.settings.is_whole else 1
    with ExitStack() as stack:
        detections = stack.enter_context(_open_table(folder / DETECTIONS))
        synapses = None
        if any(is_volume(images[index]) for index in scored):
            synapses = SynapseTable(
                stack.enter_context(_open_table(folder / SYNAPSES)), model, neurons, counted_threshold
            )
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
            if LABELS in exports:
                largest_id = (journal.candidate_count + marked) * ids_each
                own = _with_labels(folder, image, own, largest_id, counted_threshold)
            frame = None if is_volume(image) else CountingFrame(image, journal.tissue(index))
            row, by_type = _write_image(folder, image, own, counter, frame, model, counted_threshold, exports)
            rows.append(
                row
                | {
                    "inverted_share": journal.inverted_share(index),
                    "absent_share": journal.absent_share(index),
                }
            )
            type_rows += by_type
        if synapses is not None:
            synapses.flush()
        if synapses is not None and neurons:
            synapses.write_edges(folder / EDGES)
    for name, own_rows, columns in ((SUMMARY, rows, SUMMARY_COLUMNS), (TYPES, type_rows, TYPE_COLUMNS)):
        if own_rows:
            write_table(pd.DataFrame(own_rows, columns=list(columns)).astype(columns).round(4), folder / name)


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
        records, found = np.concatenate([np.empty(0, CANDIDATE), *parts]), np.empty(len(table), FOUND)
        write_table(table[~records["is_outside"]], file, header=number == 0)
        for name in FOUND.names or ():
            found[name] = (
                table[name].to_numpy(float, na_value=np.nan) if name in FROM_TABLE else records[name]
            )
        corners = np.reshape([images[layer.layer.image].corner for layer in batch], (-1, 3)).astype(int)
        for name, starts in zip(("layer", "y", "x"), corners.repeat(list(map(len, parts)), 0).T, strict=True):
            found[name] -= starts
        yield from zip(batch, np.split(found, np.cumsum(list(map(len, parts)), dtype=int)), strict=False)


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
        points, outlines = np.column_stack([found["y"], found["x"]]), list(_outlines_px(found, image))
        picture = overlay(image, layer.z, points, coverages=coverages, outlines_px=outlines, ids=found["id"])
        write_png(folder / _overlay_name(image, layer.z), picture)
        yield result, listed


def _outlines_px(found: np.ndarray, image: Image) -> np.ndarray:
    return np.column_stack([found["y"], found["x"]])[:, None] + outlines_nm(found) / image.pixel_size_nm


def _with_labels(
    folder: Path, image: Image, layers: Iterable[Layer], largest_id: int, counted_threshold: float
) -> Iterator[Layer]:
    """Write the label image, and pass each layer on."""
    with writing_labels(folder / LABELS, image, largest_id) as add_layer:
        for result, listed in layers:
            found = _counted(listed, counted_threshold)
            add_layer(found["id"], _outlines_px(found, image))
            yield result, listed


def _write_image(
    folder: Path,
    image: Image,
    layers: Iterable[Layer],
    counter: VolumeCounter | None,
    frame: CountingFrame | None,
    model: Model,
    counted_threshold: float,
    exports: Sequence[str],
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Write the image's synapses and points, and return its row of the summary and those of its types."""
    point_formats = [name for name in exports if name in EXPORTS]
    wholes = [NO_SYNAPSES]
    kept, tally, tissue_um2, clarity = [], Tally(model), 0.0, np.zeros(2, int)
    for (layer, _, synapses), listed in layers:
        found = _counted(listed, counted_threshold)
        tally.add_profiles(found)
        tissue_um2 += layer.tissue_um2
        clarity += clear_and_plausible(layer.candidates)
        if counter is not None:
            counter.add(synapses, tally)
        if frame is not None:
            frame.add(found)
        if point_formats:
            kept.append(found)
            wholes.append(synapses[synapses["score"] >= counted_threshold])
    if point_formats:
        profiles = _exported_profiles(model, image, np.concatenate(kept))
        points = profiles if counter is None else counter.table.rows([image], [np.concatenate(wholes)])
        for name in point_formats:
            export_detections(name, points, image.whole, folder / name, profiles)
    volume_um3 = counter.finish(folder / _density_name(image)) if counter is not None else None
    row = {
        "image": image.name,
        "layers": image.shape[0],
        "tissue_um2": tissue_um2,
        "counted_volume_um3": volume_um3,
        **tally.in_all(tissue_um2, volume_um3),
        **familiarity(clarity, model.clear_share),
        "threshold": counted_threshold,
        **(frame.figures() if frame else {}),
        "animal": image.animal,
        "group": image.group,
    }
    return row, [{"image": image.name} | own for own in tally.by_type(tissue_um2, volume_um3)]


def _exported_profiles(model: Model, image: Image, found: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(found[["layer", "y", "x", "score", "id", *PARTNER_COLUMNS]]).rename(
        columns={"layer": "z"}
    )
    table[["z", "y", "x"]] = (table[["z", "y", "x"]] + list(image.corner)).round(1)
    table["pre_z"] = table["post_z"] = table["z"].where(table["pre_y"].notna())
    outlines = pd.Series(list(_outlines_px(found, image) + image.corner[1:]), dtype=object)
    return table.assign(type=type_column(model, found), outline=outlines.where(found["length_nm"] > 0))
