"""The files that `report` adds to a folder of results."""

import contextlib
import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context

from synapse_detect import __version__
from synapse_detect.batch.counting_frame import GUARD_NM
from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, atomic_path, check_output, write_table
from synapse_detect.io.images.study import ALL_GROUPS
from synapse_detect.report.pictures import CROP_NM, YELLOW, crop
from synapse_detect.report.plots import BLUE, new_panels
from synapse_detect.report.templates import data_address, render
from synapse_detect.study.audit import AUDITS, stored_audits
from synapse_detect.study.estimates import DETECTOR_FACTOR, Estimates, estimate, first_rows
from synapse_detect.study.quality import doubtful_images
from synapse_detect.study.results import Results

REPORT, PLOT, TABLES = "report.html", "densities.svg", ("estimates.csv", "animals.csv", "comparisons.csv")
SIGNATURE = b'<meta name="generator" content="synapse-detect report">'
GALLERY, DECIMALS = 40, 5
MEASURE_NAMES = {
    "profiles_per_um2": "Profiles per µm² of all tissue, edges included",
    "framed_profiles_per_um2": "Profiles per µm², in the counting frame",
    "size_frequency_per_um3": "Synapses per µm³, by the size–frequency method",
    "synapses_per_um3": "Synapses per µm³",
    "profiles": "Profiles in these images",
    "counted_synapses": "Synapses in these counting frames",
    DETECTOR_FACTOR: "True count over the detector's",
}


def write_study_report(folder: PathLike, overwrite: bool = False, images: Any = None) -> Estimates:
    """Write report.html, estimates.csv, animals.csv, comparisons.csv and densities.svg into a run's folder.

    An earlier report's files are replaced; others of these names only with `overwrite`. `images` is for
    arrays, or files that have moved.
    """
    results = Results(folder)
    if images is not None:
        results.use_images(images)
    page = results.folder / REPORT
    is_ours = page.is_file() and SIGNATURE in page.read_bytes()
    for name in (REPORT, PLOT, *TABLES):
        check_output(results.folder / name, [], overwrite or is_ours)
    found, audits = estimate(results), stored_audits(results)
    plot = _plot(found)
    audit = audits[-1] if audits else None
    trained_um2 = results.summary["tissue_um2"] @ audit.trained_share if audit and audit.trained_share else 0
    text = render(
        "study.html",
        results=results,
        rows=_shown(found.table, found),
        comparisons=_shown(found.comparisons, found),
        groups=results.summary.groupby("group")["animal"].nunique().drop("", errors="ignore").to_dict(),
        audit=audit,
        answers=audit and audit.answers(results).get(None),
        other_seeds=len(audits[1:]),
        other_runs=len(list((results.folder / AUDITS).glob("*-seed*.json"))) - len(audits),
        trained_share=trained_um2 / (results.summary["tissue_um2"].sum() or 1),
        doubtful=doubtful_images(results).to_dict("records"),
        gallery=_gallery(results),
        plot=data_address("svg+xml", plot),
        name_of=_name_of,
        factor=DETECTOR_FACTOR,
        guard_nm=round(GUARD_NM),
        crop_nm=CROP_NM,
        version=__version__,
    )
    # The page comes first, since it tells that the other files are ours.
    for name, content in ((REPORT, text.encode(errors="replace")), (PLOT, plot)):
        with atomic_path(results.folder / name) as temporary:
            temporary.write_bytes(content)
    for name, table in zip(TABLES, (found.table, found.animals, found.comparisons), strict=True):
        write_table(table.round(DECIMALS), results.folder / name)
    return found


def _shown(table: pd.DataFrame, found: Estimates) -> list[Any]:
    """Of the types and sizes, the page gives only those of the first measure."""
    first = tuple(f"{name}: " for name in found.table["measure"][:1])
    return [
        row
        for row in table.to_dict("records")
        if ": " not in row["measure"] or row["measure"].startswith(first)
    ]


def _name_of(measure: str) -> str:
    whole, _, part = measure.partition(": ")
    for column, word, unit in (("length_nm", "length", "nm"), ("area_um2", "area", "µm²")):
        if part.startswith(column):
            size = part.removeprefix(column)
            part = word + (size.replace(" or", f" {unit} or") if " or" in size else f"{size} {unit}")
    return MEASURE_NAMES[whole] + (f": {part}" if part else "")


def _plot(found: Estimates) -> bytes:
    """A dot for each animal, beside each group's mean and its interval."""
    rows = first_rows(found.table)
    rows = rows[1:] if len(rows) > 1 else rows
    figure, [panel] = new_panels(1, 1, (1.8 + 1.3 * len(rows), 3.6))
    for at, row in enumerate(rows.itertuples()):
        animals = found.animals[found.animals["measure"] == row.measure]
        own = animals[(animals["group"] == row.group) | (row.group == ALL_GROUPS)]
        panel.plot(at - 0.12 + np.linspace(-0.1, 0.1, len(own)), own["estimate"], "o", color=BLUE, alpha=0.8)
        reach = [[row.estimate - row.low], [row.high - row.estimate]]
        panel.errorbar(at + 0.17, row.estimate, reach, fmt="_", color="black", capsize=4, markersize=16)
    panel.set_xticks(range(len(rows)), rows["group"], parse_math=False)
    panel.set(
        xlim=(-0.6, max(len(rows), 1) - 0.4),
        ylim=(0, None),
        ylabel="".join(map(_name_of, rows["measure"][:1])),
    )
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # The text stays editable.
        figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()


def _gallery(results: Results) -> list[tuple[np.ndarray, str]]:
    """Without the images that are no longer there."""
    drawn: pd.DataFrame = results.found.sample(min(GALLERY, len(results.found)), random_state=0)
    pictures = []
    for row in drawn.sort_values("image").itertuples():
        with contextlib.suppress(InputError):
            picture = crop(results.image(row.image), round(row.z), row.y, row.x, YELLOW)
            pictures.append((picture, results.summary["image"][row.image]))
    return pictures
