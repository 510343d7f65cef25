"""Train on a mosaic of which only a corner is marked, and score on the other half of the set.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.marked_area [--seeds N] [--whole]
"""

import numpy as np
import pandas as pd

from benchmarks.accuracy import SETS, Trial, summarise
from benchmarks.reference import independent_score
from benchmarks.tables import parser_for, publish
from synapse_detect import Detector, ImageOptions, MarkOptions, Settings, open_images, read_marks
from synapse_detect.io.marks.marked_area import area_um2

COLUMNS, ROWS = 4, 6
CORNER_COLUMNS, CORNER_ROWS = 2, 3


def corner_of_mosaic(trial):
    """The mosaic, the marks of its corner, and that corner as a region.

    The corner holds layers from all through the half. The rest holds the other layers, and repeats them.
    """
    layers = [(number, z) for number, image in enumerate(trial.train_images) for z in range(image.shape[0])]
    picks = np.linspace(0, len(layers) - 1, CORNER_ROWS * CORNER_COLUMNS).round().astype(int)
    order = np.resize(np.setdiff1d(range(len(layers)), picks), (ROWS, COLUMNS))
    order[:CORNER_ROWS, :CORNER_COLUMNS] = picks.reshape(CORNER_ROWS, CORNER_COLUMNS)
    tiles = [trial.train_images[number].read(z) for number, z in layers]
    pixels = np.block([[tiles[at] for at in row] for row in order])

    (height, width), synapses = tiles[0].shape, read_marks(trial.train_marks, trial.train_images).synapses
    marks = []
    for row, column in np.ndindex(CORNER_ROWS, CORNER_COLUMNS):
        is_in_tile = (synapses[["image", "z"]] == list(layers[order[row, column]])).all(axis=1)
        marks.append(synapses.loc[is_in_tile, ["y", "x"]] + np.array([row * height, column * width]))
    box = {"y": 0, "x": 0, "height": CORNER_ROWS * height, "width": CORNER_COLUMNS * width}
    region = pd.DataFrame([box | {"label": "region"}])
    return open_images(pixels, ImageOptions(trial.size_nm)), pd.concat(marks), region


def compare(trial, with_whole):
    mosaic, marks, region = corner_of_mosaic(trial)
    ways = {"with a region": read_marks([marks, region], mosaic), "without": read_marks(marks, mosaic)}
    if with_whole:
        ways["--all-layers-marked"] = read_marks(marks, mosaic, MarkOptions(all_layers_marked=True))
    for way, marked in ways.items():
        detector = Detector.fit(mosaic, marked, Settings().changed({"seed": trial.seed}))
        detections = detector.detect(trial.images)
        yield (
            way,
            {
                "marks": len(marks),
                "µm²": area_um2(marked.regions, mosaic),
                "F1": independent_score(trial.truth, detections, trial.size_nm)["f1"],
                "count ratio": len(detections) / len(pd.read_csv(trial.truth)),
            },
        )


def main():
    parser = parser_for(__doc__, seeds=3)
    parser.add_argument("--whole", action="store_true", help="also take the whole mosaic for marked")
    options = parser.parse_args()
    records = [
        {"set": name, "seed": seed, "marks": 1, "row": row, "figure": figure, "value": value}
        for name in SETS
        for seed in range(options.seeds)
        for row, figures in compare(Trial(name, "a", "b", seed), options.whole)
        for figure, value in figures.items()
    ]
    publish("marked-corner", summarise(records), options)


if __name__ == "__main__":
    main()
