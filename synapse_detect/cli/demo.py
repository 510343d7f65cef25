from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.cli.console import progress_bar


def demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for its files.")
    ] = Path("results/demo"),
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Train and detect on synthetic images. Needs no data and no network."""
    typer.echo("These images are synthetic. They show how the tool works, not how accurate it is.")
    from synapse_detect.quickstart.demo import run_demo

    with progress_bar() as progress:
        result = run_demo(output, device, overwrite, progress)
    typer.echo(f"Learned from {result.training_marks} marks in {output / 'train.tif'}.")
    typer.echo(
        f"Detected {len(result.detections)} synapses in {output / 'new.tif'}, "
        f"in which {result.drawn_synapses} were drawn."
    )
    typer.echo(f"Open {result.overlay}: marks are red, detections yellow.")
    typer.echo(f"Try the other commands on the images, marks and model in {output}.")
