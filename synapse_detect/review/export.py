"""What a review exports: its points, its model, and a folder of results in which its decisions count."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect import __version__
from synapse_detect.batch.folder import JOURNAL
from synapse_detect.batch.run import detect_to_folder
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.io.exports import EXPORTS, export_detections
from synapse_detect.io.files import safe_file_name, write_table
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.boxes import in_boxes
from synapse_detect.io.marks.records import by_name, tidy_regions
from synapse_detect.io.replacing import replacing
from synapse_detect.study.results import Results

TABLES, POINTS, MODEL = "proofread", "proofread.csv", "proofread.safetensors"
FORMATS = ("napari", "imagej", "nml")


def export_paths(folder: Path, images: Sequence[Image]) -> list[Path]:
    names = [safe_file_name(image.name) + EXPORTS[kind].suffix for image in images for kind in FORMATS]
    return [folder / name for name in (POINTS, MODEL, *names)]


def write_points(
    folder: Path, images: Sequence[Image], results: pd.DataFrame, detector: Detector | None
) -> None:
    with replacing(folder) as staging:
        write_table(by_name(images, results), staging / POINTS)
        for number, image in enumerate(images):
            for kind in FORMATS:
                export_detections(kind, results[results["image"] == number], image, staging)
        if detector:
            detector.save(staging / MODEL)


def write_proofread_run(
    run: Path, folder: Path, marks: Marks, reviewed: Sequence[Image], threshold: float | None, overwrite: bool
) -> None:
    """For all images of `run`, whose scores are used again; by default at its threshold."""
    results = Results(run)
    record = results.record
    has_scores = record.version == __version__ and (run / JOURNAL).is_file()
    detector = Detector.load(record.model.file) if has_scores and record.model.file else None
    if detector is None or detector.fingerprint != record.model.fingerprint:
        raise InputError(f"{run}: its model or its scores are gone; run detect with --decisions")
    images = open_images([results.image(number) for number in range(len(record.inputs))])
    numbers = {}
    for number, (image, facts) in enumerate(zip(images, record.inputs, strict=True)):
        image.group, image.animal, numbers[image.paths] = facts.group, facts.animal, number
    areas = [
        sorted({path for facts in record.inputs for path in (facts.area or {}).get(option, [])}) or None
        for option in ("within", "exclude")
    ]
    in_run = np.array([numbers.get(image.paths, -1) for image in reviewed])
    if (in_run < 0).any():
        raise InputError(f"{run}: was detected in other files than those of this review")
    points = marks.points.assign(image=in_run[marks.points["image"]])
    decisions = in_boxes(Marks(points, tidy_regions([]), marking=marks.marking), images)
    if not folder.exists():
        folder.mkdir(parents=True)
        shutil.copyfile(run / JOURNAL, folder / JOURNAL)
    detect_to_folder(
        detector,
        images,
        folder,
        threshold or results.threshold,
        within=areas[0],
        exclude=areas[1],
        decisions=decisions,
        overwrite=overwrite,
    )
