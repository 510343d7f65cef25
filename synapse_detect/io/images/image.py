"""The image that the rest of the package sees."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import isclose

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.images.area import Area
from synapse_detect.io.images.calibration import SAME_LENGTH_TOLERANCE, pixel_size_nm, section_thickness_nm
from synapse_detect.io.images.volume import Volume
from synapse_detect.io.options import ImageOptions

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
        first_layers: The z at which each starts.
        area: The part that detection counts, from `with_areas`; None for all of it.
        group, animal: From a study table or a tree of folders; else empty.
    """

    area: Area | None = None
    group = animal = ""

    def __init__(self, name: str, volumes: Sequence[Volume], options: ImageOptions) -> None:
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

    def _check_fits(self, volume: Volume) -> None:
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
        window = self.volumes[number].read(layer, slice(down[0], down.stop), slice(across[0], across.stop))
        return window[:: down.step, :: across.step]

    def locate(self, z: int) -> tuple[str, int]:
        """The name of the file that holds layer `z`, and the layer's number within it."""
        number, layer = self._volume_at(z)
        return self.volume_names[number], layer

    def _volume_at(self, z: int) -> tuple[int, int]:
        if not 0 <= z < self.shape[0]:
            raise IndexError(f"{self.name} has no layer {z}")
        number = bisect_right(self.first_layers, z) - 1
        return number, int(z) - self.first_layers[number]

    def __repr__(self) -> str:
        return f"Image({self.name!r}, shape={self.shape}, pixel_size_nm={self.pixel_size_nm:g})"
