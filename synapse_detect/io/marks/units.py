"""Brings the marks of one image into its layers and pixels, and checks that they lie within it."""

from dataclasses import replace
from math import isclose

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, edge_to_px, px_to_edge
from synapse_detect.io.images import Image
from synapse_detect.io.images.calibration import SAME_LENGTH_TOLERANCE
from synapse_detect.io.marks.depths import with_z_in_layers
from synapse_detect.io.marks.entries import REGION, Entries
from synapse_detect.io.marks.image_lookup import Target
from synapse_detect.io.options import MarkOptions

_DEPTH_COLUMNS = {"C": "channel", "Z": "z", "T": "frame"}
MOST_PARTNER_NM = 2000.0
_NM_PER_UNIT = {"nm": 1.0, "um": 1e3}


def place(entries: Entries, target: Target, image: Image, options: MarkOptions) -> pd.DataFrame:
    """The rows in pixels, with z a layer of `image`; NaN only for a region that names no layer."""
    _check_same_image(entries, target, image, options)
    if entries.units == "lengths" and options.units != entries.usual_units:
        raise InputError(
            f"{entries.source}: only z states its unit; give all in one unit, and pass "
            f"--mark-units {entries.usual_units}"
        )
    if (unit_nm := _NM_PER_UNIT.get(entries.units_given(options.units))) is not None:
        entries = replace(entries, table=with_z_in_layers(entries, target, image, unit_nm))
        entries.check_numbers()
    elif entries.has_offset:
        layers = entries.table[["z", "pre_z", "post_z"]] - round(image.offset_px[0])
        entries = replace(entries, table=entries.table.assign(**layers))
    table = _in_pixels(entries, image, options)
    stated_z, table["z"] = table["z"], _layers(entries, target, image)
    if table[PARTNER_COLUMNS].notna().any(axis=None):
        table[PARTNER_COLUMNS] = _partners(entries, table, stated_z, image)
    layers_left = target.first_layer + target.layer_count - table["z"].fillna(0)
    table["depth"] = np.minimum(table["depth"], layers_left)
    _check_within(entries, table, target, image)
    is_on_data_bar = (px_to_edge(table["y"]) > image.shape[1]) & (table["label"] != REGION)
    return table[~is_on_data_bar].assign(image=target.image_number)


def _check_same_image(entries: Entries, target: Target, image: Image, options: MarkOptions) -> None:
    shape = (target.layer_count, *image.shape[1:])
    if entries.image_shape not in (None, shape, (target.layer_count, *image.frame_shape)):
        raise InputError(
            f"{entries.source}: has the shape {entries.image_shape}, but {target.name} has {shape}; "
            "give a mask of the same layers, height and width"
        )
    size_nm = entries.pixel_size_nm or image.pixel_size_nm
    if options.units != "px" and not isclose(size_nm, image.pixel_size_nm, rel_tol=SAME_LENGTH_TOLERANCE):
        raise InputError(
            f"{entries.source}: was marked at {size_nm:g} nm per pixel, but {target.name} has "
            f"{image.pixel_size_nm:g}; give the image that was marked, or pass --mark-units px if this is it"
        )


def _in_pixels(entries: Entries, image: Image, options: MarkOptions) -> pd.DataFrame:
    if entries.units == "ask" and options.units is None:
        raise InputError(
            f"{entries.source}: is a Fiji table, which does not say whether X and Y are pixels; "
            "pass --mark-units px, calibrated, nm or um"
        )
    units, table = entries.units_given(options.units), entries.table.copy()
    factor, origin_px = 1.0, -image.offset_px[1:].round() * entries.has_offset
    if units == "calibrated":
        calibration = image.volumes[0].calibration
        if calibration.imagej_unit_nm is None or calibration.pixel_width_nm is None:
            raise InputError(
                f"{entries.source}: {image.name} has no ImageJ calibration to take the unit from; "
                "pass --mark-units px, nm or um"
            )
        # Fiji measured with the file's own scale, even if --pixel-size-nm corrects it.
        factor = calibration.imagej_unit_nm / calibration.pixel_width_nm
        origin_px = np.array(calibration.imagej_origin_yx_px)
    elif units != "px":
        factor, origin_px = _NM_PER_UNIT[units] / image.pixel_size_nm, -image.offset_px[1:]
    factors = np.array([factor, factor])
    if entries.is_y_up and image.is_flipped_by_imod:
        factors[0], origin_px[0] = -factor, image.frame_shape[0]
    origins_px = np.where(table[["is_edge"]], edge_to_px(origin_px), origin_px)
    table[["height", "width"]] *= factor
    for pair in (["y", "x"], ["pre_y", "pre_x"], ["post_y", "post_x"]):
        table[pair] = table[pair] * factors + origins_px
    outlines = [
        part * factors + at if isinstance(part, np.ndarray) else None
        for part, at in zip(table["outline"], origins_px, strict=True)
    ]
    return table.assign(outline=pd.Series(outlines, table.index, dtype=object))


def _partners(entries: Entries, table: pd.DataFrame, stated_z: pd.Series, image: Image) -> np.ndarray:
    """(m, 6) in the image's layers. Without a z they lie in their mark's, and one alone is mirrored in it."""
    marks, sides = (
        table[["z", "y", "x"]].to_numpy()[:, None],
        table[PARTNER_COLUMNS].to_numpy().reshape(-1, 2, 3),
    )
    is_given = ~np.isnan(sides)

    def refuse(is_bad: np.ndarray, problem: str) -> None:
        entries.refuse(pd.Series(is_bad, table.index), problem)

    refuse(
        (is_given.any(2) & ~is_given[..., 1:].all(2)).any(1),
        "has a partner without y or x; fill it in or clear it",
    )
    offsets = sides - marks
    offsets[..., 0] = np.where(
        is_given[..., 1], np.nan_to_num(sides[..., 0] - stated_z.fillna(0).to_numpy()[:, None]), np.nan
    )
    offsets = np.where(np.isnan(offsets), -offsets[:, ::-1], offsets)
    refuse(
        (np.linalg.norm(offsets * image.voxel_nm, axis=2) > MOST_PARTNER_NM).any(1),
        f"has a partner more than {MOST_PARTNER_NM / 1e3:g} µm away; check its position and its units",
    )
    refuse((offsets[:, 0] == offsets[:, 1]).all(1), "has both partners at one point; put one on either side")
    return (marks + offsets).reshape(-1, 6)


def _layers(entries: Entries, target: Target, image: Image) -> pd.Series:
    table = entries.table
    z = table["z"]
    if table[["plane", "channel", "frame"]].notna().any(axis=None):
        depth_letter, planes_per_layer = image.volumes[0].imagej_depth()
        z = (table["plane"] // planes_per_layer).fillna(table[_DEPTH_COLUMNS[depth_letter]])
    if target.layer_count == 1:
        z = z.fillna(0).replace(target.first_layer, 0)  # a file of a stack may carry the stack's z
    entries.refuse(
        z.isna() & (table["label"] != REGION),
        f"names no layer, but {target.name} has {target.layer_count}; "
        "give each mark its z, counted from 0, or its slice in ImageJ",
    )
    if (is_beyond := (z < 0) | (z >= target.layer_count)).any():
        entries.refuse(
            is_beyond,
            f"z = {z[is_beyond.idxmax()]:g} is outside {target.name}, whose layers are 0 to "
            f"{target.layer_count - 1}; check the image, and that z counts from 0",
        )
    return z + target.first_layer


def _check_within(entries: Entries, table: pd.DataFrame, target: Target, image: Image) -> None:
    height, width = image.frame_shape
    if (is_outside := _is_outside(table, height, width)).any():
        row = is_outside.idxmax()
        fits_if_swapped = not _is_outside(table, width, height).any()
        fix = "swapping x and y would fit" if fits_if_swapped else "check the image and the units"
        entries.refuse(
            is_outside,
            f"y = {table['y'][row]:g}, x = {table['x'][row]:g} is outside {target.name}, {height} px high "
            f"and {width} px wide ({is_outside.sum()} of its {len(table)} marks lie outside); {fix}",
        )


def _is_outside(table: pd.DataFrame, height: int, width: int) -> pd.Series:
    """A region need only overlap the image."""
    is_region = table["label"] == REGION
    first = px_to_edge(table[["y", "x"]].to_numpy())
    last = first + np.where(is_region.to_numpy()[:, None], table[["height", "width"]] - 1, 0)
    return pd.Series(~((last >= 0) & (first <= (height, width))).all(1), table.index)
