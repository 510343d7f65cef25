"""Picks the reader for a file, and imports only that one."""

from pathlib import Path

from synapse_detect.errors import InputError
from synapse_detect.io.images.reader import Reader

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
MRC_SUFFIXES = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, *MRC_SUFFIXES, ".png", ".zarr")
_ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")


def zarr_metadata(path: Path) -> list[Path]:
    """The files that make `path` a Zarr store; none for anything else."""
    return [path / name for name in _ZARR_METADATA_NAMES if (path / name).is_file()]


def is_plain_folder(path: Path) -> bool:
    """Whether `path` is a folder of files, rather than one image."""
    return path.is_dir() and not zarr_metadata(path)


def open_reader(path: Path, series_index: int | None) -> Reader:
    """Parse the header of `path`."""
    suffix = path.suffix.lower()
    if path.is_dir():
        from synapse_detect.io.images.ome_zarr import ZarrReader

        return ZarrReader(path)
    if suffix in TIFF_SUFFIXES:
        from synapse_detect.io.images.tiff import TiffReader

        return TiffReader(path, series_index)
    if suffix in MRC_SUFFIXES:
        from synapse_detect.io.images.mrc import MrcReader

        return MrcReader(path)
    if suffix == ".png":
        from synapse_detect.io.images.png import PngReader

        return PngReader(path)
    raise InputError(f"{path}: is not a known image type; give TIFF, PNG, MRC or OME-Zarr")
