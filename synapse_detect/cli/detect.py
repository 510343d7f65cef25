import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import progress_bar
from synapse_detect.errors import some_of

if TYPE_CHECKING:
    from synapse_detect.batch.run import Run

_area = partial(typer.Option, metavar="SOURCE", rich_help_panel="Area")
_results = partial(typer.Option, rich_help_panel="Results")
_big_data = partial(typer.Option, rich_help_panel="Big data")


def detect(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model that `train` wrote.")],
    images: shared.Images,
    output: Annotated[Path, shared.output_option("DIR", "The folder for results.")],
    threshold: Annotated[
        float | None, typer.Option(help="Least accepted score; the model's by default. 0 lists the rest too.")
    ] = None,
    within: Annotated[
        list[Path] | None,
        _area(help="Count only here: a mask, ROIs, a CSV or a folder of them. May be repeated."),
    ] = None,
    exclude: Annotated[
        list[Path] | None, _area(help="Neither search nor count here. May be repeated.")
    ] = None,
    segmentation: Annotated[
        Path | None,
        _results(metavar="IMAGE", help="Neuron ids, at any resolution. Adds them and an edge list."),
    ] = None,
    decisions: Annotated[
        Path | None, _results(metavar="FILE", help="A review's marks, which overrule the model.")
    ] = None,
    export: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FORMAT",
            help="napari, imagej, nml, neuroglancer, catmaid, imod, overlay or labels. May be repeated.",
        ),
    ] = None,
    tile_size: Annotated[
        int | None, _big_data(metavar="PX", help="Side of the area read at once. It changes no result.")
    ] = None,
    workers: Annotated[
        int | None, _big_data(metavar="N", help="Start N Dask workers here; give one per GPU.")
    ] = None,
    scheduler: Annotated[str | None, _big_data(metavar="ADDRESS", help="Join a Dask cluster.")] = None,
    *,
    image_options: shared.ImageGroup,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Find synapses in images of any size. After an interruption, the same command goes on."""
    started = time.perf_counter()
    with progress_bar() as progress:
        run = sd.detect_to_folder(
            model,
            images,
            output,
            threshold,
            image_options=image_options,
            within=within or None,
            exclude=exclude or None,
            segmentation=segmentation,
            decisions=decisions,
            exports=export or (),
            tile_size_px=tile_size,
            workers=workers,
            scheduler=scheduler,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    _print_summary(run, output, time.perf_counter() - started, lists_all=threshold == 0)
    for failure in run.failures:
        typer.echo(f"Error: {failure}", err=True)
    raise typer.Exit(1 if run.failures else 0)


def _print_summary(run: "Run", output: Path, elapsed_s: float, lists_all: bool) -> None:
    from synapse_detect.detector import absence_notice, inversion_notice

    summary = run.summary
    total = summary.sum(numeric_only=True)
    images = f"{len(summary):,} image{'s' * (len(summary) != 1)}"
    skipped = f"; {len(run.failures):,} more could not be read" if run.failures else ""
    area = f"{total['tissue_um2']:,.{0 if total['tissue_um2'] >= 10 else 2}f} µm²"
    typer.echo(f"Found {total['profiles']:,.0f} synapse profiles in {area} of {images}{skipped}.")
    counted = f"Counted scores of {summary['threshold'].min():g} or more"
    typer.echo(f"{counted}; the tables also list the lower ones." if lists_all else f"{counted}.")
    if total["counted_volume_um3"]:
        density = total["counted_synapses"] / total["counted_volume_um3"]
        typer.echo(
            f"In stacks, they belong to {total['synapses']:,.0f} synapses. {total['counted_synapses']:,.0f} "
            f"of them lie in the counting frame, which gives {density:.2f} per µm³."
        )
    reused = f", and reused {run.reused_pixels / 1e6:,.1f} Mpx of earlier work" if run.reused_pixels else ""
    typer.echo(
        f"Scored {run.scored_pixels / 1e6:,.1f} Mpx in {elapsed_s:.1f} s{reused}. Results are in {output}."
    )
    for name, share in run.absent.items():
        typer.echo(f"Warning: {absence_notice(name, share)}", err=True)
    if run.inverted:
        typer.echo(f"Warning: {inversion_notice(run.inverted)}", err=True)
    if names := run.unfamiliar:
        typer.echo(
            f"Warning: the tissue in {some_of(names)} is unfamiliar to this model, so the count may be "
            "far off; check the detections, and mark some of it and train again.",
            err=True,
        )
