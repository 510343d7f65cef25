"""JPEG, which can only be decoded whole."""

from math import prod

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from synapse_detect.errors import InputError
from synapse_detect.io.images.block_cache import cached_block
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.reader import Index, Reader, Source, check_block_size


class JpegReader(Reader):
    """Pillow refuses a file that is cut off, where libjpeg alone would fill it with grey."""

    def __init__(self, source: Source) -> None:
        self._path = path = source.path
        with JpegImageFile(path) as jpeg:
            if jpeg.mode not in ("L", "RGB"):
                raise InputError(f"{path}: has the colour model {jpeg.mode}; save it as greyscale")
            self.shape = (jpeg.height, jpeg.width, len(jpeg.mode))
            width_nm, height_nm = (length_nm(dpi and 1 / dpi, "inch") for dpi in jpeg.info.get("dpi", (0, 0)))
        self.axes, self.dtype, self.calibration = "YXS", np.dtype(np.uint8), Calibration(height_nm, width_nm)
        check_block_size(path, "JPEG", prod(self.shape))

    def read(self, index: Index) -> np.ndarray:
        return cached_block(self, self._decode, prod(self.shape), prod(self.shape))[index].copy()

    def _decode(self) -> np.ndarray:
        with JpegImageFile(self._path) as jpeg:
            return np.atleast_3d(np.asarray(jpeg))
