"""Accuracy by the protocol: train on one half, detect in the other, both ways, for several seeds.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.accuracy [PART...] [--seeds N]
"""

import numpy as np
import pandas as pd
import torch

from benchmarks.peers.forest import Forest
from benchmarks.peers.unet import UNet
from benchmarks.reference import independent_score, reference_folder
from benchmarks.tables import parser_for, publish
from synapse_detect import Detector, Settings, open_images, read_marks, score_detections
from synapse_detect.config import PRESETS
from synapse_detect.detection.scenes import read_scene
from synapse_detect.geometry.blocks import Block, grid
from synapse_detect.geometry.coordinates import px_to_corner_nm
from synapse_detect.kernels.devices import choose_device
from synapse_detect.stages.select import layer_step, select

SETS = ("vnc", "epfl")


class Trial:
    """One direction on one set, with one seed."""

    def __init__(self, name, train_half, test_half, seed):
        self.name, self.label, self.seed = name, f"{name}-{train_half}-{seed}", seed
        folder = reference_folder() / "data" / name
        self.train_images, self.images = open_images(folder / train_half), open_images(folder / test_half)
        self.train_marks = pd.read_csv(folder / f"{train_half}.csv")
        self.truth, self.masks = folder / f"{test_half}.csv", folder / f"{test_half}-masks"
        self.size_nm = self.images[0].pixel_size_nm
        self.weight = len(pd.read_csv(self.truth))
        self.random = np.random.default_rng(seed)

    @classmethod
    def all(cls, names, seeds, *more):
        return (
            cls(name, *halves, seed, *more)
            for name in names
            for seed in range(seeds)
            for halves in ("ab", "ba")
        )

    def fit(self, settings, marks=None):
        marks = self.train_marks if marks is None else marks
        return Detector.fit(self.train_images, marks, settings.changed({"seed": self.seed}))

    def trained(self, preset, keep):
        """Kept in a folder, and taken from there the next time."""
        path = keep / f"{self.label}-{preset}.safetensors"
        if not path.exists():
            self.fit(Settings.preset(preset)).save(path)
        return Detector.load(path)

    def judge(self, detections, threshold=None):
        figures = independent_score(self.truth, detections, self.size_nm)
        result = {"AP": figures["ap"], "best F1": figures["best_f1"]}
        if threshold is not None:
            accepted = detections[detections["score"] >= threshold]
            own = independent_score(self.truth, accepted, self.size_nm)
            result |= {"F1": own["f1"], "count": own["detections"] / own["marks"]}
        return result

    def run(self, detector):
        return self.judge(detector.detect(self.images, 0), detector.threshold)

    def unet(self, keep):
        kept = keep / f"{self.label}.pt"
        if kept.exists():
            return UNet(choose_device(), torch.load(kept))
        marks = read_marks(self.train_marks, self.train_images)
        peer = UNet(choose_device()).fit(self.train_images, marks, self.seed)
        torch.save(peer.network.state_dict(), kept)
        return peer

    def records(self, rows):
        """Named rows of figures, each with its table if that is another -> what `summarise` takes."""
        place = {"set": self.name, "seed": self.seed, "marks": self.weight}
        return [
            place | {"row": row, "figure": key, "value": figures[key], "table": next(iter(table), None)}
            for row, figures, *table in rows
            for key in figures
        ]

    def peer_table(self, detect):
        tables = [
            pd.DataFrame(detect(image), columns=["z", "y", "x", "score"]).assign(image=image.name)
            for image in self.images
        ]
        return pd.concat(tables).astype({"z": int})


def default(trial, options):
    detector = trial.trained("default", options.keep)
    yield "Default", (figures := trial.run(detector))
    yield f"Count in half {trial.truth.stem}", {"": figures["count"]}, "details"
    yield "Marks with a candidate within 100 nm", {"": reach(trial, detector)}, "details"
    found = detector.detect(trial.images)
    hits = score_detections(trial.truth, found, trial.images)["hits"]
    yield (
        "The detections' probabilities, summed, over their hits",
        {"": found["probability"].sum() / hits},
        "details",
    )
    if trial.name == "vnc":
        whole = score_detections(trial.masks, found, trial.images, in_3d=True)
        yield "Linked synapses: F1", {"": whole["f1"]}, "details"
        yield "Linked synapses: count", {"": whole["detected_synapses"] / whole["true_synapses"]}, "details"


def reach(trial, detector):
    """The share of test marks with a candidate within 100 nm."""
    reached = []
    for (number, z), marks in read_marks(trial.truth, trial.images).points.groupby(["image", "z"]):
        [rows], [columns] = grid(trial.images[number], detector.settings.blocks)
        model = detector.model
        scene = read_scene(
            trial.images, [Block(number, z, rows, columns)], model.settings, model.stages, model.device
        )
        candidates_nm = detector.model.funnel(scene).candidates[:, 1:].cpu().numpy()
        marks_nm = px_to_corner_nm(marks[["y", "x"]].to_numpy(), trial.size_nm)
        reached.extend(np.linalg.norm(marks_nm[:, None] - candidates_nm, axis=2).min(1) <= 100)
    return np.mean(reached)


def fast(trial, options):
    yield "`--preset fast`", trial.run(trial.trained("fast", options.keep))


def shortcuts(trial, options):
    """Without the estimates, and without any of the cheaper ways to a vector."""
    for name, changes in {
        "Default": {},
        "The full network in place of the slim one": {"features": {"slim": False}},
        "The less likely candidates dropped": {"first_pass": {"passed": 2}},
        "The less likely candidates described too": {"first_pass": {"described": 6}},
        "No shortcut: `--preset accurate`": PRESETS["accurate"],
    }.items():
        yield name, {"AP": trial.run(trial.fit(Settings(threshold=0.47).changed(changes)))["AP"]}


def variants(trial, options):
    yield "`--preset classic`", trial.run(trial.fit(Settings.preset("classic")))
    for kind in ("learned", "disk"):
        yield f"`--features {kind}`", trial.run(trial.fit(Settings().changed({"features": {"kind": kind}})))


def careless_marks(trial, options):
    marks, (_, height, width) = trial.train_marks, trial.train_images[0].shape
    # Uniform over a disk of 50 nm.
    move_px = 50 / trial.size_nm * np.sqrt(trial.random.random(len(marks)))
    angle = trial.random.uniform(0, 2 * np.pi, len(marks))
    y, x = marks["y"] + move_px * np.sin(angle), marks["x"] + move_px * np.cos(angle)
    for name, changed in {
        "Half of the marks deleted": marks.sample(frac=0.5, random_state=trial.seed),
        "Only 20 marks": marks.sample(20, random_state=trial.seed),
        "Clicks moved by up to 50 nm": marks.assign(y=y.clip(0, height - 1), x=x.clip(0, width - 1)),
    }.items():
        yield name, trial.run(trial.fit(Settings(), changed))


def unet(trial, options):
    peer = trial.unet(options.keep)
    yield "U-Net", trial.judge(trial.peer_table(peer.detect))

    def with_our_tricks(image):
        rows = torch.tensor(peer.detect(image, views=8)).float()
        steps = torch.full((len(rows),), layer_step(image.section_thickness_nm, Settings().select))
        points_nm = rows[:, :3] * torch.tensor([1, trial.size_nm, trial.size_nm])
        rows[:, 3] = select(points_nm, rows[:, 3], steps, Settings().select)
        return rows[rows[:, 3] >= 0].numpy()

    yield "U-Net with 8 views, layer agreement and fading", trial.judge(trial.peer_table(with_our_tricks))


def forest(trial, options):
    peer = Forest().fit(trial.train_images, read_marks(trial.train_marks, trial.train_images), trial.seed)
    yield "Random forest", trial.judge(trial.peer_table(peer.detect))


TABLES = {"shortcuts": "shortcuts", "careless_marks": "careless"}
GROUPS = {
    group.__name__: group for group in (default, fast, shortcuts, variants, careless_marks, unet, forest)
}


def summarise(records):
    """The directions averaged by their marks; then the mean of the seeds, and half their range."""
    table = pd.DataFrame(records)
    table["value"] *= table["marks"]
    sums = table.groupby(["row", "figure", "set", "seed"], sort=False)[["value", "marks"]].sum()
    seeds = (sums["value"] / sums["marks"]).groupby(["row", "figure", "set"], sort=False)
    cells = seeds.apply(lambda v: f"{v.mean():.3f}" + f" ± {np.ptp(v) / 2:.3f}" * (len(v) > 1))
    columns = dict.fromkeys(
        (figure, name) for name in table["set"].unique() for _, figure, other in cells.index if other == name
    )
    return [
        {"": row}
        | {f"{name} {figure}".strip(): cells.get((row, figure, name), "") for figure, name in columns}
        | {"Seeds": table["seed"].nunique()}
        for row in table["row"].unique()
    ]


def main():
    options = parser_for(__doc__, GROUPS, seeds=3).parse_args()
    for group in options.parts or GROUPS:
        records = [
            record
            for trial in Trial.all(SETS, options.seeds)
            for record in trial.records(GROUPS[group](trial, options))
        ]
        for table in dict.fromkeys(record["table"] for record in records):
            rows = summarise([record for record in records if record["table"] == table])
            publish(table or TABLES.get(group, "accuracy"), rows, options, adds=True)


if __name__ == "__main__":
    main()
