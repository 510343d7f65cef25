import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import progress_bar
from synapse_detect.io.files import check_output


def train(
    images: shared.Images,
    marks: shared.MarkFiles,
    output: Annotated[Path, shared.output_option("MODEL", "The model file to write.")],
    k: Annotated[
        int | None, typer.Option("--k", help="Nearest neighbours; 9 by default.", rich_help_panel="Method")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Least accepted score; tuned by default.", rich_help_panel="Method")
    ] = None,
    *,
    method: shared.MethodGroup,
    image_options: shared.ImageGroup,
    mark_options: shared.MarkGroup,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Learn from marked images. Writes a model, and beside it pictures for checking the marks."""
    started = time.perf_counter()
    settings = method.settings(k, threshold)
    opened = sd.open_images(images, image_options)
    marked = sd.read_marks(marks, opened, mark_options.or_marking(settings.marking))
    stem = output.name.removesuffix(".safetensors")
    sheet, area = output.with_name(f"{stem}.marks.png"), output.with_name(f"{stem}.area.png")
    for path in (output, sheet, area):
        check_output(path, method.inputs(opened, marks), overwrite)

    from synapse_detect.io.marks.marked_area import describe_area, is_narrowed
    from synapse_detect.report.pictures import area_picture, write_contact_sheet, write_png
    from synapse_detect.training.removed import read_removed, without_removed

    with progress_bar() as progress:
        detector = sd.Detector.fit(
            opened, marked, settings, weights=method.weights, device=device, progress=progress
        )
    detector = replace(detector, model=without_removed(detector.model, read_removed(marks)))
    detector.save(output)
    write_contact_sheet(sheet, opened, marked)
    if is_narrowed(marked, opened):
        write_png(area, area_picture(opened, marked))
    else:
        area.unlink(missing_ok=True)  # That of the model before would pass for this one's.

    typer.echo(describe_area(marked, opened))
    used, given = int(detector.summary["marks"]), len(marked.synapses)
    count = (
        f"{used}"
        if used == given
        else f"{used} of the {given} (the rest lie off the tissue or past the limit on area)"
    )
    typer.echo(f"Learned from {count} marks in {time.perf_counter() - started:.0f} s on {detector.device}.")
    if "held_out_ap" in detector.summary:
        ap = detector.summary["held_out_ap"]
        typer.echo(
            f"Threshold {detector.threshold:.2f}, chosen on held-out marks (average precision {ap:.2f})."
        )
    if names := detector.model.type_names:
        typer.echo(f"It gives the types {', '.join(names)}.")
    if detector.model.gives_partners:
        typer.echo("It gives a presynaptic and a postsynaptic point.")
    typer.echo(f"Wrote {output}. Check in {sheet} that each mark sits on its synapse.")
    if area.exists():
        typer.echo(f"Check in {area} that you marked every synapse within the green outline.")
