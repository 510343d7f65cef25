"""Detect in many or huge images, into a folder."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from synapse_detect.batch.folder import RunFolder, locked_folder
from synapse_detect.batch.journal import open_journal, work_keys
from synapse_detect.batch.record import difference, new_record
from synapse_detect.batch.results import (
    EXPORT_NAMES,
    SUMMARY,
    SUMMARY_COLUMNS,
    ResultWriter,
)
from synapse_detect.batch.scoring import Scoring, check_workers, scorer
from synapse_detect.detection.familiarity import are_unfamiliar
from synapse_detect.detection.tiles import batch_pixels, depth_problem, plan_tiles
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address
from synapse_detect.io.files import PathLike, read_written_table
from synapse_detect.io.images import open_images
from synapse_detect.io.options import DEFAULT_IMAGE_OPTIONS, ImageOptions
from synapse_detect.io.replacing import files_within
from synapse_detect.io.run_record import RunRecord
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
    _check_exports(exports)
    check_workers(workers, scheduler)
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
    marks, checksum = None, None
    if decisions is not None:
        from synapse_detect.batch.decisions import read_decisions

        marks, checksum = read_decisions(decisions, opened, detector.settings)
    writer = ResultWriter(detector.model, opened, threshold, counted_threshold, exports, neurons, marks)
    record = new_record(detector, model_files, keys, writer) | ({"decisions": checksum} if checksum else {})

    with locked_folder(Path(folder)) as output:
        change = output.earlier and difference(output.earlier, RunRecord(**record))
        # A server does not tell whether a volume has changed, but only then would one repeat a finished run.
        is_repeated = overwrite and output.is_finished and not change
        if output.earlier is not None and not overwrite:
            if change:
                raise InputError(
                    f"{folder}: holds a run with {change}; choose another folder or pass --overwrite"
                )
            if not (failures or output.earlier.failures) and output.keep_if_finished():
                return Run(_read_summary(output), [], 0, sum(math.prod(image.shape) for image in opened))
        inputs = [*model_files, *(path for image in opened for path in image.paths)]
        inputs += [
            path for image in opened if image.area for paths in image.area.paths.values() for path in paths
        ]
        inputs += neurons.paths if neurons else []
        with scorer(detector, opened, workers, scheduler, device) as score:
            output.begin(writer.file_names(range(len(opened))), inputs, overwrite)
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
            writer.write(output.staging, journal, good, progress)
            journal.drop_other_work()
        record["inputs"] = [record["inputs"][index] for index in good]
        files = list(dict.fromkeys([*writer.file_names(good), *files_within(output.staging)]))
        output.finish(record | {"failures": failures, "files": files})
        return Run(_read_summary(output), failures, scoring.scored_pixels, scoring.reused_pixels)


def _check_exports(exports: Sequence[str]) -> None:
    for name in exports:
        if name not in EXPORT_NAMES:
            raise InputError(f"--export is {name!r}; choose from {', '.join(EXPORT_NAMES)}")


def _need_some(images: Sequence[object], failures: list[str]) -> None:
    if not images:
        raise InputError("\n".join(failures))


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
