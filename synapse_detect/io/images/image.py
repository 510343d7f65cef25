"""The image that the rest of the package sees."""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import isclose
from typing import Any

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.images.area import Area
from synapse_detect.io.images.calibration import SAME_LENGTH_TOLERANCE, pixel_size_nm, section_thickness_nm
from synapse_detect.io.images.formats import HDF5, MRC, format_by_name, split_dataset
from synapse_detect.io.images.levels import Reduced, serving_level
from synapse_detect.io.images.volume import FileVolume, StoredVolume
from synapse_detect.io.options import ImageOptions, parse_box

ALL = slice(None)


class Image:
    """A stack of grey layers, read on demand. Threads can share it, and it pickles without its pixels.

    Attributes:
        name: Unique among the images that were opened together.
        paths: The files behind it; empty for an array.
        shape: (layers, height, width), without a data bar that the header states.
        frame_shape: (height, width) with that bar, as other programs show the file.
        pixel_size_nm: The side of a pixel.
        section_thickness_nm: The distance between layers, or None where unknown.
        volumes: The files or arrays in order of depth; several only for a stack of separate files.
        volume_names: The name of each in results and marks.
        first_layers: The z at which each starts in `whole`.
        whole: The image without its box. Files of marks and of results count the pixels of this one.
        corner: Where the box starts in it, as z, y and x.
        offset_nm: The z, y and x that the file gives to the first voxel of `whole`.
        area: The part that detection counts, from `with_areas`; None for all of it.
        group, animal: From a study table or a tree of folders; else empty.
    """

    area: Area | None = None
    group = animal = ""

    def __init__(self, name: str, volumes: Sequence[StoredVolume], options: ImageOptions) -> None:
        self.name = name
        self.volumes = tuple(volumes)
        self.volume_names: tuple[str, ...] = (name,) * len(volumes)
        self.paths = tuple(volume.path for volume in volumes if volume.path is not None)
        self.options = options
        first = volumes[0]
        *self.first_layers, layers = accumulate((volume.shape[0] for volume in volumes), initial=0)
        self.shape = (layers, first.shape[1], first.shape[2])
        self.frame_shape = (first.shape[1] + first.data_bar_rows, first.shape[2])
        self.pixel_size_nm = pixel_size_nm(first.label, first.calibration, options)
        thicknesses_nm = {section_thickness_nm(volume.calibration, options) for volume in volumes}
        self.section_thickness_nm = thicknesses_nm.pop() if len(thicknesses_nm) == 1 else None
        for volume in volumes[1:]:
            self._check_fits(volume)
        self.offset_nm, self.corner = first.calibration.offset_nm, (0, 0, 0)
        self._whole_shape, self._levels = self.shape, dict[float, list[Reduced]]()
        if options.box is not None:
            self._crop(options.box)

    def _crop(self, box: str) -> None:
        z, y, x = (range(side)[span] for side, span in zip(self.shape, parse_box(box), strict=True))
        if not (z and y and x):
            raise InputError(
                f"{self.volumes[0].label}: --box {box} lies outside its {self.shape[0]} layers of "
                f"{self.shape[1]} rows and {self.shape[2]} columns; give Z0:Z1,Y0:Y1,X0:X1, counted from 0"
            )
        self.corner, self.shape = (z.start, y.start, x.start), (len(z), len(y), len(x))
        self.frame_shape = self.shape[1:]

    @property
    def whole(self) -> "Image":
        if self.options.box is None:
            return self
        whole = copy.copy(self)
        whole.options, whole.corner, whole.shape = (
            replace(self.options, box=None),
            (0, 0, 0),
            self._whole_shape,
        )
        whole.frame_shape = (whole.shape[1] + self.volumes[0].data_bar_rows, whole.shape[2])
        return whole

    @property
    def voxel_nm(self) -> tuple[float, float, float]:
        """Along z, y and x. A cube where the section thickness is unknown."""
        return self.section_thickness_nm or self.pixel_size_nm, self.pixel_size_nm, self.pixel_size_nm

    @property
    def offset_px(self) -> np.ndarray:
        return np.divide(self.offset_nm, self.voxel_nm)

    @property
    def is_flipped_by_imod(self) -> bool:
        """IMOD's y runs upwards. It turns TIFF and the like over, so that they look as they do elsewhere."""
        return not (self.paths and format_by_name(split_dataset(self.paths[0])[0]) in (MRC, HDF5))

    def _check_fits(self, volume: StoredVolume) -> None:
        size_nm = pixel_size_nm(volume.label, volume.calibration, self.options)
        is_same_scale = isclose(size_nm, self.pixel_size_nm, rel_tol=SAME_LENGTH_TOLERANCE)
        if volume.shape[1:] != self.shape[1:] or not is_same_scale:
            raise InputError(
                f"{volume.label}: is {volume.shape[2]} × {volume.shape[1]} px at {size_nm:g} nm, but "
                f"{self.volumes[0].label} is {self.shape[2]} × {self.shape[1]} px at "
                f"{self.pixel_size_nm:g} nm; align the layers or leave out --stack"
            )

    @property
    def fingerprint(self) -> str:
        """Changes when a file's size or time, an array's content or the reading options change."""
        facts = (self.volume_names, self.shape, self.options, [volume.identity() for volume in self.volumes])
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def read(self, z: int, rows: slice = ALL, columns: slice = ALL) -> np.ndarray:
        """A 2D window of layer `z`, dense stain dark. Slices are clipped to the image as in NumPy.

        The window of an array may share its memory.
        """
        number, layer = self._volume_at(z)
        down, across = range(self.shape[1])[rows], range(self.shape[2])[columns]
        if down.step < 0 or across.step < 0:
            raise ValueError("slices must run forwards")
        if not down or not across:
            return np.empty((len(down), len(across)), self.read(z, slice(1), slice(1)).dtype)
        spans = self._in_whole(slice(down[0], down.stop), slice(across[0], across.stop))
        return self.volumes[number].read(layer, *spans)[:: down.step, :: across.step]

    def forget_chunks(self) -> None:
        """Those of a store can be rewritten without a sign, so each new piece of work reads them again."""
        self._levels = {}
        for volume in self.volumes:
            if isinstance(volume, FileVolume):
                volume.reopen_store()

    def binning(self, nm_per_px: float) -> int:
        """The factor by which `read_for` is coarser than `read`."""
        return self._serving(nm_per_px)[0].px_each

    def read_for(self, nm_per_px: float, z: int, rows: slice, columns: slice) -> np.ndarray:
        """A window within the image, from the coarsest level of its pyramid that has that resolution."""
        volume, window = self._reduced(nm_per_px, z, rows, columns)
        return volume.read(*window)

    def absent_share(self, nm_per_px: float, z: int, rows: slice, columns: slice) -> float:
        """Of what `read_for` has just read, the share that the store lacks."""
        volume, window = self._reduced(nm_per_px, z, rows, columns)
        return volume.absent_share(*window)

    def chunk_row(self, nm_per_px: float, z: int) -> tuple[int, int]:
        """Equal for the layers that `read_for` decodes together."""
        number, layer = self._volume_at(z)
        level = self._serving(nm_per_px)[number]
        return number, layer // (level.layers_each * level.volume.chunk_layers)

    def _reduced(self, nm_per_px: float, z: int, rows: slice, columns: slice) -> tuple[StoredVolume, Any]:
        number, layer = self._volume_at(z)
        level = self._serving(nm_per_px)[number]
        return level.volume, level.window(layer, *self._in_whole(rows, columns))

    def _serving(self, nm_per_px: float) -> list[Reduced]:
        if nm_per_px not in self._levels:
            sizes_nm = self.pixel_size_nm, self.section_thickness_nm, nm_per_px
            levels = [serving_level(volume, *sizes_nm) for volume in self.volumes]
            are_alike = len({level.px_each for level in levels}) == 1
            self._levels[nm_per_px] = levels if are_alike else list(map(Reduced, self.volumes))
        return self._levels[nm_per_px]

    def _in_whole(self, rows: slice, columns: slice) -> tuple[slice, slice]:
        _, top, left = self.corner
        return slice(rows.start + top, rows.stop + top), slice(columns.start + left, columns.stop + left)

    def locate(self, z: int) -> tuple[str, int]:
        """The name of the file that holds layer `z`, and the layer's number within it."""
        number, layer = self._volume_at(z)
        return self.volume_names[number], layer

    def _volume_at(self, z: int) -> tuple[int, int]:
        if not 0 <= z < self.shape[0]:
            raise IndexError(f"{self.name} has no layer {z}")
        z = int(z) + self.corner[0]
        number = bisect_right(self.first_layers, z) - 1
        return number, z - self.first_layers[number]

    def __repr__(self) -> str:
        return f"Image({self.name!r}, shape={self.shape}, pixel_size_nm={self.pixel_size_nm:g})"
