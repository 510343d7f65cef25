"""How to read images and marks where the files do not say. Standard library only, so `--help` is quick."""

import re
from dataclasses import dataclass, replace

from synapse_detect.errors import InputError
from synapse_detect.io.limits import PLAUSIBLE_PIXEL_SIZE_NM, PLAUSIBLE_SECTION_THICKNESS_NM

MARK_UNITS = ("px", "calibrated", "nm", "um")
MARKINGS = ("profiles", "synapses")
RECTANGLE_MEANINGS = ("regions", "synapses")


@dataclass(frozen=True)
class ImageOptions:
    """Each field is the command-line option of the same name, and overrides what a file says.

    Attributes:
        pixel_size_nm: The side of a pixel.
        section_thickness_nm: The distance between layers.
        stack: Join the files of each folder, and all other files together, into one stack.
        axes: One letter of ZYXCT per stored axis, slowest first, such as "ZYX".
        channel: The 0-based channel or colour to read.
        series: The 0-based image to read from a TIFF that holds several.
        dataset: The path of the image within an HDF5 file or a store, such as "volumes/raw".
        level: The level of a pyramid that is to be the image. By default that is the finest, 0, and a model
            reads the coarsest that serves it.
        box: The part to work on, as "Z0:Z1,Y0:Y1,X0:X1". Marks and results count from the whole's corner.
    """

    pixel_size_nm: float | None = None
    section_thickness_nm: float | None = None
    stack: bool = False
    axes: str | None = None
    channel: int | None = None
    series: int | None = None
    dataset: str | None = None
    level: int | None = None
    box: str | None = None

    @property
    def mask_axes(self) -> str | None:
        """A mask of such an image has no channels and no times."""
        return self.axes and self.axes.upper().replace("C", "").replace("T", "")

    def __post_init__(self) -> None:
        for flag, length_nm, (least_nm, most_nm) in (
            ("--pixel-size-nm", self.pixel_size_nm, PLAUSIBLE_PIXEL_SIZE_NM),
            ("--section-thickness-nm", self.section_thickness_nm, PLAUSIBLE_SECTION_THICKNESS_NM),
        ):
            if length_nm is not None and not least_nm <= length_nm <= most_nm:
                raise InputError(
                    f"{flag} is {length_nm}, which is implausible for EM of tissue; give a positive number "
                    f"of nanometres, from {least_nm:g} to {most_nm:g} (1 µm is 1000 nm)"
                )
        for flag, index in {
            "--channel": self.channel,
            "--series": self.series,
            "--level": self.level,
        }.items():
            if index is not None and index < 0:
                raise InputError(f"{flag} is {index}; count from 0")
        if self.box is not None:
            parse_box(self.box)
        if self.axes is not None:
            letters = self.axes.upper()
            if len(set(letters)) < len(letters) or not set("YX") <= set(letters) <= set("ZYXCT"):
                raise InputError(f"--axes is {self.axes!r}; give Y, X and any of Z, C and T once, as in ZYX")


def parse_box(box: str) -> tuple[slice, ...]:
    """Layers, rows and columns. As in NumPy, an end may be left out, and the stop is not included."""
    spans = [re.fullmatch(r"([0-9]*):([0-9]*)", span) for span in re.sub(r"[\s\[\]]", "", box).split(",")]
    if len(spans) not in (2, 3) or not all(spans):
        raise InputError(f"--box is {box!r}; give Z0:Z1,Y0:Y1,X0:X1 in pixels, as in 0:100,2000:4000,0:1500")
    given = [slice(*(int(end) if end else None for end in span.groups())) for span in spans if span]
    return (slice(None), *given)[-3:]


@dataclass(frozen=True)
class MarkOptions:
    """What a file of marks leaves open.

    Attributes:
        units: `--mark-units`. The unit of the coordinates in a table, one of `MARK_UNITS`;
            "calibrated" is the unit of the image's ImageJ calibration.
        all_layers_marked: `--all-layers-marked`. Layers without marks hold no synapse.
        rectangles: `--rectangles`. What ImageJ rectangles stand for, one of `RECTANGLE_MEANINGS`.
        synapse_types: `--synapse-type`. Cell Counter types or multi-point counters that are synapses.
        background_types: `--background-type`. Those that are not synapses.
        marking: `--marking`. What one mark stands for, one of `MARKINGS`.
    """

    units: str | None = None
    all_layers_marked: bool = False
    rectangles: str | None = None
    synapse_types: tuple[int, ...] = ()
    background_types: tuple[int, ...] = ()
    marking: str | None = None

    def __post_init__(self) -> None:
        for flag, value, choices in (
            ("--mark-units", self.units, MARK_UNITS),
            ("--rectangles", self.rectangles, RECTANGLE_MEANINGS),
            ("--marking", self.marking, MARKINGS),
        ):
            if value is not None and value not in choices:
                raise InputError(f"{flag} is {value!r}; choose one of {', '.join(choices)}")
        if both := set(self.synapse_types) & set(self.background_types):
            raise InputError(f"type {min(both)} is both a --synapse-type and a --background-type; choose one")

    def or_marking(self, marking: str | None) -> "MarkOptions":
        """With `marking`, unless one is stated here."""
        return replace(self, marking=self.marking or marking)


DEFAULT_IMAGE_OPTIONS = ImageOptions()
DEFAULT_MARK_OPTIONS = MarkOptions()
