import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import progress_bar
from synapse_detect.errors import InputError
from synapse_detect.report.folder import check_folder, write_report

_testing = partial(typer.Option, rich_help_panel="Cross-validation")
MEASURED_LINES = {
    "typed_hits": "Types of {typed_hits} hits: balanced accuracy {type_balanced_accuracy:.2f}.",
    "outlined_hits": "Lengths of {outlined_hits} hits: median error {length_median_error:.0%}, "
    "and their mean is {length_ratio:.2f} of the drawn ones'.",
    "directed_hits": "Partners of {directed_hits} hits: {partners_right:.0%} lie on the right sides.",
}


def evaluate(
    images: shared.Images,
    marks: shared.MarkFiles,
    output: Annotated[Path, shared.output_option("DIR", "The folder for the report.")],
    k: Annotated[
        str | None,
        _testing("--k", metavar="LIST", help="Neighbours to try; 1,3,5,7,9,11,15,19 by default."),
    ] = None,
    folds: Annotated[int, _testing(help="Into how many parts the tissue is cut; at least 3.")] = 5,
    repeats: Annotated[int, _testing(help="How many different cuts are tested.")] = 1,
    learning_curve: Annotated[
        bool, _testing("--learning-curve", help="Also learn from fewer marks: would more help?")
    ] = False,
    shuffled_control: Annotated[
        bool, _testing("--shuffled-control", help="Also test with shuffled labels, which must fail.")
    ] = False,
    *,
    method: shared.MethodGroup,
    image_options: shared.ImageGroup,
    mark_options: shared.MarkGroup,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Cross-validate on marked images. Writes a report with the accuracy to expect and the k to use."""
    started = time.perf_counter()
    try:
        ks = None if k is None else [int(number) for number in k.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--k is {k!r}; give whole numbers between commas, as in 1,5,9") from None
    settings = method.settings()
    opened = sd.open_images(images, image_options)
    marked = sd.read_marks(marks, opened, mark_options.or_marking(settings.marking))
    check_folder(output, method.inputs(opened, marks), overwrite)

    with progress_bar() as progress:
        result = sd.evaluate(
            opened,
            marked,
            settings,
            ks=ks,
            folds=folds,
            repeats=repeats,
            learning_curve=learning_curve,
            shuffled_control=shuffled_control,
            weights=method.weights,
            device=device,
            progress=progress,
        )
    from synapse_detect.evaluation.metrics import METRIC_NAMES

    report = write_report(result, output, overwrite)

    from synapse_detect.io.marks.marked_area import describe_area

    typer.echo(describe_area(marked, opened))
    typer.echo(f"On {result.headline['marks']} held-out marks in {folds} folds, with 95% intervals:")
    for name, title in METRIC_NAMES.items():
        figure, low, high = (result.headline[name + end] for end in ("", "_low", "_high"))
        typer.echo(f"  {title:<20} {figure:.2f} ({low:.2f} to {high:.2f})")
    for key, line in MEASURED_LINES.items():
        if key in result.headline:
            typer.echo(line.format(**result.headline))
    if shuffled_control:
        typer.echo(
            "With shuffled labels: average precision {ap:.3f}; chance is {chance_ap_lowest:.3f} to "
            "{chance_ap_highest:.3f}.".format(**result.tables["shuffled-control"].iloc[0])
        )
    for warning in result.warnings:
        typer.echo(warning)
    is_other = result.k != settings.classify.k
    typer.echo(
        f"Recommended for train: --k {result.k}" if is_other else f"No k is clearly better than {result.k}."
    )
    typer.echo(f"Wrote {report} and its tables in {time.perf_counter() - started:.0f} s.")
