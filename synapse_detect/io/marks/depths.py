"""Layers from a z that may be a length."""

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.images import Image
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.image_lookup import Target

Z_COLUMNS = ["z", "pre_z", "post_z"]
ON_LAYER = 0.02


def with_z_in_layers(entries: Entries, target: Target, image: Image, unit_nm: float) -> pd.DataFrame:
    """The table of marks whose y and x are lengths, in units of `unit_nm`."""
    table, z = entries.table.copy(), entries.table["z"].dropna()
    if entries.z_is == "layer" or z.empty:
        return table
    thickness_nm = image.section_thickness_nm
    may_be_layers = entries.z_is is None and ((z % 1 == 0) & z.between(0, image.shape[0] - 1)).all()
    if thickness_nm is None:
        if may_be_layers and (target.layer_count == 1 or z.max() < 10 or z.mod(5).any()):
            return table
        if target.layer_count == 1 and z.nunique() == 1:
            return table.assign(**{name: table[name] * 0 for name in Z_COLUMNS})
        raise InputError(
            f"{entries.source}: z seems to be a length, but {target.name} states no section thickness; "
            "give --section-thickness-nm, or name the column layer if it counts layers"
        )
    exact = (table[Z_COLUMNS] * unit_nm - image.offset_nm[0]) / thickness_nm
    layers = np.floor(exact + np.where(table[["is_edge"]], ON_LAYER, 0.5))
    own = layers["z"].dropna()
    if may_be_layers:
        fit = own.between(0, image.shape[0] - 1) & ((exact["z"].dropna() - own).abs() < ON_LAYER)
        if not fit.all() or (own == z).all():
            return table
        row = (own != z).idxmax()
        raise InputError(
            f"{entries.source}: z = {z[row]:g} could mean two things, layer {z[row]:g} or a length that "
            f"reaches layer {own[row]:g}; name the column layer, or z_{'nm' if unit_nm == 1 else 'um'}"
        )
    table[Z_COLUMNS] = layers
    depths = (table["depth"] * unit_nm / thickness_nm).round().clip(lower=1)
    return table.assign(depth=depths.where(table["depth"] != 1, 1))
