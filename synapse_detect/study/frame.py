"""The counted tissue of a run, divided into pieces that an audit can draw.

A ring is what lies near a candidate and near no better one. A field is what the rings leave of a small box.
Each synapse's centre lies in exactly one piece, whether or not it ever became a candidate.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synapse_detect.batch.folder import JOURNAL
from synapse_detect.batch.journal import open_journal
from synapse_detect.detection.coverage import cell_counts, unpack_coverage
from synapse_detect.detection.linking import GUARD_NM
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.coordinates import in_span, px_to_edge, px_to_index
from synapse_detect.geometry.row_neighbours import nearest_row
from synapse_detect.study.results import Results
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM

# A field holds about one synapse in neuropil, and can be searched at a glance.
FIELD_NM, WHOLE_FIELD_NM, WHOLE_FIELD_DEPTH_NM = 2000.0, 1500.0, 600.0
LAYERS_APART_NM = 1e6
NO_CANDIDATE = -1
Box = tuple[int, int, int, int, int, int]
"""Half-open z0, y0, x0, z1, y1, x1, in pixels."""


class Sheet(NamedTuple):
    """One layer of a block."""

    block: Block
    tissue_um2: float
    coverage: bytes | None


def _corner(sheet: Sheet) -> tuple[int, int]:
    return sheet.block.rows.core_start, sheet.block.columns.core_start


class ImageFrame:
    """The pieces of one image. Points are (n, 3) z, y and x in pixels.

    Attributes:
        candidates: Their points, the best first.
        probabilities: That each is a synapse.
        expected: The sum of all probabilities, in the tissue that trained the model too.
        slabs: Blocks through the depth of a field, without the tissue that trained the model.
    """

    def __init__(
        self, results: Results, number: int, sheets: Sequence[Sheet], places: np.ndarray, origins: np.ndarray
    ) -> None:
        facts, self._is_whole = results.record.inputs[number], results.is_whole
        self._shape, size_nm = np.array(facts.shape), facts.pixel_size_nm
        thickness_nm = (self._is_whole and facts.section_thickness_nm) or LAYERS_APART_NM
        self.voxel_nm = np.array([thickness_nm, size_nm, size_nm])
        self.radius_nm = WHOLE_MATCH_RADIUS_NM if self._is_whole else MATCH_RADIUS_NM
        guard = np.array([max(1, round(GUARD_NM / thickness_nm)), *[GUARD_NM / size_nm + 0.5] * 2])
        self._start, self._stop = guard * self._is_whole, self._shape - (guard - (0, 1, 1)) * self._is_whole
        self._core_starts = [np.unique(starts) for starts in zip(*map(_corner, sheets), strict=True)]
        self._sheets = {
            (sheet.block.z, *_corner(sheet)): sheet
            for sheet in sheets
            if sheet.tissue_um2 and self._start[0] <= sheet.block.z < self._stop[0]
        }
        self._counted = functools.lru_cache(256)(self._unpack)
        places = places[np.argsort(-places[:, 3], kind="stable")].astype(float)
        places = places[self.counts(places[:, :3])]
        self.expected, all_um2 = float(places[:, 4].sum()), self._area_um2()
        for key in self._trained(origins, places[places[:, 4] >= 0.5, :3]):
            self._sheets.pop(key, None)
        self.trained_share = 1 - self._area_um2() / all_um2 if all_um2 else 0.0
        if self.trained_share:
            places = places[self.counts(places[:, :3])]
        self.candidates, self.probabilities = places[:, :3], places[:, 4]
        self._slab_layers = max(1, round(WHOLE_FIELD_DEPTH_NM / thickness_nm))
        slabs = defaultdict(list)
        for (z, *corner), sheet in self._sheets.items():
            slabs[z // self._slab_layers, *corner].append(sheet)
        self.slabs = list(slabs.values())

    def counts(self, points: np.ndarray) -> np.ndarray:
        """(n,) whether each lies in the tissue that is counted, and can be drawn."""
        counted = in_span(points, self._start, self._stop).all(1)
        rows = np.flatnonzero(counted)
        keys = self._keys(points[rows])  # Sorting these as rows would take several times as long.
        _, firsts, owners = np.unique(
            keys @ (self._shape[1:].prod(), self._shape[2], 1), return_index=True, return_inverse=True
        )
        keys, groups = keys[firsts], np.split(rows[np.argsort(owners)], np.bincount(owners).cumsum())
        for key, own in zip(map(tuple, keys.tolist()), groups, strict=False):
            if key not in self._sheets:
                counted[own] = False
            elif self._sheets[key].coverage is not None:
                cells = self._counted(key)
                shares = (px_to_edge(points[own, 1:]) - key[1:]) / self._sheets[key].block.core_shape
                counted[own] = cells[tuple((shares * cells.shape).astype(int).T)]
        return counted

    def holds(self, candidate: int, box: Box, points: np.ndarray) -> np.ndarray:
        """(n,) whether each lies in the ring of a candidate, or with `NO_CANDIDATE` in the field of a box."""
        reach = self.radius_nm / self.voxel_nm
        is_held = in_span(points, np.array(box[:3]), np.array(box[3:])).all(1)
        if not is_held.any():
            return is_held
        inside, owners = points[is_held], np.full(is_held.sum(), NO_CANDIDATE)
        is_near = in_span(self.candidates, box[:3] - reach, box[3:] + reach).all(1)
        for row in np.flatnonzero(is_near)[::-1]:
            gaps_nm = np.linalg.norm((inside - self.candidates[row]) * self.voxel_nm, axis=1)
            owners[gaps_nm <= self.radius_nm] = row
        is_held[is_held] = (owners == candidate) & self.counts(inside)
        return is_held

    def ring_box(self, candidate: int) -> Box:
        reach = self.radius_nm / self.voxel_nm
        start, last = (px_to_index(self.candidates[candidate] + side * reach) for side in (-1, 1))
        return tuple(np.r_[start.clip(0), np.minimum(last + 1, self._shape)].tolist())

    def fields(self, slab: int) -> tuple[np.ndarray, np.ndarray]:
        """The (m, 6) boxes of a slab, and the (m,) share of its tissue in each."""
        sheets = self.slabs[slab]
        block, side_px = sheets[0].block, (WHOLE_FIELD_NM if self._is_whole else FIELD_NM) / self.voxel_nm[1]
        cells = tuple(max(1, round(length / side_px)) for length in block.core_shape)
        tissue = sum(unpack_coverage(sheet.coverage, cells).counted for sheet in sheets) + np.full(
            cells, 1e-9
        )
        down, across = (
            np.linspace(span.core_start, span.core_stop, count + 1).round().astype(int)
            for span, count in zip((block.rows, block.columns), cells, strict=True)
        )
        first, last = sheets[0].block.z, sheets[-1].block.z
        boxes = [
            (first, down[y], across[x], last + 1, down[y + 1], across[x + 1]) for y, x in np.ndindex(cells)
        ]
        return np.array(boxes), tissue.ravel() / tissue.sum()

    def _area_um2(self) -> float:
        return sum(sheet.tissue_um2 for sheet in self._sheets.values())

    def _keys(self, points: np.ndarray) -> np.ndarray:
        z, *pixels = px_to_index(points).T
        corners = (
            starts[np.searchsorted(starts, at, "right") - 1]
            for starts, at in zip(self._core_starts, pixels, strict=True)
        )
        return np.column_stack([z, *corners])

    def _unpack(self, key: tuple[int, int, int]) -> np.ndarray:
        block, _, coverage = self._sheets[key]
        return unpack_coverage(coverage, cell_counts(block, self.voxel_nm[1])).counted >= 0.5

    def _trained(self, origins: np.ndarray, likely: np.ndarray) -> set[tuple[int, int, int]]:
        """The sheets with examples of the model. A namesake of a training image has no synapses at those."""
        marks = origins[origins[:, 3] > 0, :3]
        marks_nm, likely_nm = (
            np.pad(points * self.voxel_nm, ((0, 0), (1, 0))) for points in (marks[self.counts(marks)], likely)
        )
        if not len(marks_nm) or nearest_row(marks_nm, likely_nm, self.radius_nm / 2, 3).is_found.mean() < 0.4:
            return set()
        keys = set(
            map(tuple, self._keys(origins[in_span(origins[:, :3], 0, self._shape).all(1), :3]).tolist())
        )
        if not self._is_whole:
            return keys
        layers = range(min(keys)[0], max(keys)[0] + 1)
        return {(z, top, left) for top, left in {key[1:] for key in keys} for z in layers}


def read_frames(results: Results) -> list[ImageFrame]:
    path, frames = results.folder / JOURNAL, []
    lacking = InputError(
        f"{results.folder}: lacks the scores that an audit needs; run detect with --overwrite"
    )
    if not path.is_file() or results.record.counted_threshold is None:
        raise lacking
    with open_journal(path, [image.work for image in results.record.inputs]) as journal:
        for number in range(len(results.record.inputs)):
            if (kept := journal.places(number)) is None:
                raise lacking
            frames.append(ImageFrame(results, number, [Sheet(*row) for row in journal.tissue(number)], *kept))
    return frames
