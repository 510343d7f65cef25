"""The table of image formats. A reader is imported only when a file needs it."""

import logging
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from synapse_detect.errors import InputError, some_of
from synapse_detect.io.addresses import Address
from synapse_detect.io.files import list_folder
from synapse_detect.io.images.reader import Reader, Source


class Format(NamedTuple):
    name: str
    reader: str  # "module:callable" in this package; it takes a Source
    suffixes: tuple[str, ...]
    parts: tuple[str, ...] = ()  # what a Source can choose within it


TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
MRC_SUFFIXES = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")
WEBKNOSSOS_MARKER = "datasource-properties.json"
STORE_MARKERS = ("zarr.json", ".zarray", ".zattrs", ".zgroup", "attributes.json", WEBKNOSSOS_MARKER)
JPEG = Format("JPEG", "jpeg:JpegReader", (".jpg", ".jpeg"))
GATAN = Format("DM", "gatan:GatanReader", (".dm3", ".dm4"))
MRC = Format("MRC", "mrc:open_mrc", (*(f"{suffix}.gz" for suffix in MRC_SUFFIXES), *MRC_SUFFIXES))
HDF5 = Format("HDF5", "hdf5:Hdf5Reader", (".h5", ".hdf", ".hdf5"), ("dataset",))
STORE = Format("Zarr, N5 or precomputed", "stores:StoreReader", (".zarr", ".n5"), ("dataset", "level"))
FILE_FORMATS = (
    Format("TIFF", "tiff:TiffReader", TIFF_SUFFIXES, ("level",)),
    Format("PNG", "png:PngReader", (".png",)),
    JPEG,
    GATAN,
    MRC,
    HDF5,
)
IMAGE_SUFFIXES = tuple(suffix for kind in (*FILE_FORMATS, STORE) for suffix in kind.suffixes)
FORMAT_NAMES = ", ".join(kind.name for kind in (*FILE_FORMATS, STORE))
# What is expected beside images, and so is passed over without a word.
COMPANION_SUFFIXES = (".csv", ".tsv", ".roi", ".nml", ".mod", ".mdoc", ".safetensors", "thumbs.db")


def is_store(path: Path) -> bool:
    if not path.is_dir():
        return False
    if (info := path / "info").is_file():
        with info.open("rb") as file:
            return file.read(64).lstrip().startswith(b"{")
    # N5 needs no header in a group.
    is_n5_group = any((path / below / "attributes.json").is_file() for below in ("s0", "volumes/raw", "raw"))
    return is_n5_group or any((path / name).is_file() for name in STORE_MARKERS)


def is_plain_folder(path: Path) -> bool:
    """Whether `path` is a folder of files, rather than one image."""
    return path.is_dir() and not is_store(path)


def is_image(path: Path) -> bool:
    """By its name, or as a store or a dataset within a file."""
    if path.is_dir():
        return is_store(path) or path.suffix.lower() in STORE.suffixes
    return isinstance(path, Address) or split_dataset(path)[0].name.lower().endswith(IMAGE_SUFFIXES)


def split_dataset(path: Path) -> tuple[Path, str | None]:
    """`sample.h5/volumes/raw` names a dataset within a file."""
    for parent in path.parents:
        if parent.suffix.lower() in HDF5.suffixes and not parent.is_dir():
            return parent, "/".join(path.parts[len(parent.parts) :])
    return path, None


def list_images(folder: Path, tell: bool = False) -> list[Path]:
    """In natural order. A JPEG or DM file beside another image of its name is taken for a copy of that."""
    entries = list_folder(folder)
    images = [path for path in entries if is_image(path)]
    ranks = {path: (format_by_name(path) is JPEG, format_by_name(path) is GATAN) for path in images}
    best = {path.stem.casefold(): ranks[path] for path in sorted(images, key=ranks.__getitem__, reverse=True)}
    kept = dict.fromkeys(path for path in images if ranks[path] == best[path.stem.casefold()])
    others = [p for p in entries if p not in kept and not p.name.lower().endswith(COMPANION_SUFFIXES)]
    for paths, reason in (
        ([path for path in others if path in ranks], "since another image has the same name"),
        ([path for path in others if path not in ranks], "as no image of a known type"),
    ):
        if tell and kept and paths:
            names = some_of([path.name + "/" * path.is_dir() for path in paths])
            logging.getLogger(__name__).warning("Warning: %s: passed over %s, %s.", folder, names, reason)
    return list(kept)


def format_by_name(path: Path) -> Format | None:
    return next((kind for kind in FILE_FORMATS if path.name.lower().endswith(kind.suffixes)), None)


def format_of(path: Path) -> Format:
    kind = format_by_name(path)
    if isinstance(path, Address) and kind not in (None, HDF5):
        raise InputError(f"{path}: only HDF5, {STORE.name} volumes are read from a server; download it")
    if is_store(path) or (isinstance(path, Address) and kind is None):
        return STORE
    if kind is None or path.is_dir():
        raise InputError(f"{path}: is not a known image type; give {FORMAT_NAMES}")
    return kind


def open_reader(source: Source) -> Reader:
    """Parse the header."""
    kind = format_of(source.path)
    for part in ("dataset", "level"):
        if getattr(source, part) and part not in kind.parts:
            raise InputError(f"{source.path}: {kind.name} has no {part}s to choose from; leave out --{part}")
    return resolve_name(f"{__package__}.{kind.reader}")(source)
