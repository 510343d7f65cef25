"""CREMI's annotations: presynaptic and postsynaptic sites in an HDF5 file, in nanometres."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from synapse_detect.geometry.row_neighbours import nearest_row, row_pairs
from synapse_detect.io.files import check_size
from synapse_detect.io.limits import MAX_ANNOTATION_BYTES
from synapse_detect.io.marks.entries import MOST_PAIR_NM, Entries, entry_table, paired

CLEFTS = "volumes/labels/clefts"
# One release site with several partners is often marked once for each.
SAME_SITE_NM = 100.0


def has_dataset(path: Path, name: str) -> bool:
    with h5py.File(path, locking=False) as file:
        return name in file


def read_annotations(path: Path) -> Entries:
    """A synapse lies midway between a presynaptic site and its first partner, or else the nearest."""
    with h5py.File(path, locking=False) as file:
        group = file["annotations"]
        names = [name for name in ("ids", "types", "locations", "presynaptic_site/partners") if name in group]
        check_size(path, sum(group[name].nbytes for name in names), MAX_ANNOTATION_BYTES)
        ids, types = group["ids"][:], group["types"].asstr()[:]
        places_nm = group["locations"][:].reshape(-1, 3) + group.attrs.get("offset", 0)
        pairs = group[names[3]][:].reshape(-1, 2) if len(names) > 3 else np.empty((0, 2), int)
    is_post = types == "postsynaptic_site"
    sites = pd.DataFrame(places_nm, ids)
    pre = sites[~is_post] if not is_post.all() else sites
    partners = pd.Series(pairs[:, 1], pairs[:, 0], object).groupby(level=0).first()
    pre_nm, post = pre.to_numpy(), sites.reindex(partners.reindex(pre.index)).to_numpy()
    if not len(pairs) and is_post.any() and not is_post.all():
        nearest = nearest_row(pre_nm, places_nm[is_post], MOST_PAIR_NM, axes=3)
        post = np.where(nearest.is_found[:, None], places_nm[is_post][nearest.at], np.nan)
    first, second, _ = row_pairs(pre_nm, pre_nm, SAME_SITE_NM, axes=3)
    table = paired(pre_nm, post).assign(number=pre.index).drop(index=second[first < second])
    return Entries(str(path), "site", entry_table(table), units="nm", z_is="length")
