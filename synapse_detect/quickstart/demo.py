"""The whole job on synthetic drawings: it shows how the tool is used, and nothing of its accuracy."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.batch.results import DETECTIONS
from synapse_detect.batch.run import detect_to_folder
from synapse_detect.config import Settings
from synapse_detect.detector import Detector
from synapse_detect.io.files import PathLike, atomic_path, check_output, write_table
from synapse_detect.io.images import open_images
from synapse_detect.io.images.tiff import write_calibrated_tiff
from synapse_detect.io.replacing import replacing
from synapse_detect.progress import Progress, silent
from synapse_detect.report.pictures import overlay, write_png
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

SIDE_PX = 1024
# Learned features need no download, and drawings are learned in few steps.
ENCODER = {"patch_px": 24, "nm_per_px": 18, "width": 8, "depth": 3, "steps": 200}
CHANGES = {"first_pass": {"encoder": ENCODER}, "features": {"kind": "learned", "encoder": ENCODER}}
NOTICE = "SYNTHETIC.txt"
NOTICE_TEXT = "These images are drawings, not microscopy. `synapse-detect demo` replaces them on each run.\n"
FILES = ("train.tif", "train-marks.csv", "new.tif", "new-marks.csv", "model.safetensors", "overlay.png")


class Demo(NamedTuple):
    training_marks: int
    drawn_synapses: int
    detections: pd.DataFrame
    overlay: Path


def run_demo(
    folder: PathLike, device: str = "auto", overwrite: bool = False, progress: Progress = silent
) -> Demo:
    """Train on one drawing and detect in another. The images, marks, model and results stay in `folder`."""
    folder = Path(folder)
    results = folder / "detected"
    for path in (*(folder / name for name in FILES), results / DETECTIONS):
        check_output(path, [], overwrite or (folder / NOTICE).exists())
    with atomic_path(folder / NOTICE) as temporary:
        temporary.write_text(NOTICE_TEXT)

    with replacing(folder) as staging:
        train_image, train_marks, image, marks, model, picture = (staging / name for name in FILES)
        known = _draw(train_image, train_marks, seed=0)
        drawn = _draw(image, marks, seed=1)
        detector = Detector.fit(
            train_image, train_marks, Settings().changed(CHANGES), device=device, progress=progress
        )
        detector.save(model)
    # The run's record names its inputs, so it waits until they are in place.
    image, model = folder / image.name, folder / model.name
    detect_to_folder(model, image, results, device=device, overwrite=True, progress=progress)
    detections = pd.read_csv(results / DETECTIONS)
    with replacing(folder) as staging:
        found = detections[["y", "x"]].to_numpy()
        write_png(staging / picture.name, overlay(open_images(image)[0], 0, found, drawn[:, 1:]))
    return Demo(len(known), len(drawn), detections, folder / picture.name)


def _draw(image_path: Path, marks_path: Path, seed: int) -> np.ndarray:
    """Write a drawing and its marks, and return the marks."""
    pixels, marks = synthetic_tissue(seed, SIDE_PX, SIDE_PX)
    write_calibrated_tiff(image_path, pixels[0], (PIXEL_SIZE_NM, PIXEL_SIZE_NM))
    table = pd.DataFrame(marks.astype(int), columns=["z", "y", "x"])
    table.insert(0, "image", image_path.name)
    write_table(table, marks_path)
    return marks
