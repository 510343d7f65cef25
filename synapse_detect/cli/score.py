import json
from pathlib import Path
from typing import Annotated

import typer

import synapse_detect as sd
from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts


def score(
    marks: Annotated[
        Path, typer.Argument(metavar="MARKS", help="CSV (image,z,y,x); with --image, any marks or a mask.")
    ],
    detections: Annotated[Path, typer.Argument(metavar="DETECTIONS", help="CSV (image,z,y,x,score).")],
    images: Annotated[
        list[Path] | None,
        typer.Option(
            "--image",
            help="An image or folder: gives the scale, and any marked area to infer. May be repeated.",
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Least accepted score; average precision still uses all rows.")
    ] = None,
    in_3d: Annotated[
        bool, typer.Option("--3d", help="Score whole synapses, linked across layers, not their profiles.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    *,
    image_options: shared.WholeImageGroup,
    mark_options: shared.MarkGroup,
) -> None:
    """Compare any detections with marks: precision, recall, F1 and average precision."""
    figures = sd.score_detections(
        marks,
        detections,
        sd.open_images(images, image_options) if images else None,
        threshold=threshold,
        in_3d=in_3d,
        pixel_size_nm=image_options.pixel_size_nm,
        section_thickness_nm=image_options.section_thickness_nm,
        stack=image_options.stack,
        mark_options=mark_options,
    )
    if cut_off := figures.get("ap_truncated_below"):
        typer.echo(
            f"Warning: {detections} holds no score below {cut_off:g}, so ap and best f1 are only lower "
            "bounds; run detect with --threshold 0 for the whole figures.",
            err=True,
        )
    if as_json:
        typer.echo(json.dumps(figures))
        return
    facts: dict[str, object] = {name.replace("_", " "): round(value, 3) for name, value in figures.items()}
    print_facts(facts | {name: f"at least {facts[name]}" for name in ("ap", "best f1") if cut_off})
    if figures["ignored"]:
        typer.echo("Ignored detections lie outside the marked area; see regions and --all-layers-marked.")
