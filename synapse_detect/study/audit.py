"""Check a random sample of a run, to correct its count."""

import functools
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, atomic_path, reading
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, MarkOptions
from synapse_detect.study.frame import Subset, read_frames
from synapse_detect.study.intervals import Interval, around
from synapse_detect.study.marked import MarkedTissue
from synapse_detect.study.results import Results
from synapse_detect.study.sample import Answers, Draw, animal_numbers, draw

AUDITS, FORMAT = "audits", 2
DEFAULT_SIZE, LEAST_SIZE, MOST_SIZE = 300, 30, 100_000
# With fewer, the audit's own error would often hide a loss of a third.
SIZE_PER_GROUP = 450
CONTEXT_NM, CONTEXT_DEPTH_NM = 500.0, 200.0


class Stored(BaseModel):
    """A file in `AUDITS`. It holds all that an estimate needs."""

    format: int = FORMAT
    run: str
    seed: int
    saved_s: float = 0
    expected: list[float]
    expected_in: dict[Subset, list[float]] = {}
    trained_share: list[float] = []
    """Only in format 1, which drew nothing in the tissue that trained the model."""
    answers_from: list[str] = []
    draws: list[Draw] = []

    def answers(self, results: Results) -> dict[Subset | None, Answers]:
        """For all synapses and for the subsets, as far as they are enough for an interval."""
        animals = animal_numbers(results.summary)
        found = {
            subset: Answers(self.draws, expected, animals, subset)
            for subset, expected in [(None, self.expected), *self.expected_in.items()]
        }
        return {
            subset: own
            for subset, own in found.items()
            if own.count + own.unmarked >= LEAST_SIZE and (subset != "new" or own.count >= own.unmarked)
        }


def stored_audits(results: Results) -> list[Stored]:
    """Those of this run, the latest last."""
    found = []
    for path in (results.folder / AUDITS).glob(f"{results.identity}-seed*.json"):
        with reading(path, "an audit"):
            found.append(Stored.model_validate_json(path.read_bytes()))
    return sorted((one for one in found if one.run == results.identity), key=lambda one: one.saved_s)


class Question(NamedTuple):
    """How many synapses have their centre where `is_asked`? Nothing here tells the image, group or score."""

    pixels: np.ndarray
    """(layers, height, width)."""
    is_asked: np.ndarray
    layer: int
    """The one to show first."""
    pixel_size_nm: float
    text: str
    """The question in words."""


class Audit:
    """A random sample of a finished run. Each answer is saved before the call returns.

    Args:
        folder: What `detect` wrote.
        size: The number of draws; by default as before, or 300, or 450 for each of several groups.
        seed: Each seed is an audit of its own. By default the latest goes on.
        images: Only for arrays, or files that have moved.
        compare_layers: In a stack of profiles, also ask which of them begin a synapse, for the count per
            volume. Those questions differ from the others, so read their `text`.
    """

    def __init__(
        self,
        folder: PathLike,
        size: int | None = None,
        seed: int | None = None,
        images: Any = None,
        *,
        compare_layers: bool = False,
    ) -> None:
        if size is not None and not LEAST_SIZE <= size <= MOST_SIZE:
            raise InputError(f"--size is {size}; give from {LEAST_SIZE} to {MOST_SIZE:,}")
        if seed is not None and seed < 0:
            raise InputError(f"--seed is {seed}; give 0 or more")
        self.results = Results(folder)
        if images is not None:
            self.results.use_images(images)
        self.frames = read_frames(self.results)
        if not any(frame.slabs for frame in self.frames):
            raise InputError(f"{folder}: has no tissue that counts; detect in other images")
        earlier = [one for one in stored_audits(self.results) if seed in (None, one.seed)]
        new_one = Stored(
            run=self.results.identity,
            seed=seed or 0,
            expected=[frame.expected() for frame in self.frames],
            expected_in={
                subset: [frame.expected(subset) for frame in self.frames]
                for subset in sorted({subset for frame in self.frames for subset in frame.subsets})
            },
        )
        self._stored, self._compare_layers = earlier[-1] if earlier else new_one, compare_layers
        if any(self._stored.trained_share) or not np.allclose(self._stored.expected, new_one.expected):
            raise InputError(
                f"{folder}: its audit of seed {self._stored.seed} was drawn from other tissue; "
                "begin another with --seed"
            )
        self.path = Path(folder, AUDITS, f"{self.results.identity}-seed{self._stored.seed}.json")
        self._on_disk = self._read_bytes()
        draws = self._stored.draws
        groups = self.results.summary["group"].nunique()
        size = size or len(draws) or (SIZE_PER_GROUP * groups if groups > 1 else DEFAULT_SIZE)
        turns = range(len(draws), max(size, len(draws)))
        known = {one.piece: one for one in draws if not one.is_unmarked}
        for new in draw(self.frames, self.results.summary, self._stored.seed, turns):
            if not self._stored.expected_in:
                new.subsets = {}
            draws.append(known.get(new.piece, new))
        self._before_answers: list[Draw] = []
        # A piece's questions follow each other, and each needs its mask.
        self._mask_of = functools.lru_cache(1)(lambda piece: self.frames[piece[0]].mask(*piece[1:]))

    @property
    def progress(self) -> tuple[int, int]:
        """The settled questions, and all so far. A piece that was drawn twice is asked about once."""
        pieces = {one.piece: one for one in self._stored.draws}.values()
        are_open = [one.counts[subset].is_open for one in pieces for subset in self._asked(one)]
        return len(are_open) - sum(are_open), len(are_open)

    @property
    def unmarked(self) -> int:
        """The draws that lay outside the area of the marks that gave the answers."""
        return sum(one.is_unmarked for one in self._stored.draws)

    @property
    def count(self) -> Interval | None:
        """The corrected count in all images with its 95% interval, or None before 30 draws are answered."""
        answers = self._stored.answers(self.results).get(None)
        return around(answers.total(np.ones(len(self.frames)))) if answers else None

    def question(self) -> Question | None:
        """The next one, or None when all are answered."""
        if (found := self._next()) is None:
            return None
        asked, subset = found
        image = self.results.image(asked.image)
        steps = int(self.frames[asked.image].look_backs[asked.box[0]]) if subset == "new" else 0
        depth = max(int(CONTEXT_DEPTH_NM // (image.section_thickness_nm or np.inf)), steps and steps + 1)
        margin = np.array([depth, *[round(CONTEXT_NM / image.pixel_size_nm)] * 2])
        low, high = np.reshape(asked.box, (2, 3))
        start, stop = (low - margin).clip(0), np.minimum(high + margin, image.shape)
        is_asked = np.pad(self._clear_area(asked, subset), np.column_stack([low - start, stop - high]))
        pixels = np.stack([image.read(z, *map(slice, start[1:], stop[1:])) for z in range(start[0], stop[0])])
        text = _wording(self.results.is_whole, len(pixels), steps)
        return Question(pixels, is_asked, int(asked.middle[0] - start[0]), image.pixel_size_nm, text)

    def answer(self, synapses: int) -> None:
        """Answer `question`."""
        found = self._next()
        if found is None or synapses < 0:
            raise InputError("all questions are answered" if found is None else "give a count of 0 or more")
        asked, subset = found
        changed = asked.model_copy(deep=True)
        changed.counts[subset].answer, changed.counts[subset].is_asked = int(synapses), True
        if subset is None:
            self._settle_subsets(changed)
        self._replace(changed)
        self._before_answers.append(asked)

    def undo(self) -> None:
        """Ask the last question again."""
        if not self._before_answers:
            raise InputError("there is nothing to undo")
        self._replace(self._before_answers[-1])
        self._before_answers.pop()

    def answer_from(self, marks: Any, options: MarkOptions = DEFAULT_MARK_OPTIONS) -> None:
        """Answer the open questions from marks that hold every synapse of the run's tissue, or of most."""
        self._stored.draws = MarkedTissue(self.results, self.frames, marks, options).answered(
            self._stored.draws
        )
        name = Path(marks).name if isinstance(marks, str | os.PathLike) else "marks"
        self._stored.answers_from = sorted({*self._stored.answers_from, name})
        self._save()

    def _asked(self, one: Draw) -> list[Subset | None]:
        """The questions about a piece. Those about its subsets follow the first answer, if it leaves any."""
        return [None] + [
            subset
            for subset, count in one.subsets.items()
            if count.is_asked
            or (count.is_open and not one.is_open and (subset != "new" or self._compare_layers))
        ]

    def _next(self) -> tuple[Draw, Subset | None] | None:
        questions = ((one, subset) for one in self._stored.draws for subset in self._asked(one))
        return next(((one, subset) for one, subset in questions if one.counts[subset].is_open), None)

    def _clear_area(self, one: Draw, subset: Subset | None) -> np.ndarray:
        """The mask of a piece in its box, as far as the subset is counted there."""
        is_clear = self._mask_of(one.piece).copy()
        if subset:
            points = np.argwhere(is_clear) + np.array(one.box[:3], float)
            is_clear[is_clear] = self.frames[one.image].subsets[subset].clears(points)
        return is_clear

    def _settle_subsets(self, one: Draw) -> None:
        """Those that follow from the piece's own answer."""
        for subset, count in one.subsets.items():
            if not one.answer or not (is_clear := self._clear_area(one, subset)).any():
                count.answer = 0
            elif subset == "framed" and np.array_equal(is_clear, self._clear_area(one, None)):
                count.answer = one.answer

    def _replace(self, changed: Draw) -> None:
        before = self._stored.draws
        self._stored.draws = [changed if one.piece == changed.piece else one for one in before]
        try:
            self._save()
        except BaseException:
            self._stored.draws = before
            raise

    def _save(self) -> None:
        if self._read_bytes() not in (self._on_disk, None):
            raise InputError(f"{self.path}: was changed by another window; open the audit again to go on")
        self._stored.saved_s = time.time()
        with atomic_path(self.path) as temporary:
            temporary.write_text(self._stored.model_dump_json(), encoding="utf-8")
        self._on_disk = self._read_bytes()

    def _read_bytes(self) -> bytes | None:
        return self.path.read_bytes() if self.path.exists() else None


def _wording(is_whole: bool, layers: int, look_back: int) -> str:
    if look_back:
        before = "in the layer before" if look_back == 1 else f"{look_back} layers before"
        return (
            f"Step back. How many profiles in the clear area are NEW: their synapse does not show {before}? "
            "If that layer is lost, look at the one before it."
        )
    if is_whole:
        return "How many synapses have their centre in the clear area, in any layer?"
    return f"How many synapse profiles have their centre in the clear area{' of this layer' * (layers > 1)}?"
