"""A folder of results, as `detect` writes it, in which a review's decisions count."""

import shutil
from pathlib import Path

import numpy as np

from synapse_detect import __version__
from synapse_detect.batch.folder import JOURNAL
from synapse_detect.batch.run import detect_to_folder
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.boxes import in_boxes
from synapse_detect.io.marks.records import tidy_regions
from synapse_detect.study.results import Results

TABLES = "proofread"


def write_proofread_run(
    run: Path, folder: Path, marks: Marks, reviewed: list[Image], threshold: float | None, overwrite: bool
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
