import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.errors import InputError

OUTPUT_HELP = (
    "The CSV that receives marks and decisions, and is resumed if it exists. "
    "By default NAME.review.csv beside the marks or the image."
)


def review(
    images: shared.Images,
    marks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Marks to start from. They are only read.")
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="A model to detect with.")] = None,
    detections: Annotated[Path | None, typer.Option(metavar="DIR", help="The output of detect.")] = None,
    output: Annotated[Path | None, shared.output_option("FILE", OUTPUT_HELP)] = None,
    *,
    method: Annotated[shared.MethodOptions, shared.METHOD_FLAGS.without("preset", "clustering", "seed")],
    image_options: shared.WholeImageGroup,
    mark_options: shared.MarkGroup,
    device: shared.Device = "auto",
) -> None:
    """Mark, train and proofread in a napari window. Each change is saved as it is made."""
    check_window_can_open("review", "mark in Fiji and use train")
    from synapse_detect.review import default_review_path

    session = sd.Review(
        sd.open_images(images, image_options),
        output or default_review_path(images[0], marks),
        marks=marks,
        model=model,
        detections=detections,
        mark_options=mark_options,
        settings=method.settings() if method.config or method.features else None,
        weights=method.weights,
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


def check_window_can_open(command: str, other_way: str) -> None:
    if importlib.util.find_spec("napari") is None:
        raise InputError(f"{command} needs napari; in the project's folder, run: pip install '.[napari]'")
    # Where Qt finds no display it aborts the process, so another process tries first.
    probe = "from qtpy.QtWidgets import QApplication; QApplication([])"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        raise InputError(
            f"{command} cannot open a window; run it on a desktop or through `ssh -X`, with Qt's libraries "
            f"installed (see docs/reviewing.md), or {other_way}"
        )
