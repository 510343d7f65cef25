"""The whole job on synthetic drawings: it shows how the tool is used, and nothing of its accuracy."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from synapse_detect.batch.results import DETECTIONS
from synapse_detect.batch.run import detect_to_folder
from synapse_detect.config import Settings
from synapse_detect.detector import Detector
from synapse_detect.io.files import PathLike, atomic_path, write_table
from synapse_detect.io.images import open_images
from synapse_detect.io.replacing import replacing
from synapse_detect.progress import Progress, silent
from synapse_detect.quickstart.practice import STUDY_FILES, check_unused, draw_section, draw_study
from synapse_detect.report.pictures import overlay, write_png
from synapse_detect.study.audit import Audit
from synapse_detect.study.report import write_study_report

# Learned features need no download, and drawings are learned in few steps.
ENCODER = {"patch_px": 24, "nm_per_px": 18, "width": 8, "depth": 3, "steps": 200}
CHANGES = {"first_pass": {"encoder": ENCODER}, "features": {"kind": "learned", "encoder": ENCODER}}
NOTICE = "SYNTHETIC.txt"
NOTICE_TEXT = "These images are drawings, not microscopy. `synapse-detect demo` replaces them on each run.\n"
FILES = ("new.tif", "new-marks.csv", "model.safetensors", "overlay.png")
RESULTS = ("detected", "study-results")


class Demo(NamedTuple):
    training_marks: int
    drawn_synapses: int
    detections: pd.DataFrame
    overlay: Path
    estimates: pd.DataFrame
    report: Path


def run_demo(
    folder: PathLike, device: str = "auto", overwrite: bool = False, progress: Progress = silent
) -> Demo:
    """Train on one drawing, detect in others, audit them and report. All files stay in `folder`."""
    folder = Path(folder)
    results, study_results = (folder / name for name in RESULTS)
    names = (*STUDY_FILES, *FILES, *(f"{name}/{DETECTIONS}" for name in RESULTS))
    check_unused(folder, names, overwrite or (folder / NOTICE).exists())
    with atomic_path(folder / NOTICE) as temporary:
        temporary.write_text(NOTICE_TEXT)

    image, marks, model, picture = FILES
    train_image, train_marks, study, study_marks = STUDY_FILES
    with replacing(folder) as staging:
        draw_study(staging)
        write_table(drawn := draw_section(staging, image, seed=1), staging / marks)
        settings = Settings().changed(CHANGES)
        detector = Detector.fit(
            staging / train_image, staging / train_marks, settings, device=device, progress=progress
        )
        detector.save(staging / model)

    # A run's record names its inputs, so it waits until they are in place.
    for source, output in ((image, results), (study, study_results)):
        detect_to_folder(
            folder / model, folder / source, output, device=device, overwrite=True, progress=progress
        )
    detections = pd.read_csv(results / DETECTIONS)
    with replacing(folder) as staging:
        found, truth = (table[["y", "x"]].to_numpy(float) for table in (detections, drawn))
        write_png(staging / picture, overlay(open_images(folder / image)[0], 0, found, truth))
    Audit(study_results).answer_from(folder / study_marks)
    estimates = write_study_report(study_results).table
    known = int(detector.summary["marks"])
    return Demo(known, len(drawn), detections, folder / picture, estimates, study_results / "report.html")
