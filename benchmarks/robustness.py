"""Whether counts follow the synapses alone, beside the U-Net. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.robustness [PART...] [--seeds N] [--keep FOLDER]
"""

import functools
import tempfile

import cv2
import numpy as np
import pandas as pd

from benchmarks import conditions
from benchmarks.accuracy import SETS, Trial, summarise
from benchmarks.reference import reference_folder
from benchmarks.tables import parser_for, publish
from synapse_detect import (
    ImageOptions,
    Settings,
    detect_to_folder,
    evaluate,
    open_images,
    read_marks,
    score_detections,
)

UNTOUCHED_BEYOND_NM = 400
ON_IT_NM = 40


class Case:
    """One half as arrays, and a tool that was trained on the other half."""

    def __init__(self, trial, tool, keep):
        self.trial, self.size_nm, self.keep = trial, trial.size_nm, keep
        self.layers = np.stack(
            [image.read(z) for image in trial.images for z in range(image.shape[0])]
        ).astype(np.float32)
        self.thickness_nm = trial.images[0].section_thickness_nm if len(trial.images) == 1 else None
        points = read_marks(trial.truth, trial.images).points
        self.marks = points.assign(z=points["image"] + points["z"], image="0")[["image", "z", "y", "x"]]
        self.peer = trial.unet(keep) if tool == "U-Net" else None
        # The U-Net has no threshold. It gets the one at which its count is right, which flatters it.
        self.threshold = (
            self.scored(self.layers)["score"].nlargest(len(points)).min()
            if self.peer
            else self.detector.threshold
        )

    @functools.cached_property
    def detector(self):
        return self.trial.trained("default", self.keep)

    def opened(self, greys):
        return open_images(conditions.to_bytes(greys), ImageOptions(self.size_nm, self.thickness_nm))

    def scored(self, greys):
        images = self.opened(greys)
        if self.peer is None:
            return self.detector.detect(images, 0)
        return (
            pd.DataFrame(self.peer.detect(images[0]), columns=["z", "y", "x", "score"])
            .astype({"z": int})
            .assign(image="0")
        )

    def detect(self, greys):
        return self.scored(greys).query("score >= @self.threshold")

    def figures(self, marks, found):
        return score_detections(marks, found, pixel_size_nm=self.size_nm)

    def mosaic(self):
        """The layers side by side, about square, and the marks in it."""
        count, height, width = self.layers.shape
        across = round((count * height / width) ** 0.5)
        used = count // across * across
        layer = np.block([list(row) for row in self.layers[:used].reshape(-1, across, height, width)])
        marks = self.marks[self.marks["z"] < used]
        return layer, marks.assign(
            z=0, y=marks["y"] + marks["z"] // across * height, x=marks["x"] + marks["z"] % across * width
        )


def imaging(case):
    """Detections over those in the unchanged half, and the change of F1."""
    before = case.figures(case.marks, case.detect(case.layers))
    for name, change in conditions.IMAGING.items():
        after = case.figures(case.marks, case.detect(change(case.layers, case.size_nm, case.trial.random)))
        yield name, {"count": after["detections"] / before["detections"], "F1": after["f1"] - before["f1"]}
    left = case.marks[case.marks["x"] <= case.marks["x"].median()]
    # Whole synapses go, as neighbouring layers support each other.
    after = case.figures(case.marks, case.detect(conditions.painted_out(case.layers, left, case.size_nm)))
    yield "Half of the synapses painted out", {"count": after["detections"] / before["detections"]}


def surroundings(case):
    """In a mosaic: false detections on the thing, the change of recall beside it, and the area."""
    layer, marks = case.mosaic()
    before = case.detect(layer[None])
    for name, spoil in conditions.SURROUNDINGS.items():
        pixels, is_tissue, is_touched = spoil(layer, case.size_nm, case.trial.random)
        away_px = cv2.distanceTransform((~is_touched).view(np.uint8), cv2.DIST_L2, 5)

        def away_nm(table, away_px=away_px):
            return away_px[table["y"].astype(int), table["x"].astype(int)].astype(float) * case.size_nm

        after, untouched = case.detect(pixels[None]), marks[away_nm(marks) > UNTOUCHED_BEYOND_NM]
        on_it = case.figures(marks, after[away_nm(after) < ON_IT_NM])
        figures = {"on it": on_it["detections"] - on_it["hits"]}
        if len(untouched):
            figures["recall"] = (
                case.figures(untouched, after)["recall"] - case.figures(untouched, before)["recall"]
            )
        if case.peer is None:
            area_um2 = sum(block.tissue_um2 for block in case.detector.score(case.opened(pixels[None])))
            figures["area"] = area_um2 / (is_tissue.sum() * case.size_nm**2 / 1e6)
        yield name, figures


def familiarity(case):
    """Familiarity, the count over the marks, and the share of images that get a warning."""
    for preset in ("default", "fast"):
        for name in SETS:
            folder = reference_folder() / "data" / name
            with tempfile.TemporaryDirectory() as results:
                run = detect_to_folder(
                    case.trial.trained(preset, case.keep), folder / case.trial.truth.stem, results
                )
            table, marks = (
                run.summary.fillna({"familiarity": 0}),
                len(pd.read_csv(folder / case.trial.truth.name)),
            )
            yield (
                f"{preset}, in {'its own' if name == case.trial.name else 'the other'} set",
                {
                    "familiarity": np.average(table["familiarity"], weights=table["familiarity_patches"]),
                    "count": table["profiles"].sum() / marks,
                    "warned": len(run.unfamiliar) / len(table),
                },
            )


def intervals(case):
    """What `evaluate` says on one half, and what the model then does on the other."""
    trial = case.trial
    said = evaluate(trial.train_images, trial.train_marks, Settings(seed=trial.seed)).headline
    done = case.figures(case.marks, case.detect(case.layers))
    for figure in ("f1", "precision", "count_ratio"):
        ends = {end: said[f"{figure}_{end}"] for end in ("low", "high")}
        yield f"{figure}, tested on {trial.truth.stem}", {"said": said[figure], **ends, "then": done[figure]}


PARTS = {part.__name__: part for part in (imaging, surroundings, familiarity, intervals)}
WITH_PEER = ("imaging", "surroundings")


def main():
    parser = parser_for(__doc__, PARTS, seeds=3)
    parser.add_argument("--peer-seeds", type=int, default=1, help="for the U-Net, which is slow to train")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        tools = {"synapse-detect": options.seeds, "U-Net": options.peer_seeds * (part in WITH_PEER)}
        for tool, seeds in tools.items():
            trials = Trial.all(SETS, seeds)
            records = [
                row for trial in trials for row in trial.records(PARTS[part](Case(trial, tool, options.keep)))
            ]
            if records:
                publish(part + "-unet" * (tool == "U-Net"), summarise(records), options)


if __name__ == "__main__":
    main()
