from pathlib import Path
from typing import Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts
from synapse_detect.io.options import ImageOptions


def info(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A model or an image.")],
    image_options: Annotated[ImageOptions, shared.IMAGE_FLAGS.without("stack", "box")],
) -> None:
    """Describe a model or an image."""
    print_facts(sd.describe(path, image_options))


def doctor(device: shared.Device = "auto") -> None:
    """Say which device, kernels and neighbour search will be used, and how to put an idle GPU to work."""
    facts, advice = sd.diagnose(device)
    print_facts(facts)
    for line in advice:
        typer.echo(f"\n{line}")
