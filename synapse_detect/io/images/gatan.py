"""DM3 and DM4, as Gatan's DigitalMicrograph writes them. ncempy parses the tags; the pixels lie raw."""

from math import prod
from typing import Any

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.reader import RawReader, Source

_DTYPES = {1: "<i2", 2: "<f4", 6: "u1", 7: "<i4", 9: "i1", 10: "<u2", 11: "<u4", 12: "<f8", 14: "?"}


class GatanReader(RawReader):
    def __init__(self, source: Source) -> None:
        try:
            from ncempy.io.dm import fileDM
        except ModuleNotFoundError:
            raise InputError(
                f"{source.path}: DM3 and DM4 need ncempy; in the project, run pip install '.[gatan]'"
            ) from None
        tags: Any
        with fileDM(source.path, on_memory=False) as tags:
            # The thumbnail is in colour.
            number = source.pick_series([at for at, kind in enumerate(tags.dataType) if int(kind) in _DTYPES])
        rank, first_axis = tags.dataShape[number], sum(tags.dataShape[:number])
        sides = (tags.zSize2, tags.zSize, tags.ySize, tags.xSize)
        self.shape = tuple(int(side[number]) for side in sides[-rank:])
        self.dtype = np.dtype(_DTYPES[int(tags.dataType[number])])
        if prod(self.shape) * self.dtype.itemsize != tags.dataSize[number]:
            raise ValueError("its pixels do not fill its shape")
        scales = list(zip(tags.scale, tags.scaleUnit, strict=True))[first_axis : first_axis + rank]
        width_nm, height_nm, step_nm, *_ = (*(length_nm(*scale) for scale in scales), None, None)
        self.calibration = Calibration(height_nm, width_nm, step_nm)
        # A third axis with another unit is time or energy.
        self.axes = ("TTYX" if rank > 2 and scales[2][1] and not step_nm else "TZYX")[-rank:]
        self.place_pixels(source.path, int(tags.dataOffset[number]))
