"""detections.csv and synapses.csv, written as the layers come."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import CANDIDATE
from synapse_detect.detection.profiles import ScoredLayer
from synapse_detect.detection.synapses import Found
from synapse_detect.detection.tables import detections_table, synapses_table
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.files import atomic_path, write_table
from synapse_detect.io.images import Image
from synapse_detect.model import Model

if TYPE_CHECKING:
    from synapse_detect.io.segmentation import Segmentation

# A call of pandas takes as long as detecting in a small image, so tables are made of many rows at once.
ROWS_AT_ONCE = 20_000
FROM_TABLE = {"layer": "i8"} | dict.fromkeys(("y", "x", "score", "length_nm", *PARTNER_COLUMNS), "f8")
FROM_RECORD = ("id", "is_outside", "type_example", "outline")
DETECTION = np.dtype([*FROM_TABLE.items(), *((name, CANDIDATE[name]) for name in FROM_RECORD)])
"""Its place counts from the corner of the image's box, and its partners' from that of the whole."""


class Layer(NamedTuple):
    scored: ScoredLayer
    detections: np.ndarray
    """Records of type `DETECTION`: those that count."""
    synapses: np.ndarray
    """As in `Found`, with the low scores."""


@contextmanager
def open_table(path: Path) -> Iterator[IO[str]]:
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        yield file


def write_detections(
    file: IO[str], model: Model, images: Sequence[Image], layers: Iterable[Found], counted_threshold: float
) -> Iterator[Layer]:
    """Write the table, and pass each layer on."""
    for number, batch in enumerate(_in_batches(layers)):
        parts = [found.profiles for found in batch]
        table = detections_table(model, images, [found.layer for found in batch], parts)
        records, rows = np.concatenate([np.empty(0, CANDIDATE), *parts]), np.empty(len(table), DETECTION)
        write_table(table[~records["is_outside"]], file, header=number == 0)
        for name in FROM_TABLE:
            rows[name] = table[name].to_numpy(float, na_value=np.nan)
        for name in FROM_RECORD:
            rows[name] = records[name]
        for found, own in zip(
            batch, np.split(rows, np.cumsum(list(map(len, parts)), dtype=int)), strict=False
        ):
            for name, start in zip(("layer", "y", "x"), images[found.layer.image].corner, strict=True):
                own[name] -= start
            yield Layer(
                found.layer, own[(own["score"] >= counted_threshold) & ~own["is_outside"]], found.synapses
            )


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


class SynapseTable:
    def __init__(
        self, file: IO[str], model: Model, neurons: "Segmentation | None", counted_threshold: float
    ) -> None:
        self._file, self._model, self._neurons = file, model, neurons
        self._counted_threshold = counted_threshold
        self._parts: list[tuple[Image, np.ndarray, np.ndarray]] = []
        self._pairs: list[pd.DataFrame] = []
        self._rows = 0

    def add(self, image: Image, synapses: np.ndarray, counted: np.ndarray) -> None:
        if self._rows >= ROWS_AT_ONCE:
            self._flush()
        self._parts.append((image, synapses, counted))
        self._rows += len(synapses) + 1

    def rows(self, images: Sequence[Image], parts: Sequence[np.ndarray]) -> pd.DataFrame:
        table = synapses_table(self._model, images, parts)
        return self._neurons.with_ids(table) if self._neurons else table

    def finish(self, edges_path: Path) -> None:
        """Write the last rows and, with a segmentation, the connections."""
        self._flush()
        if self._neurons:
            from synapse_detect.io.segmentation import edge_list

            write_table(edge_list(pd.concat(self._pairs)), edges_path)

    def _flush(self) -> None:
        images, parts, counted = list(zip(*self._parts, strict=True)) or ((), (), ())
        table = self.rows(images, parts)
        table.insert(table.columns.get_loc("id"), "counted", np.concatenate([np.empty(0, bool), *counted]))
        if self._neurons:
            is_accepted = table["score"] >= self._counted_threshold
            self._pairs.append(table.loc[is_accepted, ["image", "pre_id", "post_id", "area_um2"]])
        write_table(table, self._file, header=self._file.tell() == 0)
        self._parts, self._rows = [], 0
