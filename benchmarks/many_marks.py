"""Time and peak memory of `train` with over 5,000 marks, through the command line. Needs Linux.

    SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.many_marks [SET...]

A half is mirrored over and over, with its marks. That measures cost, not accuracy.
"""

import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.reference import reference_folder
from benchmarks.tables import parser_for, publish
from benchmarks.workloads import COMMAND, measure, write_texture
from synapse_detect import open_images, read_marks

COPIES = {"vnc": (3, 6, 3), "cortex": (3, 5, 8), "coarse": (3, 3, 3)}


def train(name, folder):
    images = open_images(reference_folder() / "data" / name / "a")
    marks, shape = read_marks(reference_folder() / "data" / name / "a.csv", images), np.array(images[0].shape)
    points = marks.synapses[["z", "y", "x"]].to_numpy()
    copies = np.array(list(itertools.product(*map(range, COPIES[name]))))[:, None]
    mirrored = (copies * shape + np.where(copies % 2, shape - 1 - points, points)).reshape(-1, 3)
    pd.DataFrame(mirrored, columns=["z", "y", "x"]).to_csv(folder / "marks.csv", index=False)
    image = write_texture(folder / "image.tif", images[0], *(shape * COPIES[name]).tolist())
    options = ["--marks", folder / "marks.csv", "--marking", marks.marking, "--all-layers-marked"]
    run = measure(*COMMAND, "train", image, *options, "-o", folder / f"{name}.safetensors")
    used = re.search(r"Learned from (\d+)", run.said)[1]
    return {
        "Set": name,
        "Marks": len(mirrored),
        "Used": used,
        "s": round(run.wall_s),
        "MB": round(run.peak_mb),
    }


if __name__ == "__main__":
    parsed = parser_for(__doc__, COPIES).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        publish(
            "many-marks", [train(name, Path(scratch)) for name in parsed.parts or COPIES], parsed, adds=True
        )
