"""How quickly proofreading teaches: a simulated reviewer on one half of each set, scored on the other half.

    SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.review --seeds 3

The reviewer starts from a few marks drawn at random, which leaves their layers partly marked. It accepts a
detection that lies within the matching radius of a true mark, rejects any other, and retrains at intervals.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.reference import reference_folder
from benchmarks.tables import parser_for, publish
from synapse_detect import Detector, Place, Review, Settings, open_images, read_marks
from synapse_detect.io.images import Image
from synapse_detect.io.marks.records import by_name
from synapse_detect.review.places import by_number, nearest
from synapse_detect.training.ranking import MATCH_RADIUS_NM, Ranking, match

FIRST_MARKS, DECISIONS_PER_TRAINING, TRAININGS = 10, 20, 3
FULLY_MARKED = -1  # In place of a number of decisions.

Order = Callable[[Review, np.random.Generator], pd.DataFrame]
ORDERS: dict[str, Order] = {
    "Ours": lambda review, _: review.queue(),
    # The same detections and near misses, so that only the order differs.
    "Our queue, shuffled": lambda review, random: review.queue().sample(frac=1, random_state=random),
    # Whatever the first pass lets through, at any score.
    "Random candidates": lambda review, random: review.detections.query("status == 'unreviewed'").sample(
        frac=1, random_state=random
    ),
}


def average_precision(detector: Detector, images: Sequence[Image], truth: pd.DataFrame) -> float:
    found = by_number(images, detector.detect(images, threshold=0))
    depth, size_nm = max(image.shape[0] for image in images), images[0].pixel_size_nm
    detections, marks = (
        torch.tensor(
            np.column_stack([table["image"] * depth + table["z"], table[["y", "x"]] * size_nm])
        ).float()
        for table in (found, truth)
    )
    scores = found["score"].to_numpy()
    return Ranking(
        scores, match(detections, torch.tensor(scores), marks) >= 0, len(truth)
    ).average_precision()


def proofread(review: Review, truth: pd.DataFrame, order: Order, seed: int) -> Iterator[Detector]:
    """The model after each training. If the queue runs dry, the round's other decisions are forfeited."""
    random = np.random.default_rng(seed)
    for _ in range(TRAININGS):
        review.detect()
        for _ in range(DECISIONS_PER_TRAINING):
            for place in map(Place.of, order(review, random).head(1).itertuples()):
                is_true = nearest(review.images, place.table(), truth, MATCH_RADIUS_NM).is_found[0]
                (review.accept if is_true else review.reject)(place)
        review.train()
        yield review.detector


def run(folder: Path, reviewed: str, tested: str, seed: int) -> Iterator[tuple[str, int, float, int]]:
    """The order, the number of decisions, the AP and the number of test marks."""
    images, test_images = open_images(folder / reviewed), open_images(folder / tested)
    marks = read_marks(folder / f"{reviewed}.csv", images)
    test_marks = read_marks(folder / f"{tested}.csv", test_images).points
    settings = Settings().changed({"seed": seed, "threshold": 0.5})  # AP needs no tuned threshold.

    def judge(detector: Detector) -> tuple[float, int]:
        return average_precision(detector, test_images, test_marks), len(test_marks)

    fully_marked = judge(Detector.fit(images, marks, settings))
    first_marks = by_name(images, marks.points.sample(FIRST_MARKS, random_state=seed))
    first_model = Detector.fit(images, first_marks, settings)
    at_first = judge(first_model)
    for name in ORDERS:
        yield name, FULLY_MARKED, *fully_marked
        yield name, 0, *at_first
        with tempfile.TemporaryDirectory() as scratch:
            review = Review(images, Path(scratch, "review.csv"), marks=first_marks, model=first_model)
            for number, detector in enumerate(proofread(review, marks.points, ORDERS[name], seed), start=1):
                yield name, number * DECISIONS_PER_TRAINING, *judge(detector)


def main() -> None:
    arguments, data, published = parser_for(__doc__, seeds=3).parse_args(), reference_folder() / "data", []
    steps = {
        step: f"{step} decisions"
        for step in range(0, DECISIONS_PER_TRAINING * TRAININGS + 1, DECISIONS_PER_TRAINING)
    }
    steps[FULLY_MARKED] = "Fully marked"
    for name in ("vnc", "epfl"):
        rows = [
            (seed, *row)
            for seed in range(arguments.seeds)
            for reviewed, tested in ("ab", "ba")
            for row in run(data / name, reviewed, tested, seed)
        ]
        table = pd.DataFrame(rows, columns=["seed", "order", "step", "ap", "marks"])
        sums = table.assign(ap=table["ap"] * table["marks"]).groupby(["order", "step", "seed"]).sum()
        ap = sums["ap"] / sums["marks"]
        published += [
            {"Set": name, "Order": order}
            | {title: f"{ap[order, step].mean():.3f}" for step, title in steps.items()}
            | {"Seeds": arguments.seeds}
            for order in ORDERS
        ]
    publish("proofreading", published, arguments)


if __name__ == "__main__":
    main()
