"""The counted tissue of a run, divided into pieces that an audit can draw.

A ring is what lies near a candidate and near no better one. A field is what the rings leave of a small box.
Each synapse's centre lies in exactly one piece, whether or not it ever became a candidate.
"""

import functools
import itertools
from typing import Literal

import numpy as np

from synapse_detect.batch.counting_frame import CountingFrame, Search
from synapse_detect.batch.folder import JOURNAL
from synapse_detect.batch.journal import Journal, open_journal
from synapse_detect.detection.linking import LINK_RADIUS_NM, SECTION_NM
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.coordinates import in_span, px_to_index
from synapse_detect.geometry.row_neighbours import nearest_row, row_pairs
from synapse_detect.study.results import Results
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM

# A field holds about one synapse in neuropil, and can be searched at a glance.
FIELD_NM, WHOLE_FIELD_NM, WHOLE_FIELD_DEPTH_NM = 2000.0, 1500.0, 600.0
LAYERS_APART_NM = 1e6
NO_CANDIDATE = -1
Box = tuple[int, int, int, int, int, int]
"""Half-open z0, y0, x0, z1, y1, x1, in pixels."""
Subset = Literal["framed", "new"]
"""Of the profiles: those in the counting frame, and those with which a counted synapse begins."""


class ImageFrame:
    """The pieces of one image. Points are (n, 3) z, y and x in pixels.

    Attributes:
        candidates: Their points, the best first.
        probabilities: That each is a synapse.
        slabs: Blocks through the depth of a field.
        slab_odds: The sum of the odds of each one's fields.
        subsets: Where each subset is counted.
    """

    def __init__(self, results: Results, search: Search, places: np.ndarray, origins: np.ndarray) -> None:
        facts, self._is_whole = results.record.inputs[search.image], results.is_whole
        self._shape, self._search, self._origins = np.array(facts.shape), search, origins
        self.thickness_nm = facts.section_thickness_nm if search.layers > 1 else None
        step_nm = (self._is_whole and self.thickness_nm) or LAYERS_APART_NM
        self.voxel_nm = np.array([step_nm, *[facts.pixel_size_nm] * 2])
        self.radius_nm = WHOLE_MATCH_RADIUS_NM if self._is_whole else MATCH_RADIUS_NM
        self.subsets: dict[Subset, CountingFrame] = {}
        if self._is_whole:
            self._counted = CountingFrame.of_synapses(search, step_nm, by_centres=True)
        else:
            self._counted, self.subsets["framed"] = CountingFrame(search, guard_nm=0), CountingFrame(search)
            if self.thickness_nm:
                self.subsets["new"] = CountingFrame.of_synapses(search, self.thickness_nm, by_centres=False)
        places = places[np.argsort(-places[:, 3], kind="stable")]
        places = places[self.counts(places[:, :3])]
        self.candidates, self.probabilities = places[:, :3], places[:, 4]
        slab_layers = max(1, round(WHOLE_FIELD_DEPTH_NM / step_nm))
        self.slabs: list[list[Block]] = []
        odds = []
        for _, own in itertools.groupby(search.blocks(), lambda block: (block.z // slab_layers, block[2:])):
            if blocks := [block for block in own if self._counted.area_um2(block)]:
                self.slabs.append(blocks)
                odds.append(self._field_odds(blocks)[0].sum())
        self.slab_odds = np.array(odds)

    def counts(self, points: np.ndarray) -> np.ndarray:
        """(n,) whether each lies in the tissue that is counted, and can be drawn."""
        return self._counted.holds(points)

    def holds(self, candidate: int, box: Box, points: np.ndarray) -> np.ndarray:
        """(n,) whether each lies in the ring of a candidate, or with `NO_CANDIDATE` in the field of a box."""
        reach = self.radius_nm / self.voxel_nm
        is_held = in_span(points, np.array(box[:3]), np.array(box[3:])).all(1)
        if not is_held.any():
            return is_held
        inside, owners = points[is_held], np.full(is_held.sum(), NO_CANDIDATE)
        is_near = in_span(self.candidates, box[:3] - reach, box[3:] + reach).all(1)
        for row in np.flatnonzero(is_near)[::-1]:
            level = np.flatnonzero(np.abs(inside[:, 1] - self.candidates[row, 1]) <= reach[1] + 1)
            gaps_nm = np.linalg.norm((inside[level] - self.candidates[row]) * self.voxel_nm, axis=1)
            owners[level[gaps_nm <= self.radius_nm]] = row
        is_held[is_held] = (owners == candidate) & self.counts(inside)
        return is_held

    def mask(self, candidate: int, box: Box) -> np.ndarray:
        """`holds` for each voxel of the box."""
        shape = np.subtract(box[3:], box[:3]).tolist()
        points = np.indices(shape).reshape(3, -1).T + np.array(box[:3], float)
        return self.holds(candidate, box, points).reshape(shape)

    def ring_box(self, candidate: int) -> Box:
        reach = self.radius_nm / self.voxel_nm
        start, last = (px_to_index(self.candidates[candidate] + side * reach) for side in (-1, 1))
        return tuple(np.r_[start.clip(0), np.minimum(last + 1, self._shape)].tolist())

    def fields(self, slab: int) -> tuple[np.ndarray, np.ndarray]:
        """The (m, 6) boxes of a slab, and the (m,) chance of each among them."""
        odds, down, across = self._field_odds(self.slabs[slab])
        first, last = self.slabs[slab][0].z, self.slabs[slab][-1].z
        boxes = [
            (first, down[y], across[x], last + 1, down[y + 1], across[x + 1])
            for y, x in np.ndindex(odds.shape)
        ]
        return np.array(boxes), odds.ravel() / odds.sum()

    def _field_odds(self, blocks: list[Block]) -> tuple[np.ndarray, ...]:
        """The grid of odds, and its edges. Without the root, one synapse in a sliver would swamp the rest."""
        size_nm = self.voxel_nm[1]
        side_px = (WHOLE_FIELD_NM if self._is_whole else FIELD_NM) / size_nm
        down, across = (
            np.linspace(start, stop, max(1, round((stop - start) / side_px)) + 1).round().astype(int)
            for _, _, start, stop in blocks[0][2:]
        )
        areas_um2 = sum(self._counted.areas_um2(block, down * size_nm, across * size_nm) for block in blocks)
        return np.sqrt(areas_um2), down, across

    @functools.cached_property
    def subset_probabilities(self) -> dict[Subset, np.ndarray]:
        """That each candidate is a profile of the subset. A poor guess widens the interval, and no more."""
        found = {
            name: self.probabilities * frame.clears(self.candidates) for name, frame in self.subsets.items()
        }
        if "new" in found:
            points, before = self.candidates * (1, *self.voxel_nm[1:]), np.zeros(len(self.candidates))
            steps = self.look_backs[points[:, 0].astype(int)]
            for step in (steps, steps + 1):  # Linking bridges a lost section.
                own, other, _ = row_pairs(points - np.outer(step, (1, 0, 0)), points, LINK_RADIUS_NM)
                np.maximum.at(before, own, self.probabilities[other])
            found["new"] *= 1 - before
        return found

    @functools.cached_property
    def look_backs(self) -> np.ndarray:
        """(layers,) how far back a new profile's synapse must be absent. It is new in that many layers.

        Thin layers differ too little for a person to tell where a synapse begins.
        """
        most = max(1, round(SECTION_NM / (self.thickness_nm or SECTION_NM)))
        is_counted, runs = np.zeros(self._search.layers, bool), np.zeros(self._search.layers, int)
        if most > 1:
            for block in self._search.blocks():
                is_counted[block.z] |= self.subsets["new"].area_um2(block) > 0
        for z in np.flatnonzero(is_counted):
            runs[z] = runs[z - 1] + 1
        return runs.clip(1, most)

    def scale(self, subset: Subset, z: int | np.ndarray) -> float | np.ndarray:
        """What one profile of a subset adds to its count."""
        return 1 / self.look_backs[z] if subset == "new" else 1.0

    def expected(self, subset: Subset | None = None) -> float:
        """The count that the probabilities give."""
        if subset is None:
            return float(self.probabilities.sum())
        if subset not in self.subsets:
            return 0.0
        return float(
            (self.subset_probabilities[subset] * self.scale(subset, self.candidates[:, 0].astype(int))).sum()
        )

    def are_trained(self, points: np.ndarray) -> np.ndarray:
        """(n,) whether each lies in a block that trained the model."""
        found = np.zeros(len(points), bool)
        for block, own in self._search.homes(points):
            found[own] = block in self._trained
        return found

    @functools.cached_property
    def _trained(self) -> set[Block]:
        """The blocks with examples of the model. A namesake of a training image has no synapses at those."""
        examples = self._origins[in_span(self._origins[:, :3], 0, self._shape).all(1)]
        marks = examples[examples[:, 3] > 0, :3]
        marks_nm, likely_nm = (
            np.pad(points * self.voxel_nm, ((0, 0), (1, 0)))
            for points in (marks[self.counts(marks)], self.candidates[self.probabilities >= 0.5])
        )
        if not len(marks_nm) or nearest_row(marks_nm, likely_nm, self.radius_nm / 2, 3).is_found.mean() < 0.4:
            return set()
        blocks = {block for block, _ in self._search.homes(examples[:, :3])}
        if not self._is_whole:
            return blocks
        layers = range(min(blocks).z, max(blocks).z + 1)
        return {
            Block(self._search.image, z, *spans) for spans in {block[2:] for block in blocks} for z in layers
        }


def read_frames(results: Results) -> list[ImageFrame]:
    path = results.folder / JOURNAL
    lacking = InputError(
        f"{results.folder}: lacks the scores that an audit needs; run detect with --overwrite"
    )
    # Results without this column have no guard band along padding, so the pieces would not fill their frame.
    if not path.is_file() or "short_share" not in results.written_columns:
        raise lacking
    frames = []
    with open_journal(path, [image.work for image in results.record.inputs]) as journal:
        for number, facts in enumerate(results.record.inputs):
            if (kept := journal.places(number)) is None:
                raise lacking
            frames.append(
                ImageFrame(results, _search(journal, number, facts.shape[0], facts.pixel_size_nm), *kept)
            )
    return frames


def _search(journal: Journal, number: int, layers: int, pixel_size_nm: float) -> Search:
    coverages = journal.coverages(number)
    rows, columns = (
        sorted(set(axis), key=lambda span: span.core_start)
        for axis in zip(*(block[2:] for block in coverages), strict=True)
    )
    return Search(number, layers, rows, columns, pixel_size_nm, coverages.__getitem__)
