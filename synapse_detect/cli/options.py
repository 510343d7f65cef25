"""The arguments and options that several commands share.

A group of options fills a record. A command takes it as one parameter, `Annotated[record, flags]`, which
`with_groups` spreads into an option for each flag, with the type and default of the field of its name.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

import synapse_detect as sd
from synapse_detect.io.options import ImageOptions, MarkOptions

# As `--help` shows them. The common options have none.
HEADINGS = (None, "Images", "Marks", "Area", "Results", "Cross-validation", "Method", "Big data")


@dataclass(frozen=True)
class MethodOptions:
    preset: str = "default"
    features: str | None = None
    weights: Path | None = None
    clustering: str | None = None
    config: Path | None = None
    seed: int | None = None

    def inputs(self, images: Sequence[Any], marks: Sequence[Path]) -> list[Path]:
        """All the files that a run of this method on opened `images` reads, and so may not write."""
        paths = (path for image in images for path in image.paths)
        return [*marks, *filter(None, (self.weights, self.config)), *paths]

    def settings(self, k: int | None = None, threshold: float | None = None) -> "sd.Settings":
        """The preset, then the file, then the options: each overrides the one before."""
        settings = sd.Settings.preset(self.preset)
        if self.config is not None:
            settings = settings.changed_by_file(self.config)
        changes: dict[str, dict[str, Any]] = {
            "--features": {"features": {"kind": self.features}},
            "--clustering": {"cluster": {"method": self.clustering}},
            "--seed": {"seed": self.seed},
            "--k": {"classify": {"k": k}},
            "--threshold": {"threshold": threshold},
        }
        for flag, change in changes.items():
            settings = settings.changed(change, flag)
        return settings


class Flags:
    """The options under one heading of the help."""

    def __init__(self, heading: str, **options: Any) -> None:
        self.heading, self.options = heading, options
        for option in options.values():
            option.rich_help_panel = heading

    def without(self, *names: str) -> "Flags":
        return Flags(self.heading, **{name: self.options[name] for name in self.options if name not in names})


IMAGE_FLAGS = Flags(
    "Images",
    pixel_size_nm=Option(help="Side of a pixel, in place of the file's.", metavar="NM"),
    section_thickness_nm=Option(help="Distance between layers, in place of the file's.", metavar="NM"),
    stack=Option("--stack", help="Separate files are the layers of one stack."),
    axes=Option(help="What the stored axes are, such as ZYX, if the file is unclear."),
    channel=Option(help="The channel to read, from 0."),
    series=Option(help="The image to read from a file of several, from 0."),
    dataset=Option(
        help="The image to read within an HDF5 file or a store, such as volumes/raw.", metavar="PATH"
    ),
    level=Option(help="Take this level of a pyramid for the image; 0 is the finest."),
    box=Option(
        help="Work only on this part. Coordinates stay those of the whole.", metavar="Z0:Z1,Y0:Y1,X0:X1"
    ),
)
MARK_FLAGS = Flags(
    "Marks",
    marking=Option(
        help="One mark for each of the profiles, or of the whole synapses; recognised by default."
    ),
    units=Option("--mark-units", help="px, calibrated, nm or um, if a table does not say."),
    all_layers_marked=Option("--all-layers-marked", help="Layers without marks hold no synapse."),
    rectangles=Option(help="What ImageJ rectangles are: regions or synapses."),
    synapse_types=Option("--synapse-type", help="A counter type or mask value that is synapses."),
    background_types=Option("--background-type", help="One that is not."),
)
METHOD_FLAGS = Flags(
    "Method",
    preset=Option(help="default, fast, accurate, or classic (the original recipe)."),
    features=Option(help="pretrained (the default), learned or disk."),
    weights=Option(help="A ResNet-18 safetensors file, in place of the download."),
    clustering=Option(help="complete (the default), farthest-point, mean or weighted-mean."),
    config=Option(help="A TOML file that can change any setting."),
    seed=Option(help="Seeds the training; 0 by default."),
)
ImageGroup = Annotated[ImageOptions, IMAGE_FLAGS]
WholeImageGroup = Annotated[ImageOptions, IMAGE_FLAGS.without("box")]
MarkGroup = Annotated[MarkOptions, MARK_FLAGS]
MethodGroup = Annotated[MethodOptions, METHOD_FLAGS]

Images = Annotated[
    list[Path],
    Argument(
        metavar="IMAGE...", help="Image files, folders of them, addresses of volumes, or a study table."
    ),
]
MarkFiles = Annotated[
    list[Path],
    Option(
        "--marks",
        metavar="FILE",
        help="A table (image,z,y,x), a mask, or an annotation program's file. May be repeated.",
    ),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]


def output_option(metavar: str, help: str) -> Any:
    return Option("-o", "--output", metavar=metavar, help=help)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it, with one parameter for each option."""
    parameters, groups = [], {}
    for parameter in inspect.signature(command).parameters.values():
        record, flags = get_args(parameter.annotation)
        if isinstance(flags, Flags):
            groups[parameter.name] = record, flags.options
            fields = inspect.signature(record).parameters
            parameters += [_as_option(fields[name], option) for name, option in flags.options.items()]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    parameters.sort(key=lambda parameter: HEADINGS.index(_heading(parameter)))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for group, (record, names) in groups.items():
            given = {name: value for name in names if (value := values.pop(name)) is not None}
            values[group] = record(**{n: tuple(v) if isinstance(v, list) else v for n, v in given.items()})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _heading(parameter: inspect.Parameter) -> str | None:
    return get_args(parameter.annotation)[1].rich_help_panel


def _as_option(field: inspect.Parameter, option: Any) -> inspect.Parameter:
    if field.default == ():  # Typer repeats an option only for a list.
        field = field.replace(annotation=list[get_args(field.annotation)[0]] | None, default=None)  # type: ignore[misc]
    return field.replace(kind=field.KEYWORD_ONLY, annotation=Annotated[field.annotation, option])
