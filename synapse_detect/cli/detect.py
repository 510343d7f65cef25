from pathlib import Path
from typing import Annotated

import typer

from synapse_detect.cli import options as shared
from synapse_detect.io.files import check_output, write_table
from synapse_detect.io.options import ImageOptions


def detect(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model that `train` wrote.")],
    images: shared.Images,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for results.")],
    threshold: Annotated[float | None, typer.Option(help="Least accepted score.")] = None,
    tile_size: Annotated[int | None, typer.Option(metavar="PX", help="Side of a tile.")] = None,
    pixel_size_nm: shared.PixelSize = None,
    section_thickness_nm: shared.SectionThickness = None,
    stack: shared.Stack = False,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Find synapses in images of any size."""
    from synapse_detect.detector import Detector
    from synapse_detect.io.images import open_images

    check_output(output / "detections.csv", [model], overwrite)
    opened = open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack))
    table = Detector.load(model, device).detect(opened, threshold, tile_size_px=tile_size)
    write_table(table, output / "detections.csv")
    typer.echo(f"Found {len(table)} synapse profiles.")
