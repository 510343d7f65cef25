import shlex
from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.cli.console import progress_bar


def sample(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder that gets a folder vnc.")
    ] = Path("data"),
    overwrite: shared.Overwrite = False,
) -> None:
    """Download a real stack with marked synapses (21 MB, not for commercial use)."""
    from synapse_detect.quickstart.sample import CREDIT, download_sample

    typer.echo(CREDIT)
    with progress_bar() as progress:
        files = download_sample(output, overwrite=overwrite, progress=progress)
    typer.echo(f"Wrote {files.image}, {files.masks} and {files.marks}. Try:")
    arguments = shlex.join([str(files.image), "--marks", str(files.marks)])
    typer.echo(f"  synapse-detect evaluate {arguments} -o results/vnc")
