from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts
from synapse_detect.io.options import ImageOptions


def info(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A model or an image.")],
    image_options: Annotated[ImageOptions, shared.IMAGE_FLAGS.without("stack")],
) -> None:
    """Describe a model or an image."""
    from synapse_detect.io.describe import describe

    print_facts(describe(path, image_options))
