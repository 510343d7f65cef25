"""Score the tiles that the journal lacks, here or on workers."""

import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from synapse_detect.batch.journal import Journal
from synapse_detect.detection.candidates import ScoredBlock
from synapse_detect.detection.tiles import Unreadable, score_tile
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Tile
from synapse_detect.io.images import Image
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.progress import Progress


def check_workers(workers: int | None, scheduler: str | None) -> None:
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}; give a positive number")
    # Each worker loads torch. A small machine may still have several GPUs.
    if workers and workers > (most := max(os.cpu_count() or 1, 8)):
        raise InputError(f"--workers is {workers}, more than this machine has cores; give at most {most}")
    if workers and scheduler:
        raise InputError("--workers starts a cluster and --scheduler joins one; give only one of them")
    if (workers or scheduler) and importlib.util.find_spec("distributed") is None:
        raise InputError("--workers and --scheduler need Dask; in the project, run pip install '.[dask]'")


@contextmanager
def scorer(
    detector: Detector, images: Sequence[Image], workers: int | None, scheduler: str | None, device: str
) -> Iterator[Callable[[Iterator[Tile]], Any]]:
    """A generator function from tiles to the results of `score_tile`."""
    if not (workers or scheduler):
        yield partial(map_in_order, partial(score_tile, detector.model, images), device=detector.device)
        return
    from synapse_detect.batch import dask_workers

    job = dask_workers.pack_job(detector, images, device, is_local=not scheduler)
    with dask_workers.connect(workers, scheduler, detector.device) as client:
        yield partial(dask_workers.score_on_cluster, client, job)


class Scoring:
    """Fills the journal, and keeps count."""

    def __init__(self, journal: Journal, images: Sequence[Image], progress: Progress) -> None:
        self._journal, self._progress = journal, progress
        self._total_pixels = sum(math.prod(image.shape) for image in images)
        self.scored_pixels = self.reused_pixels = self._skipped_pixels = 0
        self.failures: dict[int, str] = {}

    def missing(self, tiles: Iterator[Tile]) -> Iterator[Tile]:
        for tile in tiles:
            wanted: Tile = ()
            # The blocks of one layer are read as one window, so they stay together.
            for (image, _), group in itertools.groupby(tile, lambda block: block[:2]):
                window = tuple(group)
                if self._journal.holds(window):
                    self.reused_pixels += sum(block.core_pixels for block in window)
                elif image not in self.failures:
                    wanted += window
            if wanted:
                yield wanted

    def keep(self, tiles: Iterator[list[ScoredBlock | Unreadable]]) -> None:
        for results in tiles:
            blocks = [result for result in results if isinstance(result, ScoredBlock)]
            self._journal.add(blocks)
            self.failures |= dict(result for result in results if isinstance(result, Unreadable))
            self.scored_pixels += sum(scored.block.core_pixels for scored in blocks if not scored.is_skipped)
            self._skipped_pixels += sum(scored.block.core_pixels for scored in blocks if scored.is_skipped)
            # Reused and skipped work is left out, or it would pass for speed.
            to_do_pixels = self._total_pixels - self.reused_pixels - self._skipped_pixels
            self._progress("Detecting", self.scored_pixels, to_do_pixels)
        self._journal.commit()
