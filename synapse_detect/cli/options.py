"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from synapse_detect.io.options import MarkOptions

if TYPE_CHECKING:
    from synapse_detect.config import Settings


def _option(panel: str, help: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **details)


Images = Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output.")]

PixelSize = Annotated[
    float | None, _option("Images", "Side of a pixel, in place of the file's.", metavar="NM")
]
SectionThickness = Annotated[
    float | None, _option("Images", "Distance between layers, in place of the file's.", metavar="NM")
]
Stack = Annotated[bool, _option("Images", "Separate files are the layers of one stack.", "--stack")]
Axes = Annotated[
    str | None, _option("Images", "What the stored axes are, such as ZYX, if the file is unclear.")
]
Channel = Annotated[int | None, _option("Images", "The channel to read, from 0.")]
Series = Annotated[int | None, _option("Images", "The image to read from a file of several, from 0.")]

MarkFiles = Annotated[
    list[Path],
    typer.Option(
        "--marks", metavar="FILE", help="CSV (image,z,y,x), napari, ImageJ, NML or mask. May be repeated."
    ),
]
MarkUnits = Annotated[str | None, _option("Marks", "px, calibrated, nm or um, if a table does not say.")]
AllLayersMarked = Annotated[
    bool, _option("Marks", "Layers without marks hold no synapse.", "--all-layers-marked")
]
Rectangles = Annotated[str | None, _option("Marks", "What ImageJ rectangles are: regions or synapses.")]
SynapseTypes = Annotated[
    list[int] | None, _option("Marks", "A counter type that is synapses.", "--synapse-type")
]
BackgroundTypes = Annotated[
    list[int] | None, _option("Marks", "A counter type that is not.", "--background-type")
]

Preset = Annotated[str, _option("Method", "default, fast, or classic (the original recipe).")]
Features = Annotated[str | None, _option("Method", "pretrained (the default), learned or disk.")]
Weights = Annotated[Path | None, _option("Method", "A ResNet-18 safetensors file, in place of the download.")]
Clustering = Annotated[
    str | None, _option("Method", "complete (the default), farthest-point, mean or weighted-mean.")
]
Config = Annotated[Path | None, _option("Method", "A TOML file that can change any setting.")]
Seed = Annotated[int | None, _option("Method", "Seeds the training; 0 by default.")]


def mark_options(
    units: str | None,
    all_layers_marked: bool,
    rectangles: str | None,
    synapse_types: list[int] | None,
    background_types: list[int] | None,
) -> MarkOptions:
    return MarkOptions(
        units, all_layers_marked, rectangles, tuple(synapse_types or ()), tuple(background_types or ())
    )


def settings_from(
    preset: str,
    config: Path | None,
    features: str | None,
    clustering: str | None,
    seed: int | None,
    k: int | None = None,
    threshold: float | None = None,
) -> "Settings":
    """The preset, then the file, then the options: each overrides the one before."""
    from synapse_detect.config import Settings

    settings = Settings.preset(preset)
    if config is not None:
        settings = settings.changed_by_file(config)
    changes: dict[str, dict[str, Any]] = {
        "--features": {"features": {"kind": features}},
        "--clustering": {"cluster": {"method": clustering}},
        "--seed": {"seed": seed},
        "--k": {"classify": {"k": k}},
        "--threshold": {"threshold": threshold},
    }
    for flag, change in changes.items():
        settings = settings.changed(change, flag)
    return settings
