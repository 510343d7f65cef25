import time
from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.cli.console import progress_bar
from synapse_detect.io.files import check_output
from synapse_detect.io.options import ImageOptions


def train(
    images: shared.Images,
    marks: shared.MarkFiles,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="MODEL", help="The model file to write.")],
    k: Annotated[int | None, typer.Option("--k", help="Nearest neighbours; 9 by default.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Least accepted score; tuned by default.")] = None,
    preset: shared.Preset = "default",
    features: shared.Features = None,
    weights: shared.Weights = None,
    clustering: shared.Clustering = None,
    config: shared.Config = None,
    seed: shared.Seed = None,
    pixel_size_nm: shared.PixelSize = None,
    section_thickness_nm: shared.SectionThickness = None,
    stack: shared.Stack = False,
    axes: shared.Axes = None,
    channel: shared.Channel = None,
    series: shared.Series = None,
    mark_units: shared.MarkUnits = None,
    all_layers_marked: shared.AllLayersMarked = False,
    rectangles: shared.Rectangles = None,
    synapse_types: shared.SynapseTypes = None,
    background_types: shared.BackgroundTypes = None,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Learn from marked images. Writes a model, and beside it a contact sheet of the marks."""
    from synapse_detect.io.images import open_images
    from synapse_detect.io.marks import read_marks

    started = time.perf_counter()
    settings = shared.settings_from(preset, config, features, clustering, seed, k, threshold)
    opened = open_images(
        images, ImageOptions(pixel_size_nm, section_thickness_nm, stack, axes, channel, series)
    )
    reading = shared.mark_options(mark_units, all_layers_marked, rectangles, synapse_types, background_types)
    marked = read_marks(marks, opened, reading)
    sheet = output.with_name(f"{output.name.removesuffix('.safetensors')}.marks.png")
    inputs = [*marks, *filter(None, (weights, config)), *(path for image in opened for path in image.paths)]
    check_output(output, inputs, overwrite)
    check_output(sheet, inputs, overwrite)

    from synapse_detect.detector import Detector
    from synapse_detect.report.pictures import write_contact_sheet

    with progress_bar() as progress:
        detector = Detector.fit(opened, marked, settings, weights=weights, device=device, progress=progress)
    detector.save(output)
    write_contact_sheet(sheet, opened, marked)

    used, given = int(detector.summary["marks"]), len(marked.synapses)
    count = f"{used}" if used == given else f"{used} of the {given} (the rest lie past the limit on area)"
    typer.echo(f"Learned from {count} marks in {time.perf_counter() - started:.0f} s on {detector.device}.")
    if "held_out_ap" in detector.summary:
        ap = detector.summary["held_out_ap"]
        typer.echo(
            f"Threshold {detector.threshold:.2f}, chosen on held-out marks (average precision {ap:.2f})."
        )
    typer.echo(f"Wrote {output}. Check in {sheet} that each mark sits on its synapse.")
