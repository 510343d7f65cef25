"""MRC. Sections are layers, and rows keep their stored order, as in mrcfile and napari."""

import warnings
from math import prod
from typing import Any, cast

import numpy as np
from mrcfile import utils
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.mrcinterpreter import MrcInterpreter

from synapse_detect.io.files import damaged
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.reader import Index, Reader, Source, read_raw_window

UNSET_VOXEL_SIZE_NM = 0.1  # writers that know no scale leave 1 Å
IMOD_STAMP = 1146047817
IMOD_STAMP_OFFSET_BYTES = 152
IMOD_SIGNED_BYTES_FLAG = 1


class _HeaderReader(MrcInterpreter):
    def _read_extended_header(self) -> None:
        """Skipped: it is not needed, and mrcfile would allocate whatever size the header claims."""


class MrcReader(Reader):
    """mrcfile parses the header; the pixels follow it uncompressed."""

    def __init__(self, source: Source) -> None:
        self._path = path = source.path
        # Permissive, because microscopes often leave out the map ID and the machine stamp.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            header = _HeaderReader(file, permissive=True, header_only=True).header
        self.shape = tuple(int(size) for size in utils.data_shape_from_header(header))
        self.axes = "TZYX"[-len(self.shape) :]
        self.dtype = (
            np.dtype(np.uint8) if _has_unsigned_bytes(header) else utils.data_dtype_from_header(header)
        )
        self.calibration = _calibration(header)
        self._offset_bytes = HEADER_DTYPE.itemsize + int(header.nsymbt)
        end_bytes = self._offset_bytes + prod(self.shape) * self.dtype.itemsize
        if header.nsymbt < 0 or end_bytes > path.stat().st_size:
            raise damaged(path, f"has {path.stat().st_size:,} bytes, but its header claims {end_bytes:,}")

    def read(self, index: Index) -> np.ndarray:
        section = int(np.ravel_multi_index(cast(tuple[int, ...], index[:-2]), self.shape[:-2]))
        offset_bytes = self._offset_bytes + section * prod(self.shape[-2:]) * self.dtype.itemsize
        rows, columns = cast(tuple[slice, slice], index[-2:])
        return read_raw_window(self._path, offset_bytes, self.dtype, self.shape[-1:], rows, columns)


def _has_unsigned_bytes(header: Any) -> bool:
    """The standard's bytes are signed, but IMOD's older ones and many microscopes' are not."""
    if header.mode != 0:
        return False
    stamp, flags = np.frombuffer(header.tobytes(), header.dtype["mode"], 2, IMOD_STAMP_OFFSET_BYTES)
    if stamp == IMOD_STAMP:
        return not flags & IMOD_SIGNED_BYTES_FLAG
    return bool(header.dmax > np.iinfo(np.int8).max)


def _calibration(header: Any) -> Calibration:
    sizes_nm = {}
    for number, axis in enumerate("xyz", start=1):
        samples = int(header[f"m{axis}"])
        size_nm = length_nm(float(header.cella[axis]) / samples, "angstrom") if samples else None
        sizes_nm[number] = None if size_nm == UNSET_VOXEL_SIZE_NM else size_nm
    order = [int(header.mapc), int(header.mapr), int(header.maps)]
    width_nm, height_nm, step_nm = (sizes_nm[n] for n in (order if set(order) == {1, 2, 3} else sizes_nm))
    # A stack of separate images merely repeats its pixel size along z.
    repeats_pixel_size = header.ispg == 0 and step_nm == width_nm
    return Calibration(height_nm, width_nm, None if repeats_pixel_size else step_nm)
