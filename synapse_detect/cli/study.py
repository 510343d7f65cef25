from pathlib import Path
from typing import Annotated, Any

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts
from synapse_detect.cli.review import check_window_can_open

Results = Annotated[Path, typer.Argument(metavar="RESULTS", help="The folder that `detect` wrote.")]


def audit(
    results: Results,
    size: Annotated[
        int | None,
        typer.Option(metavar="N", help="Draws in all: 300, or 450 a group. More extend the audit."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Each seed is an audit of its own; the latest by default.")
    ] = None,
    answers_from: Annotated[
        Path | None, typer.Option(metavar="MARKS", help="Answer from complete marks, without a window.")
    ] = None,
    *,
    mark_options: shared.MarkGroup,
) -> None:
    """Check a random sample of a run, blind, to correct its count. The same command goes on."""
    session = sd.Audit(results, size, seed, compare_layers=True)
    if answers_from is not None:
        session.answer_from(answers_from, mark_options)
    elif session.question() is not None:
        check_window_can_open("audit", "give --answers-from")
        import napari

        from synapse_detect.viewer.audit import open_audit

        open_audit(session)
        napari.run()
    typer.echo("{} of {} questions are settled.".format(*session.progress))
    if session.unmarked:
        typer.echo(f"{session.unmarked} draws lay outside the marked area, and the others stand in for them.")
    if count := session.count:
        typer.echo("The corrected count is {:,.0f} (95% interval {:,.0f} to {:,.0f}).".format(*count))
        typer.echo(f"For the densities, run: synapse-detect report {results}")


def report(
    results: Results,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files that `report` did not write.")
    ] = False,
) -> None:
    """Densities by group with their intervals, corrected by the audit: report.html and estimates.csv."""
    table = sd.write_study_report(results, overwrite).table
    print_facts(first_measure(table) | {"Report": results / "report.html"})
    if not table["covers"].str.contains("detector").any():
        typer.echo(f"The detector's bias is not in these intervals; run: synapse-detect audit {results}")


def first_measure(estimates: Any) -> dict[str, object]:
    """A line for each group."""
    from synapse_detect.study.estimates import first_rows

    rows = first_rows(estimates).itertuples()
    return {
        row.group: f"{row.estimate:.3f} ({row.low:.3f} to {row.high:.3f}) {row.measure}; covers {row.covers}"
        for row in rows
    }
