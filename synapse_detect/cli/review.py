import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.errors import InputError
from synapse_detect.io.options import ImageOptions


def review(
    images: shared.Images,
    marks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Marks to start from. They are only read.")
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="A model to detect with.")] = None,
    detections: Annotated[Path | None, typer.Option(metavar="DIR", help="The output of detect.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            help="The CSV that receives marks and decisions, and is resumed if it exists. "
            "By default NAME.review.csv beside the marks or the image.",
        ),
    ] = None,
    features: shared.Features = None,
    weights: shared.Weights = None,
    config: shared.Config = None,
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
) -> None:
    """Mark, train and proofread in a napari window. Each change is saved as it is made."""
    _check_window_can_open()
    from synapse_detect.io.images import open_images
    from synapse_detect.review import Review, default_review_path

    session = Review(
        open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack, axes, channel, series)),
        output or default_review_path(images[0], marks),
        marks=marks,
        model=model,
        detections=detections,
        mark_options=shared.mark_options(
            mark_units, all_layers_marked, rectangles, synapse_types, background_types
        ),
        settings=shared.settings_from("default", config, features, None, None)
        if config or features
        else None,
        weights=weights,
        device=device,
    )
    if session.was_resumed:
        typer.echo(f"Going on from {session.path}. To start afresh, give another file with -o.")

    import napari

    from synapse_detect.viewer.launch import open_window

    open_window(session)
    napari.run()
    counts = f"{len(session.marks.synapses)} synapses and {len(session.marks.background)} background points"
    typer.echo(f"{session.path} holds {counts}." if session.path.exists() else "Nothing was changed.")


def _check_window_can_open() -> None:
    if importlib.util.find_spec("napari") is None:
        raise InputError("review needs napari; in the project's folder, run: pip install '.[napari]'")
    # Where Qt finds no display it aborts the process, so another process tries first.
    probe = "from qtpy.QtWidgets import QApplication; QApplication([])"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        raise InputError(
            "review cannot open a window; run it on a desktop or through `ssh -X`, with Qt's libraries "
            "installed (see docs/reviewing.md), or mark in Fiji and use train"
        )
