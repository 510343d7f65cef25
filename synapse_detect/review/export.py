"""What a review exports: its points and outlines, and its model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.detector import Detector
from synapse_detect.io.exports import EXPORTS, OUTLINES, export_detections
from synapse_detect.io.files import safe_file_name, write_table
from synapse_detect.io.images import Image
from synapse_detect.io.marks.own_csv import outline_cell
from synapse_detect.io.marks.records import by_name
from synapse_detect.io.replacing import replacing

TABLES, POINTS, MODEL = "proofread", "proofread.csv", "proofread.safetensors"
FORMATS = ("napari", "imagej", "nml")


def export_paths(folder: Path, images: Sequence[Image]) -> list[Path]:
    names = [
        Path(within, safe_file_name(image.name) + EXPORTS[kind].suffix)
        for image in images
        for kind in FORMATS
        for within in (["", OUTLINES] if EXPORTS[kind].write_outlines else [""])
    ]
    return [folder / POINTS, folder / MODEL, *(folder / name for name in names)]


def write_points(
    folder: Path, images: Sequence[Image], results: pd.DataFrame, detector: Detector | None
) -> None:
    table = by_name(images, results)
    if has_outlines := "outline" in table:
        table["outline"] = table.pop("outline").map(outline_cell, na_action="ignore")
    with replacing(folder) as staging:
        write_table(table, staging / POINTS)
        for number, image in enumerate(images):
            own = results[results["image"] == number]
            profiles = own.assign(id=np.arange(len(own)) + 1).reindex(columns=["z", "id", "type", "outline"])
            for kind in FORMATS:
                export_detections(kind, own, image, staging, profiles if has_outlines else None)
        if detector:
            detector.save(staging / MODEL)
