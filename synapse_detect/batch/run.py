"""Detect in many or huge images, into a folder."""

import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from synapse_detect import __version__
from synapse_detect.batch.folder import RunFolder, locked_folder
from synapse_detect.batch.journal import Journal, open_journal, work_keys
from synapse_detect.batch.results import (
    EXPORT_NAMES,
    SUMMARY,
    SUMMARY_COLUMNS,
    file_names,
    write_results,
)
from synapse_detect.detection.candidates import ScoredBlock
from synapse_detect.detection.familiarity import are_unfamiliar
from synapse_detect.detection.tiles import Unreadable, batch_pixels, depth_problem, plan_tiles, score_tile
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Tile
from synapse_detect.io.addresses import Address
from synapse_detect.io.files import PathLike, read_written_table
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.options import DEFAULT_IMAGE_OPTIONS, ImageOptions
from synapse_detect.io.replacing import files_within
from synapse_detect.io.run_record import RunRecord
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.progress import Progress, silent


@dataclass(frozen=True)
class Run:
    """What `detect_to_folder` did.

    Attributes:
        summary: The table in summary.csv, with `animal` and `group` only where a study gives them.
        failures: One line for each image that could not be read, and so has no results.
        scored_pixels: The pixels that this call worked on.
        reused_pixels: Those whose work an earlier call had done.
    """

    summary: pd.DataFrame
    failures: list[str]
    scored_pixels: int
    reused_pixels: int

    @property
    def unfamiliar(self) -> list[str]:
        """The images whose tissue needs marks of its own."""
        is_low = are_unfamiliar(self.summary["familiarity"], self.summary["familiarity_patches"])
        return self.summary.loc[is_low, "image"].tolist()

    @property
    def inverted(self) -> list[str]:
        """The images in which light and dark were swapped, in all or part of the tissue."""
        return self.summary.loc[self.summary["inverted_share"] > 0, "image"].tolist()

    @property
    def absent(self) -> dict[str, float]:
        """For the images whose store lacks some chunks, the share of those."""
        shares = self.summary.set_index("image")["absent_share"]
        return shares[shares > 0].to_dict()


def detect_to_folder(
    detector: Detector | PathLike,
    images: Any,
    folder: PathLike,
    threshold: float | None = None,
    *,
    image_options: ImageOptions = DEFAULT_IMAGE_OPTIONS,
    within: Any = None,
    exclude: Any = None,
    segmentation: Any = None,
    decisions: Any = None,
    exports: Sequence[str] = (),
    tile_size_px: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Run:
    """Write detections.csv and the other results. After an interruption, the same call goes on.

    A bad image does not stop the others: look at `Run.failures`. The error is raised if none is left.

    Args:
        detector: A detector, or the path of a saved one.
        images: Files, folders, a study table, arrays, tensors, or what `open_images` returns.
        threshold: The least accepted score. 0 adds the low scores to the tables, but not to the counts.
        within: Count only what lies here: masks, ROIs or tables of regions, as files, folders or arrays.
        exclude: The same for what is neither searched nor counted.
        segmentation: An image of neuron ids for each stack, as a file, a folder or an array.
        decisions: Marks, as `review` saves them. Its synapses count, and its background does not.
        exports: Any of napari, imagej, nml, neuroglancer, catmaid, imod, overlay and labels.
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: The address of a running Dask scheduler.
        device: auto, cpu, cuda or cuda:N. By default a detector stays where it is, and all else is auto.
        overwrite: Replace the results of another run, once the new ones are complete. Edits are kept.
    """
    _check_options(exports, workers, scheduler)
    unopened: list[InputError] = []
    opened = open_images(images, image_options, unopened.append)
    failures = [str(error) for error in unopened]
    _need_some(opened, failures)
    if within is not None or exclude is not None:
        from synapse_detect.io.areas import with_areas

        opened = with_areas(opened, within, exclude, lacks_images=bool(failures))
    model_files = [] if isinstance(detector, Detector) else [Path(detector).absolute()]
    if device is None and isinstance(detector, Detector) and not scheduler:
        device = detector.device.type
    else:
        device = device or "auto"
        # With a scheduler, only the workers need the device.
        here = "cpu" if scheduler else device
        detector = detector.to(here) if isinstance(detector, Detector) else Detector.load(detector, here)
    problems = [depth_problem(image, detector.settings) for image in opened]
    opened = [image for image, problem in zip(opened, problems, strict=True) if not problem]
    failures += filter(None, problems)
    _need_some(opened, failures)
    threshold = detector.threshold_or(threshold)
    counted_threshold = threshold or detector.threshold
    tiles = plan_tiles(opened, detector.settings, tile_size_px, batch_pixels(detector.device))
    keys = work_keys(detector, opened)
    neurons = detector.open_segmentation(segmentation, opened)
    record = _record(detector, model_files, opened, keys, threshold, counted_threshold, exports)
    for image, facts in zip(opened, record["inputs"], strict=True):
        facts["segmentation"] = neurons and neurons.identity(image)
    marks = None
    if decisions is not None:
        from synapse_detect.batch.decisions import read_decisions

        marks, record["decisions"] = read_decisions(decisions, opened, detector.settings)
    names = partial(file_names, exports=exports, model=detector.model, has_neurons=neurons is not None)

    with locked_folder(Path(folder)) as output:
        difference = output.earlier and _difference(output.earlier, RunRecord(**record))
        # A server does not tell whether a volume has changed, but only then would one repeat a finished run.
        is_repeated = overwrite and output.is_finished and not difference
        if output.earlier is not None and not overwrite:
            if difference:
                raise InputError(
                    f"{folder}: holds a run with {difference}; choose another folder or pass --overwrite"
                )
            if not (failures or output.earlier.failures) and output.keep_if_finished():
                return Run(_read_summary(output), [], 0, sum(math.prod(image.shape) for image in opened))
        inputs = [*model_files, *(path for image in opened for path in image.paths)]
        inputs += [
            path for image in opened if image.area for paths in image.area.paths.values() for path in paths
        ]
        inputs += neurons.paths if neurons else []
        with _scorer(detector, opened, workers, scheduler, device) as score:
            output.begin(names(opened), inputs, overwrite)
            with open_journal(output.journal, keys) as journal:
                for index, image in enumerate(opened):
                    if is_repeated and any(isinstance(path, Address) for path in image.paths):
                        journal.forget(index)
                scoring = Scoring(journal, opened, progress)
                with closing(score(scoring.missing(tiles))) as results:
                    scoring.keep(results)

        failures += [scoring.failures[index] for index in sorted(scoring.failures)]
        good = [index for index in range(len(opened)) if index not in scoring.failures]
        _need_some(good, failures)
        with open_journal(output.journal, keys) as journal:
            write_results(
                output.staging,
                detector.model,
                opened,
                journal,
                good,
                threshold,
                counted_threshold,
                exports,
                neurons,
                marks,
                progress,
            )
            journal.drop_other_work()
        record["inputs"] = [record["inputs"][index] for index in good]
        files = list(
            dict.fromkeys([*names([opened[index] for index in good]), *files_within(output.staging)])
        )
        output.finish(record | {"failures": failures, "files": files})
        return Run(_read_summary(output), failures, scoring.scored_pixels, scoring.reused_pixels)


@contextmanager
def _scorer(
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


def _check_options(exports: Sequence[str], workers: int | None, scheduler: str | None) -> None:
    for name in exports:
        if name not in EXPORT_NAMES:
            raise InputError(f"--export is {name!r}; choose from {', '.join(EXPORT_NAMES)}")
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}; give a positive number")
    # Each worker loads torch. A small machine may still have several GPUs.
    if workers and workers > (most := max(os.cpu_count() or 1, 8)):
        raise InputError(f"--workers is {workers}, more than this machine has cores; give at most {most}")
    if workers and scheduler:
        raise InputError("--workers starts a cluster and --scheduler joins one; give only one of them")
    if (workers or scheduler) and importlib.util.find_spec("distributed") is None:
        raise InputError("--workers and --scheduler need Dask; in the project, run pip install '.[dask]'")


def _need_some(images: Sequence[object], failures: list[str]) -> None:
    if not images:
        raise InputError("\n".join(failures))


def _record(
    detector: Detector,
    model_files: Sequence[Path],
    images: Sequence[Image],
    keys: Sequence[str],
    threshold: float,
    counted_threshold: float,
    exports: Sequence[str],
) -> dict[str, Any]:
    """run.json. It holds no time and no tile size, so that equal runs give equal files."""
    return {
        "command": "detect",
        "version": __version__,
        "model": {
            "file": next(map(str, model_files), None),
            "fingerprint": detector.fingerprint,
            "trained_on": detector.model.origins["image"].unique().tolist(),
            "settings": detector.settings.model_dump(),
        },
        "threshold": threshold,
        "counted_threshold": counted_threshold,
        "exports": sorted(set(exports)),
        "inputs": [
            {
                "name": image.name,
                "files": list(map(str, image.paths)),
                "layer_names": list(image.volume_names),
                "group": image.group,
                "animal": image.animal,
                "shape": list(image.shape),
                "corner": list(image.corner),
                "pixel_size_nm": image.pixel_size_nm,
                "section_thickness_nm": image.section_thickness_nm,
                "options": asdict(image.options),
                "area": _area_record(image),
                "work": key,
            }
            for image, key in zip(images, keys, strict=True)
        ],
        "failures": [],
        "files": [],
    }


def _area_record(image: Image) -> dict[str, Any] | None:
    if image.area is None:
        return None
    files = {option: list(map(str, paths)) for option, paths in image.area.paths.items()}
    return files | {"fingerprint": image.area.fingerprint}


def _difference(earlier: RunRecord, record: RunRecord) -> str | None:
    """A run in which images failed may gain them, once they are mended."""
    before, now = ({image.work for image in run.inputs} for run in (earlier, record))
    has_same_images = before <= now if earlier.failures else before == now
    areas = {image.name: image.area for image in earlier.inputs}
    neurons = {image.name: image.segmentation for image in earlier.inputs}
    members = {image.name: (image.group, image.animal) for image in earlier.inputs}
    differences = {
        # First, since another version may give the same model another fingerprint.
        "another version": earlier.version != record.version,
        "another model": earlier.model != record.model,
        "another threshold": earlier.threshold != record.threshold
        or earlier.counted_threshold != record.counted_threshold,
        "other exports": earlier.exports != record.exports,
        "another --within or --exclude": any(
            areas.get(image.name, image.area) != image.area for image in record.inputs
        ),
        "another --segmentation": any(
            neurons.get(image.name, image.segmentation) != image.segmentation for image in record.inputs
        ),
        "other --decisions": earlier.decisions != record.decisions,
        "other animals or groups": any(
            members[image.name] != (image.group, image.animal)
            for image in record.inputs
            if image.name in members
        ),
        "other or changed images": not has_same_images,
    }
    return next((cause for cause, differs in differences.items() if differs), None)


def _read_summary(output: RunFolder) -> pd.DataFrame:
    types = {name: kind for name, kind in SUMMARY_COLUMNS.items() if kind != "str"}
    path = output.path / SUMMARY
    try:
        summary = read_written_table(path, SUMMARY_COLUMNS.keys() - types, dtype=types)[list(SUMMARY_COLUMNS)]
        # Outside a study, users label the summaries of their runs themselves, often under these names.
        return summary.drop(columns=[name for name in ("animal", "group") if summary[name].isna().all()])
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{path}: is no longer as detect wrote it; pass --overwrite to write it again"
        ) from None
