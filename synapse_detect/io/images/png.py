"""PNG, which can only be decoded whole."""

from math import prod

import imagecodecs
import numpy as np
from PIL.PngImagePlugin import PngImageFile

from synapse_detect.errors import InputError
from synapse_detect.io.files import damaged
from synapse_detect.io.images.block_cache import cached_block
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.reader import Index, Reader, Source, check_block_size

_END_CHUNK = b"IEND"
_TAIL_BYTES = 4096


class PngReader(Reader):
    """Pillow reads the header. libpng decodes the rest, as Pillow would cut 16-bit colour to 8 bits."""

    def __init__(self, source: Source) -> None:
        self._path = path = source.path
        with PngImageFile(path) as png:
            if png.is_animated:
                raise InputError(f"{path}: is an animated PNG; save the layers as a TIFF stack")
            stored_mode = str(png.tile[0].args)
            self._has_palette = png.mode == "P"
            if png.palette is not None and self._has_palette:
                self.palette = np.frombuffer(bytes(png.palette.palette), np.uint8).reshape(-1, 3)
            samples = 1 if self._has_palette else len(png.getbands())
            self.shape = (png.height, png.width, 2 if stored_mode.startswith("LA") else samples)
            width_nm, height_nm = (length_nm(dpi and 1 / dpi, "inch") for dpi in png.info.get("dpi", (0, 0)))
        self.axes = "YXS"
        self.dtype = np.dtype(np.uint16 if ";16" in stored_mode else np.uint8)
        self.calibration = Calibration(height_nm, width_nm)
        self._size_bytes = prod(self.shape) * self.dtype.itemsize
        check_block_size(path, "PNG", self._size_bytes)
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            if _END_CHUNK not in file.read():
                raise damaged(path, "has no end mark")

    def read(self, index: Index) -> np.ndarray:
        return cached_block(self, self._decode, self._size_bytes, self._size_bytes)[index].copy()

    def _decode(self) -> np.ndarray:
        if self._has_palette:  # libpng would expand it, and a label image's numbers would be lost
            with PngImageFile(self._path) as png:
                return np.atleast_3d(np.asarray(png))
        return np.atleast_3d(imagecodecs.png_decode(self._path.read_bytes()))
