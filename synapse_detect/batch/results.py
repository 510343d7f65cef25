"""From the scores in the journal to the files of a run. Only a few layers are held at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from synapse_detect.batch.audit_places import keeping_places
from synapse_detect.batch.counting_frame import CountingFrame, Search
from synapse_detect.batch.disector import Disector
from synapse_detect.batch.exports import (
    LABELS,
    OVERLAY,
    export_files,
    with_labels,
    with_overlays,
    with_points,
)
from synapse_detect.batch.journal import Journal
from synapse_detect.batch.tables import Layer, SynapseTable, open_table, write_detections
from synapse_detect.batch.tallies import Extents, Tally
from synapse_detect.detection.familiarity import clear_and_plausible, familiarity
from synapse_detect.detection.profiles import ScoredLayer, select_layers, whole_layers
from synapse_detect.detection.synapses import find_synapses
from synapse_detect.geometry.blocks import grid, is_volume
from synapse_detect.io.exports import EXPORTS
from synapse_detect.io.files import safe_file_name, write_table
from synapse_detect.io.images import Image
from synapse_detect.io.images.tiff import write_calibrated_tiff
from synapse_detect.model import Model
from synapse_detect.progress import Progress

if TYPE_CHECKING:
    from synapse_detect.io.marks import Marks
    from synapse_detect.io.segmentation import Segmentation

DETECTIONS, SUMMARY, SYNAPSES = "detections.csv", "summary.csv", "synapses.csv"
TYPES, EDGES = "types.csv", "edges.csv"
EXPORT_NAMES = (*EXPORTS, OVERLAY, LABELS)
MOST_PROFILES = 1000  # Of one whole synapse, in the thinnest layers.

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
    "framed_profiles": "Int64",
    "frame_um2": "float",
    "framed_profiles_per_um2": "float",
    "size_frequency_per_um3": "float",
    "animal": "str",
    "group": "str",
    "absent_share": "float",
    "short_share": "float",
    "long_share": "float",
}
TYPE_COLUMNS = {"image": "str", "type": "str"} | {
    name: SUMMARY_COLUMNS[name]
    for name in (
        *("profiles", "profiles_per_um2", "synapses", "counted_synapses", "synapses_per_um3"),
        *("mean_length_nm", "mean_area_um2", "framed_profiles", "framed_profiles_per_um2"),
    )
}


@dataclass(frozen=True)
class ResultWriter:
    """Tables list the scores from `threshold`; counts, maps and exports those from `counted_threshold`."""

    model: Model
    images: Sequence[Image]
    threshold: float
    counted_threshold: float
    exports: Sequence[str]
    neurons: "Segmentation | None"
    decisions: "Marks | None"

    def file_names(self, indices: Iterable[int]) -> list[str]:
        """All that `write` writes for these images, the detections first."""
        images = [self.images[index] for index in indices]
        names = [DETECTIONS, SUMMARY, *[SYNAPSES] * any(map(is_volume, images))]
        names += [TYPES] * bool(self.model.type_names)
        names += [EDGES] * (self.neurons is not None and SYNAPSES in names)
        for image in images:
            names += [_density_name(image)] * is_volume(image) + export_files(image, self.exports)
        return names

    def write(self, folder: Path, journal: Journal, indices: Sequence[int], progress: Progress) -> None:
        model, images, rows, type_rows = self.model, self.images, [], []
        candidates = sum(map(journal.candidate_count, indices))
        candidates += 0 if self.decisions is None else len(self.decisions.points)
        largest_id = candidates * (MOST_PROFILES if model.settings.is_whole else 1)
        with ExitStack() as stack:
            file, table = stack.enter_context(open_table(folder / DETECTIONS)), None
            if any(is_volume(images[index]) for index in indices):
                synapses = stack.enter_context(open_table(folder / SYNAPSES))
                table = SynapseTable(synapses, model, self.neurons, self.counted_threshold)
            selected = self._selected(journal, indices)
            found = find_synapses(model, images, selected, self.threshold, self.counted_threshold)
            layers = write_detections(file, model, images, found, self.counted_threshold)
            layers = _reporting(layers, sum(images[index].shape[0] for index in indices), progress)
            for index, own in itertools.groupby(layers, lambda layer: layer.scored.image):
                image = images[index]
                spans = grid(image, model.settings.grid)
                search = Search(index, image.shape[0], *spans, image.pixel_size_nm, journal.coverage)
                own_table = table if is_volume(image) else None
                exported = self._exporting(own, folder, search, own_table, largest_id)
                row, by_type = self._count(exported, folder, search, own_table)
                rows.append(row | journal.shares(index))
                type_rows += by_type
            if table is not None:
                table.finish(folder / EDGES)
        for name, own_rows, columns in ((SUMMARY, rows, SUMMARY_COLUMNS), (TYPES, type_rows, TYPE_COLUMNS)):
            if own_rows:
                write_table(
                    pd.DataFrame(own_rows, columns=list(columns)).astype(columns).round(4), folder / name
                )

    def _selected(self, journal: Journal, indices: Sequence[int]) -> Iterator[ScoredLayer]:
        def read_layers() -> Iterator[ScoredLayer]:
            blocks = itertools.chain.from_iterable(map(journal.read, indices))
            layers = select_layers(self.model, self.images, whole_layers(blocks))
            return keeping_places(layers, self.model, self.images, journal)

        if self.decisions is None:
            return read_layers()
        from synapse_detect.batch.decisions import decided

        return decided(read_layers, self.images, self.decisions, self.model)

    def _exporting(
        self,
        layers: Iterable[Layer],
        folder: Path,
        search: Search,
        table: SynapseTable | None,
        largest_id: int,
    ) -> Iterable[Layer]:
        image = self.images[search.image]
        if OVERLAY in self.exports:
            layers = with_overlays(layers, folder, image, search)
        if LABELS in self.exports:
            layers = with_labels(layers, folder, image, largest_id)
        if formats := [name for name in EXPORTS if name in self.exports]:
            layers = with_points(layers, folder, image, formats, self.model, table, self.counted_threshold)
        return layers

    def _count(
        self, layers: Iterable[Layer], folder: Path, search: Search, table: SynapseTable | None
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """An image's row of the summary, and those of its types. A stack's synapses are listed and mapped."""
        image, frame, disector = self.images[search.image], CountingFrame(search), None
        if table and image.section_thickness_nm:
            disector = Disector(search, image.section_thickness_nm, self.model.settings.is_whole, image.area)
        tally, tissue_um2, clarity = Tally(self.model), 0.0, np.zeros(2, int)
        for scored, found, synapses in layers:
            tally.add_profiles(found, frame.clears(np.column_stack([found["layer"], found["y"], found["x"]])))
            tissue_um2 += scored.tissue_um2
            clarity += clear_and_plausible(scored.candidates)
            if table and disector and len(synapses):
                is_accepted = synapses["score"] >= self.counted_threshold
                accepted, counted = synapses[is_accepted], np.zeros(len(synapses), bool)
                counted[is_accepted] = disector.add(accepted)
                table.add(image, synapses, counted)
                tally.add_synapses(accepted, counted[is_accepted], disector.size_weights(synapses[counted]))
        if disector:
            cell_um = tuple(disector.cell_nm / 1e3)
            write_calibrated_tiff(folder / _density_name(image), disector.density_map(), cell_um, "um")
        frame_um2 = sum(map(frame.area_um2, search.blocks()))
        extents = Extents(tissue_um2, frame_um2, disector.volume_um3 if disector else None)
        row = {
            "image": image.name,
            "layers": image.shape[0],
            **tally.in_all(extents),
            **familiarity(clarity, self.model.clear_share),
            "threshold": self.counted_threshold,
            "animal": image.animal,
            "group": image.group,
        }
        return row, [{"image": image.name} | own for own in tally.by_type(extents)]


def _density_name(image: Image) -> str:
    return f"density/{safe_file_name(image.name)}.density.tif"


def _reporting(layers: Iterable[Layer], total: int, progress: Progress) -> Iterator[Layer]:
    for done, layer in enumerate(layers, start=1):
        yield layer
        progress("Writing", done, total)
