"""The table of image formats. A reader is imported only when a file needs it."""

from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from synapse_detect.errors import InputError
from synapse_detect.io.images.reader import Reader, Source


class Format(NamedTuple):
    name: str
    reader: str  # "module:class" in this package; the class takes a Source
    suffixes: tuple[str, ...]
    parts: tuple[str, ...] = ()  # what a Source can choose within it
    folder_markers: tuple[str, ...] = ()  # if it is a folder, the files of which it holds at least one

    def matches(self, path: Path) -> bool:
        if path.is_dir() or self.folder_markers:
            return any((path / name).is_file() for name in self.folder_markers)
        return path.suffix.lower() in self.suffixes


TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
ZARR_MARKERS = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
FORMATS = (
    Format("TIFF", "tiff:TiffReader", TIFF_SUFFIXES, ("level",)),
    Format("PNG", "png:PngReader", (".png",)),
    Format("MRC", "mrc:MrcReader", (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")),
    Format("OME-Zarr", "ome_zarr:ZarrReader", (".zarr",), ("dataset", "level"), ZARR_MARKERS),
)
IMAGE_SUFFIXES = tuple(suffix for kind in FORMATS for suffix in kind.suffixes)
FORMAT_NAMES = f"{', '.join(kind.name for kind in FORMATS[:-1])} or {FORMATS[-1].name}"


def is_plain_folder(path: Path) -> bool:
    """Whether `path` is a folder of files, rather than one image."""
    return path.is_dir() and not any(kind.matches(path) for kind in FORMATS)


def format_of(path: Path) -> Format:
    for kind in FORMATS:
        if kind.matches(path):
            return kind
    raise InputError(f"{path}: is not a known image type; give {FORMAT_NAMES}")


def open_reader(source: Source) -> Reader:
    """Parse the header."""
    kind = format_of(source.path)
    for part in ("dataset", "level"):
        if getattr(source, part) and part not in kind.parts:
            raise InputError(f"{source.path}: {kind.name} has no {part}s to choose from; leave out --{part}")
    return resolve_name(f"{__package__}.{kind.reader}")(source)
