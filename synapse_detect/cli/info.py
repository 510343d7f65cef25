from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts
from synapse_detect.io.options import ImageOptions


def info(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A model or an image.")],
    pixel_size_nm: shared.PixelSize = None,
    section_thickness_nm: shared.SectionThickness = None,
    axes: shared.Axes = None,
    channel: shared.Channel = None,
    series: shared.Series = None,
) -> None:
    """Describe a model or an image."""
    from synapse_detect.io.describe import describe

    print_facts(
        describe(path, ImageOptions(pixel_size_nm, section_thickness_nm, False, axes, channel, series))
    )
