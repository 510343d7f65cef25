"""The area that counts as fully marked where the user states none."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.geometry.boxes import summed_area
from synapse_detect.geometry.coordinates import px_to_corner_nm
from synapse_detect.io.images import Image
from synapse_detect.io.marks.records import BOX_COLUMNS, Marks, marked_layers, tidy_regions


def inferred_regions(synapses: pd.DataFrame, images: Sequence[Image]) -> pd.DataFrame:
    """Each whole layer that has a mark, or else the patches to which the marks keep."""
    from synapse_detect.geometry.patches import marked_boxes  # SciPy is slow to import.

    # Files of one size are often the layers of one stack.
    alike: dict[tuple, dict[tuple, np.ndarray]] = defaultdict(dict)
    for (number, z), layer in synapses.sort_values(["y", "x"]).groupby(["image", "z"]):
        image = images[number]
        points_nm = px_to_corner_nm(layer[["y", "x"]].to_numpy(), image.pixel_size_nm)
        alike[image.shape[1:], image.pixel_size_nm][number, z] = points_nm
    rows = []
    for (shape, size_nm), layers in alike.items():
        boxes_nm = marked_boxes(list(layers.values()), np.multiply(shape, size_nm))
        for layer, boxes in zip(layers, boxes_nm, strict=True):
            rows += [(*layer, *box) for box in (boxes / size_nm).round()]
    return tidy_regions(rows).query("y0 < y1 and x0 < x1").reset_index(drop=True)


def area_um2(regions: pd.DataFrame, images: Sequence[Image]) -> float:
    return sum(
        summed_area(boxes[BOX_COLUMNS].to_numpy() * images[number].pixel_size_nm / 1e3)
        for number, boxes in regions.groupby("image")
    )


def is_narrowed(marks: Marks, images: Sequence[Image]) -> bool:
    """Whether the area was inferred to be less than the layers with marks."""
    whole = marked_layers(marks.synapses, images, all_layers_marked=False)
    return marks.is_area_inferred and not marks.regions.equals(whole)


def describe_area(marks: Marks, images: Sequence[Image]) -> str:
    """One line on what counts as fully marked, and on how to change what was assumed."""
    count = len(marks.regions.drop_duplicates(["image", "z"]))
    layers = f"{count:,} layer{'s' * (count != 1)}"
    if not marks.is_area_inferred:
        return f"Marked area: as you gave it, in {layers}."
    marked_um2 = area_um2(marks.regions, images)
    if not is_narrowed(marks, images):
        return (
            f"Marked area: assumed to be all of the {layers} with marks, {marked_um2:,.0f} µm². "
            "If you marked only a part, add it to the marks as a region."
        )
    whole_um2 = area_um2(marked_layers(marks.synapses, images, all_layers_marked=False), images)
    return (
        f"Marked area: assumed to be the {marked_um2:,.0f} µm² around the marks in {layers}, out of "
        f"{whole_um2:,.0f} µm². To choose it yourself, add regions to the marks or pass --all-layers-marked."
    )
