"""Whole synapses in volumes, by the protocol, beside the 3D U-Net. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.volumes [PART...] [--seeds N] [--keep FOLDER]
"""

import functools

import numpy as np
import pandas as pd

from benchmarks import conditions
from benchmarks.accuracy import Trial, summarise
from benchmarks.peers.unet3d import UNet3D
from benchmarks.reference import independent_score_3d, reference_folder
from benchmarks.tables import parser_for, publish
from synapse_detect import (
    Detector,
    ImageOptions,
    MarkOptions,
    Settings,
    open_images,
    read_marks,
    score_detections,
)
from synapse_detect.evaluation.mask_truth import linked_profiles
from synapse_detect.kernels.devices import choose_device

SETS = ("cortex", "coarse")
FEW_MARKS = 20
SHIFT_NM = 250


class VolumeTrial(Trial):
    def __init__(self, name, train_half, test_half, seed, keep):
        super().__init__(name, train_half, test_half, seed)
        self.keep, self.thickness_nm = keep, self.images[0].section_thickness_nm
        self.weight = self.figures(pd.DataFrame(columns=["z", "y", "x", "score"]))["marks"]

    def figures(self, synapses):
        return independent_score_3d(self.truth, synapses, self.size_nm, self.thickness_nm)

    def judge(self, synapses, threshold=None):
        figures = self.figures(synapses)
        result = {"AP": figures["ap"], "best F1": figures["best_f1"]}
        if threshold is not None:
            own = self.figures(synapses[synapses["score"] >= threshold])
            result |= {"F1": own["f1"], "count": own["count_ratio"]}
        return result

    def run(self, detector):
        return self.judge(detector.detect_synapses(self.images, 0), detector.threshold)

    @functools.cached_property
    def detector(self):
        return self.trained("default", self.keep)

    @functools.cached_property
    def layers(self):
        return np.stack([self.images[0].read(z) for z in range(self.images[0].shape[0])]).astype(np.float32)

    def changes(self, copies):
        """For each named copy of the test half: its synapses over the plain one's, and the change of F1."""

        def detect(greys):
            images = open_images(conditions.to_bytes(greys), ImageOptions(self.size_nm, self.thickness_nm))
            found = self.detector.detect_synapses(images)
            return len(found), self.figures(found)["f1"]

        count, f1 = detect(self.layers)
        for name, greys in copies:
            changed = detect(greys)
            yield name, {"count": changed[0] / count, "F1": changed[1] - f1}


def default(trial):
    """The unchanged half, at the model's own threshold."""
    yield "Default", (figures := trial.run(trial.detector))
    yield f"Default, in half {trial.truth.stem} alone", figures


def few_marks(trial):
    """The other synapses stay unmarked, inside the same regions."""
    is_mark = trial.train_marks["label"] == "synapse"
    kept = trial.train_marks[is_mark].sample(FEW_MARKS, random_state=trial.seed)
    marks = pd.concat([kept, trial.train_marks[~is_mark]])
    found = trial.fit(Settings(threshold=0.5), marks).detect_synapses(
        trial.images, 0
    )  # AP needs no threshold.
    yield f"Only {FEW_MARKS} marks", trial.judge(found)


def sections(trial):
    """Every twentieth section is spoiled."""
    layers, shift_px = trial.layers, round(SHIFT_NM / trial.size_nm)
    number = np.arange(len(layers))[:, None, None]
    is_spoiled, shifted = number % 20 == 10, np.roll(layers, shift_px, 2)
    yield from trial.changes(
        {
            "Every twentieth section blank": np.where(is_spoiled, 0, layers),
            "Every twentieth of other tissue": np.where(is_spoiled, layers[::-1, ::-1], layers),
            f"Every twentieth shifted by {SHIFT_NM} nm": np.where(is_spoiled, shifted, layers),
        }.items()
    )
    # The marks do not move with the tissue, so only the count says anything.
    for name, figures in trial.changes(
        [("A jump after every twenty", np.where(number // 20 % 2, shifted, layers))]
    ):
        yield name, {"count": figures["count"]}


def imaging(trial):
    """Synapses over those in the unchanged half, and the change of F1."""
    copies = (
        (name, how(trial.layers, trial.size_nm, trial.random)) for name, how in conditions.IMAGING.items()
    )
    yield from trial.changes(copies)


def unet(trial):
    """The 3D U-Net with 800 steps."""
    marks = read_marks(trial.train_marks, trial.train_images)
    found = UNet3D(choose_device()).fit(trial.train_images[0], marks, trial.seed).detect(trial.images[0])
    yield "3D U-Net", trial.judge(pd.DataFrame(found, columns=["z", "y", "x", "score"]))


def thinned(seeds, keep):
    """Synapses in epfl's volume with only every third layer, over those with all; by a model of profiles."""
    (image,) = open_images(reference_folder() / "data" / "epfl" / "volume.tif")
    layers = np.stack([image.read(z) for z in range(image.shape[0])])
    for seed in range(seeds):
        for halves in ("ab", "ba"):
            trial = Trial("epfl", *halves, seed)
            detector = trial.trained("default", keep)

            def count(first, step, detector=detector):
                options = ImageOptions(image.pixel_size_nm, step * image.section_thickness_nm)
                return len(detector.detect_synapses(open_images(layers[first::step], options)))

            whole = count(0, 1)
            yield from trial.records((f"From layer {at}", {"count": count(at, 3) / whole}) for at in range(3))


def fly(seeds, keep):
    """vnc, with one mark at the centre of each synapse's masks."""

    def centres(half):
        folder = reference_folder() / "data" / "vnc"
        profiles = linked_profiles(folder / f"{half}-masks", open_images(folder / half))
        return profiles.groupby("synapse")[["z", "y", "x"]].mean().round()

    options = MarkOptions(marking="synapses", all_layers_marked=True)
    for seed in range(seeds):
        for halves in ("ab", "ba"):
            trial = Trial("vnc", *halves, seed)
            detector = Detector.fit(
                trial.train_images, centres(halves[0]), Settings(seed=seed), mark_options=options
            )
            found = detector.detect_synapses(trial.images, 0)
            whole = score_detections(
                centres(halves[1]), found, trial.images, threshold=detector.threshold, mark_options=options
            )
            rows = [("Whole synapses", {"AP": whole["ap"], "F1": whole["f1"], "count": whole["count_ratio"]})]
            yield from trial.records([*rows, ("Their profiles", trial.run(detector))])


TABLES = {sections: "volumes-steady", imaging: "volumes-steady", thinned: "thinned", fly: "fly"}
PARTS = {part.__name__: part for part in (default, few_marks, sections, imaging, unet, thinned, fly)}


def main():
    parser = parser_for(__doc__, PARTS, seeds=3)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    options = parser.parse_args()
    for part in map(PARTS.get, options.parts or PARTS):
        if part in (thinned, fly):
            records = list(part(options.seeds, options.keep))
        else:
            trials = VolumeTrial.all(options.sets, options.seeds, options.keep)
            records = [record for trial in trials for record in trial.records(part(trial))]
        publish(TABLES.get(part, "volumes"), summarise(records), options, adds=True)


if __name__ == "__main__":
    main()
