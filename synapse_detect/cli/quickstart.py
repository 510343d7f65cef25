import shlex
from pathlib import Path
from typing import Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts, progress_bar
from synapse_detect.cli.study import first_measure


def demo(
    output: Annotated[Path, shared.output_option("DIR", "The folder for its files.")] = Path("results/demo"),
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """The whole job on synthetic images, down to the report. Needs no data and no network."""
    typer.echo("These images are synthetic. They show how the tool works, not how accurate it is.")
    with progress_bar() as progress:
        result = sd.run_demo(output, device, overwrite, progress)
    typer.echo(f"Learned from {result.training_marks} marks in {output / 'train.tif'}.")
    typer.echo(
        f"Detected {len(result.detections)} synapses in {output / 'new.tif'}, "
        f"in which {result.drawn_synapses} were drawn."
    )
    typer.echo(f"Open {result.overlay}: marks are red, detections yellow.")
    typer.echo(
        f"Detected in two groups of animals in {output / 'study'}, and audited the run from the drawn marks:"
    )
    print_facts(first_measure(result.estimates))
    typer.echo(f"Open {result.report} for the densities and their comparison.")
    typer.echo(f"Try the other commands on the images, marks and model in {output}.")


def sample(
    output: Annotated[Path, shared.output_option("DIR", "The folder that gets a folder vnc.")] = Path("data"),
    overwrite: shared.Overwrite = False,
) -> None:
    """Download a real stack with marked synapses (21 MB, not for commercial use)."""
    from synapse_detect.quickstart.sample import CREDIT

    typer.echo(CREDIT)
    with progress_bar() as progress:
        files = sd.download_sample(output, overwrite=overwrite, progress=progress)
    typer.echo(f"Wrote {files.image}, {files.masks} and {files.marks}. Try:")
    arguments = shlex.join([str(files.image), "--marks", str(files.marks)])
    typer.echo(f"  synapse-detect evaluate {arguments} -o results/vnc")
