"""Check a random sample of a run, to correct its count."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, atomic_path, reading
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, MarkOptions
from synapse_detect.study.frame import read_frames
from synapse_detect.study.intervals import Interval, around
from synapse_detect.study.marked import MarkedTissue
from synapse_detect.study.results import Results
from synapse_detect.study.sample import Answers, Draw, animal_numbers, draw

AUDITS = "audits"
DEFAULT_SIZE, LEAST_SIZE, MOST_SIZE = 300, 30, 100_000
# With fewer, the audit's own error would often hide a loss of a third.
SIZE_PER_GROUP = 450
CONTEXT_NM, CONTEXT_DEPTH_NM = 500.0, 200.0


class Stored(BaseModel):
    """A file in `AUDITS`. It holds all that an estimate needs."""

    format: int = 1
    run: str
    seed: int
    saved_s: float = 0
    expected: list[float]
    trained_share: list[float]
    answers_from: list[str] = []
    draws: list[Draw] = []

    def answers(self, results: Results) -> Answers | None:
        """None while they are too few for an interval."""
        answers = Answers(self.draws, self.expected, animal_numbers(results.summary))
        return answers if answers.count + answers.unmarked >= LEAST_SIZE else None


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


class Audit:
    """A random sample of a finished run. Each answer is saved before the call returns.

    Args:
        folder: What `detect` wrote.
        size: The number of draws; by default as before, or 300, or 450 for each of several groups.
        seed: Each seed is an audit of its own. By default the latest goes on.
        images: Only for arrays, or files that have moved.
    """

    def __init__(
        self, folder: PathLike, size: int | None = None, seed: int | None = None, images: Any = None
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
            raise InputError(f"{folder}: has no tissue that did not train the model; detect in other images")
        earlier = [one for one in stored_audits(self.results) if seed in (None, one.seed)]
        new_one = Stored(
            run=self.results.identity,
            seed=seed or 0,
            expected=[frame.expected for frame in self.frames],
            trained_share=[frame.trained_share for frame in self.frames],
        )
        self._stored = earlier[-1] if earlier else new_one
        self.path = Path(folder, AUDITS, f"{self.results.identity}-seed{self._stored.seed}.json")
        self._on_disk = self._read_bytes()
        draws = self._stored.draws
        groups = self.results.summary["group"].nunique()
        size = size or len(draws) or (SIZE_PER_GROUP * groups if groups > 1 else DEFAULT_SIZE)
        turns = range(len(draws), max(size, len(draws)))
        known = {one.piece: one.answer for one in draws}
        for new in draw(self.frames, self.results.summary, self._stored.seed, turns):
            draws.append(new.model_copy(update={"answer": known.get(new.piece)}))
        self._answered: list[Draw] = []

    @property
    def progress(self) -> tuple[int, int]:
        """The questions that are settled, and all. A piece that was drawn twice is asked about once."""
        pieces = {one.piece: one.is_open for one in self._stored.draws}
        return len(pieces) - sum(pieces.values()), len(pieces)

    @property
    def count(self) -> Interval | None:
        """The corrected count in all images with its 95% interval, or None before 30 draws are answered."""
        answers = self._stored.answers(self.results)
        return around(answers.total(np.ones(len(self.frames)))) if answers else None

    def question(self) -> Question | None:
        """The next one, or None when all are answered."""
        if (asked := self._next()) is None:
            return None
        image, frame = self.results.image(asked.image), self.frames[asked.image]
        depth = int(CONTEXT_DEPTH_NM // (image.section_thickness_nm or np.inf))
        margin = np.array([depth, *[round(CONTEXT_NM / image.pixel_size_nm)] * 2])
        start, stop = (asked.box[:3] - margin).clip(0), np.minimum(asked.box[3:] + margin, image.shape)
        window = tuple(map(slice, start, stop))
        low, high = np.reshape(asked.box, (2, 3))
        points, is_asked = (
            np.indices(high - low).reshape(3, -1).T + low.astype(float),
            np.zeros(stop - start, bool),
        )
        in_box = tuple(map(slice, low - start, high - start))
        is_asked[in_box] = frame.holds(asked.candidate, asked.box, points).reshape(high - low)
        pixels = np.stack([image.read(z, *window[1:]) for z in range(start[0], stop[0])])
        layer = (asked.box[0] + asked.box[3] - 1) // 2 - int(start[0])
        return Question(pixels, is_asked, layer, image.pixel_size_nm)

    def answer(self, synapses: int) -> None:
        """Answer `question`."""
        asked = self._next()
        if asked is None or synapses < 0:
            raise InputError("all questions are answered" if asked is None else "give a count of 0 or more")
        self._set(asked, int(synapses))
        self._answered.append(asked)

    def undo(self) -> None:
        """Ask the last question again."""
        if not self._answered:
            raise InputError("there is nothing to undo")
        self._set(self._answered[-1], None)
        self._answered.pop()

    def answer_from(self, marks: Any, options: MarkOptions = DEFAULT_MARK_OPTIONS) -> None:
        """Answer the open questions from marks that hold every synapse of the run's tissue, or of most."""
        self._stored.draws = MarkedTissue(self.results, self.frames, marks, options).answered(
            self._stored.draws
        )
        name = Path(marks).name if isinstance(marks, str | os.PathLike) else "marks"
        self._stored.answers_from = sorted({*self._stored.answers_from, name})
        self._save()

    def _next(self) -> Draw | None:
        return next((one for one in self._stored.draws if one.is_open), None)

    def _set(self, asked: Draw, answer: int | None) -> None:
        before = self._stored.draws
        self._stored.draws = [
            one.model_copy(update={"answer": answer}) if one.piece == asked.piece else one for one in before
        ]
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
