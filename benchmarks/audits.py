"""Do the intervals of audits hold? Simulated audits of real runs, answered from the marks. Prints Markdown.

SYNAPSE_DETECT_REFERENCE_DATA=FOLDER python -m benchmarks.audits [PART...] [--audits N] [--keep FOLDER]
"""

import tempfile

import numpy as np
import pandas as pd

from benchmarks import accuracy, conditions, volumes
from benchmarks.tables import parser_for, publish
from synapse_detect import Audit, ImageOptions, detect_to_folder, open_images
from synapse_detect.study.audit import DEFAULT_SIZE, SIZE_PER_GROUP
from synapse_detect.study.estimates import Study
from synapse_detect.study.frame import NO_CANDIDATE
from synapse_detect.study.intervals import around
from synapse_detect.study.marked import MarkedTissue
from synapse_detect.study.measures import Measure
from synapse_detect.study.sample import Answers, animal_numbers, draw

OTHER = {"vnc": "epfl", "epfl": "vnc", "cortex": "coarse", "coarse": "cortex"}
ANIMALS, BETWEEN_ANIMALS = 5, 0.1


def audited(detector, images, marks, **options):
    """An audit of a new run, and its marked tissue."""
    with tempfile.TemporaryDirectory() as folder:
        detect_to_folder(detector, images, folder, **options)
        audit = Audit(folder, images=images)
    return audit, MarkedTissue(audit.results, audit.frames, marks)


def simulated(marked, summary, audits, size=DEFAULT_SIZE, subset=None):
    """Draws are independent, so one long sequence is cut into audits. `marked` has each `MarkedImage`."""
    frames = [image.frame for image in marked]
    drawn = draw(frames, summary, 0, range(audits * size))
    for one in drawn:
        if one.counts[subset].is_open:
            one.counts[subset].answer = marked[one.image].count(one.candidate, one.box, subset)
    expected, animals = [frame.expected(subset) for frame in frames], animal_numbers(summary)
    return [
        Answers(drawn[start : start + size], expected, animals, subset)
        for start in range(0, len(drawn), size)
    ]


def held(audit, marked, true, raw, audits, subset=None):
    summary = audit.results.summary
    answers = simulated(marked.images, summary, audits, subset=subset)
    ends = np.array([around(own.total(np.ones(len(summary)))) for own in answers])
    return {
        "raw": summary[raw].sum() / true,
        "corrected": ends[:, 0].mean() / true,
        "held": ((ends[:, 1] <= true) & (true <= ends[:, 2])).mean(),
        "half-width": np.median(ends[:, 2] - ends[:, 0]) / true,
    }


def runs(name, options):
    """Each half, with its own model and a foreign one: the first cells of its row, and `audited`."""
    for halves in ("ab", "ba"):
        trial = accuracy.Trial(name, *halves, 0)
        area = {"within": trial.truth} if name in volumes.SETS else {}
        for case, source in {"own model": name, "foreign model": OTHER[name]}.items():
            detector = accuracy.Trial(source, *halves, 0).trained("default", options.keep)
            yield (
                {"set": f"{name} {halves[1]}", "case": case},
                *audited(detector, trial.images, trial.truth, **area),
            )


def coverage(name, options):
    """The raw count over the true one; the share of 95% intervals that hold it; their median half-width."""
    for cells, audit, marked in runs(name, options):
        if name in volumes.SETS:
            true, raw = audit.frames[0].counts(marked.images[0].points).sum(), "counted_synapses"
        else:
            true, raw = len(marked.marks.synapses), "profiles"
        yield cells | held(audit, marked, true, raw, options.audits)


def subsets(name, options):
    """The same for the profiles in the counting frame, and for the synapses that they link to in a stack."""
    if name in volumes.SETS:
        return
    for cells, audit, marked in runs(name, options):
        for subset in audit.frames[0].subsets:
            true = sum(
                image.count(row, box, subset) * image.frame.scale(subset, box[0])
                for image in marked.images
                for row, box in pieces(image.frame)
            )
            raw = {"framed": "framed_profiles", "new": "counted_synapses"}[subset]
            yield cells | {"count": raw} | held(audit, marked, true, raw, options.audits, subset)


def pieces(frame):
    """The candidate and the box of each."""
    rings = [(row, frame.ring_box(row)) for row in range(len(frame.candidates))]
    return rings + [
        (NO_CANDIDATE, tuple(box)) for slab in range(len(frame.slabs)) for box in frame.fields(slab)[0]
    ]


def groups(name, options):
    """How often two groups of five animals are called different, by the raw and the corrected densities.

    Each animal is the test half, with an area that varies by a tenth.
    """
    if name in volumes.SETS:
        return
    trial = accuracy.Trial(name, "a", "b", 0)
    detector, marks = trial.trained("default", options.keep), pd.read_csv(trial.truth)
    stacks = {
        image.name: np.stack([image.read(z) for z in range(image.shape[0])]).astype(np.float32)
        for image in trial.images
    }
    # Neighbouring layers support each other, so the loss is a strip through all of them.
    lost = marks[marks["x"] <= marks["x"].quantile(0.3)]
    changes = {
        "plain": (lambda _, stack: stack, marks),
        "blur of 10 nm": (
            lambda _, stack: conditions.IMAGING["Blur of 10 nm"](stack, trial.size_nm, None),
            marks,
        ),
        "30% painted out": (
            lambda image, stack: conditions.painted_out(stack, lost[lost["image"] == image], trial.size_nm),
            marks.drop(lost.index),
        ),
    }
    scale = ImageOptions(trial.size_nm, trial.images[0].section_thickness_nm)
    runs = {
        case: audited(
            detector,
            open_images({n: conditions.to_bytes(change(n, s)) for n, s in stacks.items()}, scale),
            left,
        )
        for case, (change, left) in changes.items()
    }
    for case in list(runs)[1:]:
        members = [(group, animal, *runs[group]) for group in ("plain", case) for animal in range(ANIMALS)]
        summary = pd.concat(
            [audit.results.summary.assign(group=group, animal=animal) for group, animal, audit, _ in members],
            ignore_index=True,
        )
        images = [image for *_, marked in members for image in marked.images]
        for size in (DEFAULT_SIZE, 2 * SIZE_PER_GROUP):
            calls = []
            for answers in simulated(images, summary, options.audits, size):
                stretch = trial.random.lognormal(0, BETWEEN_ANIMALS, 2 * ANIMALS)[animal_numbers(summary)]
                areas_um2 = summary["tissue_um2"].to_numpy() * stretch
                measure = Measure("profiles_per_um2", summary["profiles"].to_numpy(), areas_um2)
                rows = (next(Study(summary, [measure], own).comparisons()) for own in ({}, {None: answers}))
                calls.append([not low <= 1 <= high for *_, low, high in rows])
            raw, corrected = np.mean(calls, 0)
            yield {"set": name, "case": case, "draws": size, "raw": raw, "corrected": corrected}


PARTS = {"coverage": coverage, "subsets": subsets, "groups": groups}


def main():
    parser = parser_for(__doc__, PARTS)
    parser.add_argument("--audits", type=int, default=400)
    options = parser.parse_args()
    for part in options.parts or PARTS:
        table = pd.DataFrame(row for name in OTHER for row in PARTS[part](name, options)).round(2)
        publish(f"audits-{part}", table.to_dict("records"), options)


if __name__ == "__main__":
    main()
