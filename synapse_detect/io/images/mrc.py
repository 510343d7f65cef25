"""MRC. Sections are layers, and rows keep their stored order, as in mrcfile and napari."""

import gzip
import warnings
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from mrcfile import utils
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.mrcinterpreter import MrcInterpreter

from synapse_detect.errors import InputError
from synapse_detect.io.files import damaged
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.montage import MontageReader, piece_places
from synapse_detect.io.images.reader import Index, RawReader, Reader, Source
from synapse_detect.io.limits import MAX_DECODED_BLOCK_BYTES, MAX_HEADER_BYTES

UNSET_VOXEL_SIZE_NM = 0.1  # writers that know no scale leave 1 Å
IMOD_STAMP = 1146047817
IMOD_STAMP_OFFSET_BYTES = 152
IMOD_SIGNED_BYTES_FLAG = 1
ITEM_SIZE_OFFSET_BYTES = 128  # of two 16-bit numbers that describe the extended header
PROBE_PX = 512


class _HeaderReader(MrcInterpreter):
    def _read_extended_header(self) -> None:
        """Skipped: mrcfile would allocate whatever size the header claims."""


def open_mrc(source: Source) -> Reader:
    reader = (GzippedReader if source.path.suffix.lower() == ".gz" else MrcReader)(source.path)
    if (
        len(reader.shape) != 3
        or (places := piece_places(source.path, *reader.extras, reader.shape[0])) is None
    ):
        return reader
    montage = MontageReader(reader, places)
    montage.calibration = replace(reader.calibration, layer_step_nm=None)  # That is the step between pieces.
    return montage


class MrcReader(RawReader):
    """mrcfile parses the header."""

    def __init__(self, path: Path) -> None:
        # Permissive, because microscopes often leave out the map ID and the machine stamp.
        with self._open(path) as file, warnings.catch_warnings(action="ignore"):
            header = _HeaderReader(file, permissive=True, header_only=True).header
            if header.nsymbt < 0:
                raise damaged(path, f"claims an extended header of {header.nsymbt} bytes")
            file.seek(HEADER_DTYPE.itemsize)
            sizes = np.frombuffer(header.tobytes(), "<u2", 2, ITEM_SIZE_OFFSET_BYTES).tolist()
            self.extras = file.read(min(header.nsymbt, MAX_HEADER_BYTES)), sizes[0], sizes[1]
        self.shape = tuple(int(size) for size in utils.data_shape_from_header(header))
        self.axes = "TZYX"[-len(self.shape) :]
        self.dtype = utils.data_dtype_from_header(header)
        self.calibration = _calibration(header)
        self.place_pixels(path, HEADER_DTYPE.itemsize + int(header.nsymbt))
        if header.mode == 0 and min(self.shape) > 0 and self._has_unsigned_bytes(header):
            self.dtype = np.dtype(np.uint8)

    def _open(self, path: Path) -> IO[bytes]:
        return path.open("rb")

    def _has_unsigned_bytes(self, header: Any) -> bool:
        """The standard's bytes are signed, but IMOD's older ones and many microscopes' are not."""
        stamp, flags = np.frombuffer(header.tobytes(), header.dtype["mode"], 2, IMOD_STAMP_OFFSET_BYTES)
        if stamp == IMOD_STAMP:
            return not flags & IMOD_SIGNED_BYTES_FLAG
        if header.dmax > np.iinfo(np.int8).max:
            return True
        # Under the wrong reading, neighbours on either side of one grey jump across the whole range.
        window = [slice(max(n - PROBE_PX, 0) // 2, min((n + PROBE_PX) // 2, n)) for n in self.shape[-2:]]
        layers = [[n * quarter // 4 for n in self.shape[:-2]] for quarter in (1, 2, 3)]
        signed = np.stack([self.read((*layer, *window)) for layer in layers])
        steps = [np.abs(np.diff(one.astype(np.int16))).sum() for one in (signed.view(np.uint8), signed)]
        return bool(steps[0] < steps[1])


class GzippedReader(MrcReader):
    """Gzip can only be unpacked from its start, so the whole file is."""

    def _open(self, path: Path) -> Any:
        return gzip.open(path)

    def place_pixels(self, path: Path, offset_bytes: int) -> None:
        self._path, self._offset_bytes = path, offset_bytes
        self._size_bytes = prod(self.shape) * self.dtype.itemsize
        if offset_bytes + self._size_bytes > MAX_DECODED_BLOCK_BYTES:
            raise InputError(
                f"{path}: claims {(offset_bytes + self._size_bytes) / 2**30:,.1f} GiB, above the limit of "
                f"{MAX_DECODED_BLOCK_BYTES >> 30} GiB for gzip; unpack it with gunzip"
            )

    def read(self, index: Index) -> np.ndarray:
        from synapse_detect.io.images.block_cache import cached_block

        content = cached_block(self, self._unpack, self._size_bytes, self._size_bytes)
        return content.view(self.dtype).reshape(self.shape)[index].copy()

    def _unpack(self) -> np.ndarray:
        with self._open(self._path) as file:
            file.seek(self._offset_bytes)
            content = file.read(self._size_bytes + 1)  # Past the end, gzip checks its sum.
        return np.frombuffer(content, np.uint8, self._size_bytes)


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
