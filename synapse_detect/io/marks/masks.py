"""Mask and label images: one mark for each profile, on its pixel nearest to its centroid."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from skimage.measure import find_contours, label

from synapse_detect.errors import InputError
from synapse_detect.io.images.volume import FileVolume, StoredVolume
from synapse_detect.io.limits import MAX_MASK_LAYER_PX
from synapse_detect.io.marks.entries import Entries, entry_table
from synapse_detect.io.options import ImageOptions, MarkOptions

MIN_PROFILE_PX = 10
MAX_SYNAPSE_SHARE = 0.5
WHITE = 255
LEAST_RESERVED_LABEL = 2**64 - 3
NEARLY_WHITE = 248
MIN_FLAT_GREY_SHARE = 0.05


def read_mask(path: Path, axes: str | None, options: MarkOptions) -> Entries:
    """Where the values are classes, as ilastik's are, they are chosen among as counter types are."""
    volume, backgrounds = FileVolume(path, ImageOptions(axes=axes)), set[int]()
    table = profile_table(mask_layers(volume, backgrounds), with_outlines=True)
    if chosen := backgrounds & set(options.synapse_types):
        raise InputError(
            f"{path}: is mostly of the value {min(chosen)}; give --synapse-type that of the synapses"
        )
    are_classes = (
        bool(backgrounds) or table["value"].isin(options.synapse_types + options.background_types).any()
    )
    table = table.assign(number=np.arange(len(table)) + 1, counter=table["value"] if are_classes else np.nan)
    table = entry_table(table)
    return Entries(str(path), "profile", table, image_shape=volume.shape)


def mask_layers(volume: StoredVolume, backgrounds: set[int] | None = None) -> Iterator[np.ndarray]:
    """Each layer, with values that differ between touching objects and are 0 elsewhere.

    `backgrounds` gathers the classes that fill most of a layer.
    """
    name, (layers, height, width) = volume.label, volume.shape
    if height * width > MAX_MASK_LAYER_PX:
        raise InputError(f"{name}: a mask layer may have {MAX_MASK_LAYER_PX:,} pixels; give points instead")
    for z in range(layers):
        objects = _objects(volume.read_values(z, slice(0, height), slice(0, width)))
        if np.count_nonzero(objects) > MAX_SYNAPSE_SHARE * objects.size:
            is_common = objects == (
                common := np.partition(objects.ravel(), objects.size // 2)[objects.size // 2]
            )
            objects = np.where(is_common, 0, objects)
            # With nothing else but 0 it may as well be a mask of the tissue, with holes.
            if (
                is_common.mean() <= MAX_SYNAPSE_SHARE
                or common is np.True_
                or not (objects.any() or is_common.all())
            ):
                raise InputError(
                    f"{name}: most of layer {z} is not 0, so it is no mask of synapses; make the background 0"
                )
            if backgrounds is not None:
                backgrounds.add(int(common))
        yield objects


def profile_table(layers: Iterable[np.ndarray], with_outlines: bool = False) -> pd.DataFrame:
    """The z, y and x of each profile: 8-connected pixels of one value other than 0."""
    table = pd.concat(
        [_profiles(layer, with_outlines).assign(z=z) for z, layer in enumerate(layers)], ignore_index=True
    )
    is_large = table["area_px"] >= MIN_PROFILE_PX
    return table[is_large] if is_large.any() else table  # else it is an image of single dots


def _objects(values: np.ndarray) -> np.ndarray:
    """Whole numbers or booleans that differ between touching objects and are 0 elsewhere."""
    if values.ndim == 3:
        is_grey = (values == values[..., :1]).all()
        values = values[..., 0] if is_grey else values.astype(np.int64) @ (1, 2**16, 2**32)
    if values.dtype == np.int8 and values.min() == np.iinfo(np.int8).min:  # IMOD stores 0 so.
        values = values.view(np.uint8) ^ 128
    if values.dtype.kind == "u" and values.dtype.itemsize == 8:  # CREMI's labels for nothing
        values = np.where(values >= LEAST_RESERVED_LABEL, 0, values)
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        if (values % 1).any():  # probabilities
            return values > max(values.max(), 1) / 2
        values = values.astype(np.int64)
    if values.max() == WHITE and not _has_flat_greys(values):
        return values > WHITE // 2
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _has_flat_greys(values: np.ndarray) -> bool:
    """Labels fill areas with one value; the soft edges of a painted mask do not."""
    corner = values[:-1, :-1]
    is_flat = (
        (corner != 0) & (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    )
    flat_values = corner[is_flat]
    return not flat_values.size or bool(np.mean(flat_values < NEARLY_WHITE) >= MIN_FLAT_GREY_SHARE)


def _profiles(objects: np.ndarray, with_outlines: bool) -> pd.DataFrame:
    numbered = label(objects, connectivity=2)
    y, x = np.nonzero(numbered)
    profile = numbered[y, x] - 1
    areas_px = np.bincount(profile)
    centre_y, centre_x = (np.bincount(profile, values) / areas_px for values in (y, x))
    order = np.lexsort(((y - centre_y[profile]) ** 2 + (x - centre_x[profile]) ** 2, profile))
    nearest = order[np.cumsum(areas_px) - areas_px]
    table = pd.DataFrame({"y": y[nearest], "x": x[nearest], "area_px": areas_px})
    table["value"] = objects[y[nearest], x[nearest]].astype(float)
    if with_outlines:
        parts = np.split(np.column_stack([y, x])[order], np.cumsum(areas_px))[:-1]
        table["outline"] = pd.Series(list(map(_outline, parts)), dtype=object)
    return table


def _outline(pixels_yx: np.ndarray) -> np.ndarray | None:
    """Midway between the pixels inside and those outside. A dot has none."""
    if len(pixels_yx) < MIN_PROFILE_PX:
        return None
    corner = pixels_yx.min(0) - 1
    mask = np.zeros(pixels_yx.max(0) - corner + 2)
    mask[tuple((pixels_yx - corner).T)] = 1
    return max(find_contours(mask, 0.5, fully_connected="high"), key=len)[:-1] + corner
