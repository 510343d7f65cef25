"""Outlines, sizes, types and partners, on the detections that hit a mark in the other half. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.measuring [PART...] [--seeds N] [--keep FOLDER]
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile
from scipy import ndimage
from scipy.stats import spearmanr

from benchmarks import accuracy, conditions, volumes
from benchmarks.speed import race
from benchmarks.tables import parser_for, publish
from synapse_detect import ImageOptions, detect_to_folder, open_images, read_marks
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.geometry.row_neighbours import row_pairs
from synapse_detect.progress import silent
from synapse_detect.training.details import with_measurer
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM, claim
from synapse_detect.training.train import prepare

MASKS = 10
CHANGES = ("Blur of 5 nm", "Sharpened", "Gamma 1.6", "Gamma 0.6")
PLACE = ["image", "z", "y", "x"]


def taught(trial, keep, details=None):
    """The trial's model, whose measurer has also learned a table of details. Detection stays as it is."""
    detector = trial.trained("default", keep)
    marks = read_marks([trial.train_marks, *([] if details is None else [details])], trial.train_images)
    model = detector.model
    data = prepare(trial.train_images, marks, model.settings, model.stages, None, model.device, silent)
    return replace(detector, model=with_measurer(data, model)[0])


def beside(trial, half, name):
    return trial.truth.with_name(
        f"{trial.truth.stem if half == 'test' else trial.label.split('-')[1]}-{name}"
    )


def hits(trial, found, truth):
    """The rows of both tables that match."""
    thickness_nm = getattr(trial, "thickness_nm", None)
    numbers = {image.name: number for number, image in enumerate(trial.images)}
    rows = (
        np.column_stack(
            [table["image"].map(numbers), table[PLACE[1:]] * [thickness_nm or 1, *[trial.size_nm] * 2]]
        )
        for table in (found, truth)
    )
    pairs = row_pairs(*rows, WHOLE_MATCH_RADIUS_NM, 3) if thickness_nm else row_pairs(*rows, MATCH_RADIUS_NM)
    claimed = claim(*pairs, found["score"].to_numpy())
    return found[claimed >= 0].reset_index(drop=True), truth.iloc[claimed[claimed >= 0]].reset_index(
        drop=True
    )


def against_masks(trial, detector):
    """From the label images. The true length is that between a mask's farthest pixels."""
    with tempfile.TemporaryDirectory() as folder:
        detect_to_folder(detector, trial.images, folder, exports=["labels"])
        found, truth = hits(trial, pd.read_csv(Path(folder, "detections.csv")), pd.read_csv(trial.truth))
        labels, masks = (
            {image.name: tifffile.imread(path(image.name)).reshape(image.shape) for image in trial.images}
            for path in (lambda name: Path(folder, "labels", f"{name}.labels.tif"), trial.masks.joinpath)
        )
    dice, true_nm = [], []
    for one, mark in zip(found.itertuples(), truth.itertuples(), strict=True):
        parts = ndimage.label(masks[mark.image][mark.z] > 127, np.ones((3, 3)))[0]
        drawn, ours = parts == parts[int(mark.y), int(mark.x)], labels[mark.image][mark.z] == one.id
        hull = cv2.convexHull(np.argwhere(drawn).astype(np.int32))[:, 0]
        dice.append(2 * (drawn & ours).sum() / (drawn.sum() + ours.sum()))
        true_nm.append((np.linalg.norm(hull[:, None] - hull, axis=2).max() + 1) * trial.size_nm)
    return found.assign(dice=dice, true_nm=true_nm)


def outlines(trial, keep):
    """Dice, and the length's median error and mean over the true mean."""
    drawn = read_marks(beside(trial, "train", "masks"), trial.train_images)
    some = drawn.points.join(drawn.details["outline"]).dropna().sample(MASKS, random_state=trial.seed)
    some["image"] = [trial.train_images[number].name for number in some["image"]]
    for name, details in {"from clicks": None, f"with {MASKS} masks": some}.items():
        yield name, against_masks(trial, taught(trial, keep, details))


def outline_figures(rows):
    return {
        "Dice": rows["dice"].mean(),
        "error": (rows["length_nm"] / rows["true_nm"] - 1).abs().median(),
        "mean": rows["length_nm"].mean() / rows["true_nm"].mean(),
    }


def areas(trial, keep):
    """The rank correlation of the area with the authors' size of the density."""
    found, facts = hits(
        trial,
        taught(trial, keep).detect_synapses(trial.images),
        pd.read_csv(beside(trial, "test", "facts.csv")),
    )
    yield "all hits", found.join(facts["psd_size"])
    yield "those that no edge cuts", found.join(facts["psd_size"])[~found["is_cut"]]


def area_figures(rows):
    return {
        "rank correlation": spearmanr(rows["area_um2"], rows["psd_size"])[0],
        "median µm²": rows["area_um2"].median(),
    }


def types(trial, keep):
    """Balanced accuracy, and how often the rarer type is given for each time that it is true."""
    for column in ("target", "axon_type"):
        facts = pd.read_csv(beside(trial, "train", "facts.csv"))
        found = taught(trial, keep, facts[PLACE].assign(type=facts[column])).detect_synapses(trial.images)
        found, truth = hits(trial, found, pd.read_csv(beside(trial, "test", "facts.csv")))
        yield " or ".join(facts[column].value_counts().index), found.assign(truth=truth[column])


def type_figures(rows):
    rarer = rows["truth"].value_counts().index[-1]
    return {
        "balanced accuracy": (rows["type"] == rows["truth"]).groupby(rows["truth"]).mean().mean(),
        "count": (rows["type"] == rarer).sum() / (rows["truth"] == rarer).sum(),
    }


def partners(trial, keep):
    """The share for which both neurons are right."""
    detector = taught(
        trial, keep, pd.read_csv(beside(trial, "train", "partners.csv"))[PLACE + PARTNER_COLUMNS]
    )
    found = detector.detect_synapses(trial.images, segmentation=beside(trial, "test", "neurons"))
    found, truth = hits(trial, found, pd.read_csv(beside(trial, "test", "partners.csv")))
    ids = ["pre_id", "post_id"]
    yield "both partners", found.assign(is_right=(found[ids].fillna(0) == truth[ids]).all(axis=1))


def imaging(trial, keep):
    """The mean size in a changed copy over that in the plain one, of the synapses that are found in both."""
    detector, is_whole = taught(trial, keep), isinstance(trial, volumes.VolumeTrial)
    size, detect = ("area_um2", detector.detect_synapses) if is_whole else ("length_nm", detector.detect)
    stacks = {
        image.name: np.stack([image.read(z) for z in range(image.shape[0])]).astype(np.float32)
        for image in trial.images
    }

    def found_in(change):
        copies = [
            conditions.to_bytes(change(stack, trial.size_nm, trial.random)) for stack in stacks.values()
        ]
        found = detect(open_images(copies, ImageOptions(trial.size_nm, trial.images[0].section_thickness_nm)))
        return found.assign(image=[list(stacks)[int(number)] for number in found["image"]])

    plain = found_in(lambda stack, *_: stack)
    for name in CHANGES:
        after, before = hits(trial, found_in(conditions.IMAGING[name]), plain)
        yield name, pd.DataFrame({"after": after[size], "before": before[size]})


def cost(trial, keep):
    """The time of `detect` with measuring over that without."""
    taught_more = {}
    if isinstance(trial, volumes.VolumeTrial):
        facts = pd.read_csv(beside(trial, "train", "facts.csv"))
        taught_more["with types"] = facts[PLACE].assign(type=facts["target"])
    for name, details in ({"outlines and sizes": None} | taught_more).items():
        on = taught(trial, keep, details)
        off = replace(on, model=replace(on.model, settings=on.settings.changed({"measure": False})))
        after, before = race(*(lambda one=one: one.detect(trial.images) for one in (on, off)))
        yield name, pd.DataFrame({"after": [after], "before": [before]})


def ratio(rows):
    return {"ratio": rows["after"].sum() / rows["before"].sum()}


ALL_SETS = (*accuracy.SETS, *volumes.SETS)
PARTS = {
    "outlines": (outlines, outline_figures, accuracy.SETS),
    "areas": (areas, area_figures, volumes.SETS),
    "types": (types, type_figures, ["coarse"]),
    "partners": (partners, lambda rows: {"right": rows["is_right"].mean()}, ["cortex"]),
    "imaging": (imaging, ratio, ALL_SETS),
    "cost": (cost, ratio, ALL_SETS),
}


def records(part, figures, name, seed, keep):
    """The hits of both directions are pooled."""
    trials = (
        volumes.VolumeTrial(name, *halves, seed, keep)
        if name in volumes.SETS
        else accuracy.Trial(name, *halves, seed)
        for halves in ("ab", "ba")
    )
    rows = pd.concat([table.assign(row=row) for trial in trials for row, table in part(trial, keep)])
    for row, own in rows.groupby("row", sort=False):
        for figure, value in figures(own).items():
            yield {"set": name, "seed": seed, "marks": 1, "row": row, "figure": figure, "value": value}


def main():
    options = parser_for(__doc__, PARTS, seeds=3).parse_args()
    for part, figures, names in map(PARTS.get, options.parts or PARTS):
        found = [
            record
            for name in names
            for seed in range(options.seeds)
            for record in records(part, figures, name, seed, options.keep)
        ]
        publish(f"measuring-{part.__name__}", accuracy.summarise(found), options)


if __name__ == "__main__":
    main()
