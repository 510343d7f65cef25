"""The folder that `evaluate` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synapse_detect.io.files import PathLike, atomic_path, check_output, write_table
from synapse_detect.io.replacing import replacing

if TYPE_CHECKING:
    from synapse_detect.evaluation.cross_validation import Evaluation

REPORT, SWEEP_PLOT = "report.html", "sweep.png"
TABLES = ("headline", "sweep", "folds", "precision-recall", "funnel", "distances", "outcomes")
OPTIONAL_TABLES = ("learning-curve", "shuffled-control", "measurements", "types")
FILES = (REPORT, SWEEP_PLOT, *(f"{name}.csv" for name in (*TABLES, *OPTIONAL_TABLES)))
DECIMALS = 4


def check_folder(folder: PathLike, inputs: Sequence[PathLike], overwrite: bool) -> None:
    """Refuse a folder in which the report would replace an input, or another run unless `overwrite`."""
    for name in FILES:
        check_output(Path(folder, name), inputs, overwrite)


def write_report(evaluation: "Evaluation", folder: PathLike, overwrite: bool = False) -> Path:
    """Write the report, the plot of the sweep and every table into `folder`. Returns the report's path."""
    # The command checks its folder before it loads matplotlib and torch.
    from synapse_detect.report.page import render_page
    from synapse_detect.report.plots import plot_sweep

    folder = Path(folder)
    check_folder(folder, [path for image in evaluation.images for path in image.paths], overwrite)
    sweep_plot = plot_sweep(evaluation.tables["sweep"])
    page = render_page(evaluation, sweep_plot).encode(errors="replace")
    # Nothing of an earlier run may pass for part of this one. The report comes last, as the sign of the end.
    with replacing(folder, FILES) as staging:
        for name, table in evaluation.tables.items():
            write_table(table.round(DECIMALS), staging / f"{name}.csv")
        for name, content in ((SWEEP_PLOT, sweep_plot), (REPORT, page)):
            with atomic_path(staging / name) as temporary:
                temporary.write_bytes(content)
    return folder / REPORT
