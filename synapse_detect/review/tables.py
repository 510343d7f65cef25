"""A folder of results, as `detect` writes it, in which a review's decisions count."""

import shutil
from pathlib import Path

from synapse_detect.batch.folder import JOURNAL
from synapse_detect.batch.run import detect_to_folder
from synapse_detect.errors import InputError
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.records import tidy_regions
from synapse_detect.study.results import Results

TABLES = "proofread"


def write_proofread_run(
    run: Path, folder: Path, marks: Marks, reviewed: list[Image], threshold: float
) -> None:
    """For all images of the run in the folder `run`, whose scores are used again."""
    results = Results(run)
    record = results.record
    if not (record.model.file and Path(record.model.file).is_file() and (run / JOURNAL).is_file()):
        raise InputError(f"{run}: its model or its scores are gone; run detect with --decisions instead")
    images = open_images([results.image(number) for number in range(len(record.inputs))])
    numbers = {}
    for number, (image, facts) in enumerate(zip(images, record.inputs, strict=True)):
        image.group, image.animal, numbers[image.paths] = facts.group, facts.animal, number
    areas = [
        sorted({path for facts in record.inputs for path in (facts.area or {}).get(option, [])}) or None
        for option in ("within", "exclude")
    ]
    points = marks.points.assign(image=[numbers.get(reviewed[at].paths, -1) for at in marks.points["image"]])
    decisions = Marks(points[points["image"] >= 0], tidy_regions([]), marking=marks.marking)
    if not folder.exists():
        folder.mkdir(parents=True)
        shutil.copyfile(run / JOURNAL, folder / JOURNAL)
    detect_to_folder(
        record.model.file,
        images,
        folder,
        threshold,
        within=areas[0],
        exclude=areas[1],
        decisions=decisions,
        overwrite=True,
    )
