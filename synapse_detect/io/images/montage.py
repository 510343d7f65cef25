"""SerialEM's montages: overlapping pieces, stored as the sections of one MRC file."""

import logging
from pathlib import Path
from typing import Any, cast

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size, reading
from synapse_detect.io.images.reader import Index, Reader
from synapse_detect.io.limits import MAX_HEADER_BYTES

# The best estimate first.
MDOC_KEYS = ("AlignedPieceCoordsVS", "AlignedPieceCoords", "PieceCoordinates")
# The bytes of each item that the flags of SerialEM's extended header can announce.
ITEM_BYTES = (2, 6, 4, 2, 2, 4, 2, 4, 2, 4, 2)
HAS_TILT, HAS_PLACE = 1, 2


def piece_places(path: Path, extended_header: bytes, item_bytes: int, flags: int, count: int) -> Any:
    """The (count, 3) x, y and section of each piece, or None if the file is no montage."""
    if (mdoc := path.with_name(f"{path.name.removesuffix('.gz')}.mdoc")).is_file():
        with reading(mdoc, "SerialEM's metadata"):
            check_size(mdoc, mdoc.stat().st_size, MAX_HEADER_BYTES)
            if b"PieceCoordinates" in mdoc.read_bytes():
                return _from_mdoc(mdoc, count)
    announced_bytes = sum(size for bit, size in enumerate(ITEM_BYTES) if flags >> bit & 1)
    if not flags & HAS_PLACE or announced_bytes != item_bytes or len(extended_header) < count * item_bytes:
        return None
    first = flags & HAS_TILT
    return np.frombuffer(extended_header, "<u2", count * item_bytes // 2).reshape(count, -1)[
        :, first : first + 3
    ]


def _from_mdoc(path: Path, count: int) -> np.ndarray:
    import mdocfile

    logging.getLogger("mdocfile").setLevel(logging.ERROR)  # It lists each field that it does not know.
    pieces = mdocfile.read(path).dropna(subset="ZValue").drop_duplicates("ZValue", keep="last")
    if sorted(pieces["ZValue"]) != list(range(count)):
        raise InputError(f"{path}: lists {len(pieces)} pieces, but its image has {count}; give its own")
    key = next(key for key in MDOC_KEYS if key in pieces and pieces[key].notna().all())
    places = [at.split() if isinstance(at, str) else at for at in pieces.sort_values("ZValue")[key]]
    return np.array(places, float).round()


class MontageReader(Reader):
    """A pixel comes from the piece whose middle is nearest, and is 0 where there is none."""

    variant, axes = "SerialEM montage", "ZYX"

    def __init__(self, pieces: Reader, places_xyz: np.ndarray) -> None:
        self._pieces, self.dtype, self.calibration = pieces, pieces.dtype, pieces.calibration
        places = places_xyz.astype(np.int64)
        self._size, self._corners = np.array(pieces.shape[-2:]), places[:, 1::-1] - places[:, 1::-1].min(0)
        sections, self._layers = np.unique(places[:, 2], return_inverse=True)
        self.shape = (len(sections), *(self._corners.max(0) + self._size).tolist())

    def read(self, index: Index) -> np.ndarray:
        z, rows, columns = cast(tuple[int, slice, slice], index)
        start, stop = np.array([rows.start, columns.start]), np.array([rows.stop, columns.stop])
        window, nearest = np.zeros(stop - start, self.dtype), np.full(stop - start, np.inf, np.float32)
        lows, highs = np.maximum(self._corners, start), np.minimum(self._corners + self._size, stop)
        for number in np.flatnonzero((self._layers == z) & (lows < highs).all(1)).tolist():
            low, high, corner = lows[number], highs[number], self._corners[number]
            own, at = (tuple(map(slice, (low - by).tolist(), (high - by).tolist())) for by in (corner, start))
            down, across = (
                (np.arange(part.start, part.stop, dtype=np.float32) - (side - 1) / 2) ** 2
                for part, side in zip(own, self._size.tolist(), strict=True)
            )
            distances = down[:, None] + across
            np.copyto(window[at], self._pieces.read((number, *own)), where=distances <= nearest[at])
            np.minimum(nearest[at], distances, out=nearest[at])
        return window
