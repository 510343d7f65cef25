"""Profiles and synapses as the tables that users get."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import CANDIDATE, SCORE_DECIMALS
from synapse_detect.detection.measurements import outlines_nm, partner_columns, type_columns
from synapse_detect.detection.profiles import ScoredLayer, table_px
from synapse_detect.detection.sizes import lengths_nm
from synapse_detect.detection.synapses import NO_SYNAPSES
from synapse_detect.geometry.coordinates import px_to_table_nm
from synapse_detect.io.images import Image
from synapse_detect.model import Model

AREA_DECIMALS = 4


def resemblance_columns(model: Model, examples: np.ndarray) -> dict[str, Any]:
    """Empty for an example of -1."""
    origins = model.origins.astype({"z": "Int64"}) if (examples < 0).any() else model.origins
    return {
        f"resembles_{name}": origins[name].array.take(examples, allow_fill=True)
        for name in ("image", "z", "y", "x")
    }


def detections_table(
    model: Model,
    images: Sequence[Image],
    layers: Sequence[ScoredLayer],
    parts: Sequence[np.ndarray],
    with_outlines: bool = False,
) -> pd.DataFrame:
    """The records of type `CANDIDATE` that each of `layers` lists. docs/detecting.md has the columns."""
    found = np.concatenate([np.empty(0, CANDIDATE), *parts])
    rows = np.repeat(np.arange(len(layers)), [len(part) for part in parts])
    files = [images[layer.image].locate(layer.z) for layer in layers]
    z, in_box = (np.array(own, int)[rows] for own in ([z for _, z in files], [layer.z for layer in layers]))
    shapes, corners, voxels_nm, offsets_nm = placements([images[layer.image] for layer in layers], rows)
    size_nm, px = voxels_nm[:, 1:], table_px(found["corner_nm"], voxels_nm[:, 1:], shapes[:, 1:])
    partners = partner_columns(found, np.column_stack([in_box, px]), voxels_nm, shapes, corners)
    in_whole, px = in_box + corners[:, 0], (px + corners[:, 1:]).round(1)
    nm = (px_to_table_nm(np.column_stack([in_whole, px]), voxels_nm) + offsets_nm).round(1)
    for name in ("pre_z", "post_z"):  # These count as `z` does, from the first layer of the file.
        partners[name] += z - in_whole
    columns = {
        "image": pd.array([name for name, _ in files], "str").take(rows),
        **{"z": z, "y": px[:, 0], "x": px[:, 1], "score": found["final_score"], "layer": in_whole},
        **dict(zip(("z_nm", "y_nm", "x_nm"), nm.T, strict=True)),
        **resemblance_columns(model, found["resembles"]),
        "id": found["id"],
        "probability": model.probability(found["final_score"]).round(SCORE_DECIMALS),
        "synapse": pd.arrays.IntegerArray(found["synapse"].copy(), found["synapse"] == 0),
        "length_nm": lengths_nm(outlines_nm(found)).astype(float).round(1),
        "is_cut": found["is_cut"],
        **type_columns(model, found),
        **partners,
    }
    if with_outlines:
        outlines = zip(px[:, None] + outlines_nm(found) / size_nm[:, None], columns["length_nm"], strict=True)
        columns["outline"] = pd.Series(
            [part.round(2) if length_nm > 0 else None for part, length_nm in outlines], dtype=object
        )
    return pd.DataFrame(columns)


def placements(images: Sequence[Image], rows: np.ndarray) -> list[np.ndarray]:
    """(m, 3) for the image of each row: its shape and its corner, then its voxel and its offset in nm."""
    voxels_nm = [(image.section_thickness_nm, *[image.pixel_size_nm] * 2) for image in images]
    facts = (
        np.array([image.shape for image in images], int),
        np.array([image.corner for image in images], int),
        np.array(voxels_nm, float),
        np.array([image.offset_nm for image in images], float),
    )
    return [fact.reshape(-1, 3)[rows] for fact in facts]


def synapses_table(model: Model, images: Sequence[Image], parts: Sequence[np.ndarray]) -> pd.DataFrame:
    """The records of type `SYNAPSE` in each of `images`. docs/detecting.md has the columns."""
    found = np.concatenate([NO_SYNAPSES, *parts])
    owner = np.repeat(np.arange(len(images)), [len(part) for part in parts])
    shapes, corners, voxels_nm, offsets_nm = placements(images, owner)
    centres_px = np.column_stack(
        [found["layer"], *(found[name] / voxels_nm[:, 1] for name in ("y_nm", "x_nm"))]
    )
    in_whole = centres_px + corners
    return pd.DataFrame(
        {
            "image": np.array([image.name for image in images], object)[owner],
            **dict(zip("zyx", in_whole.round(1).T, strict=True)),
            "score": found["score"],
            **{name: found[name] + corners[:, 0] for name in ("first_layer", "last_layer")},
            "profiles": found["profiles"],
            **dict(
                zip(("z_nm", "y_nm", "x_nm"), (in_whole * voxels_nm + offsets_nm).round(1).T, strict=True)
            ),
            **{name: found[name].round(1) for name in ("depth_nm", "drift_nm")},
            "id": found["id"],
            "probability": model.probability(found["score"]).round(SCORE_DECIMALS),
            **resemblance_columns(model, found["resembles"]),
            "area_um2": np.where(found["area_um2"] > 0, found["area_um2"], np.nan).round(AREA_DECIMALS),
            "is_cut": found["is_cut"],
            **type_columns(model, found),
            **partner_columns(found, centres_px, voxels_nm, shapes, corners),
        }
    )
