"""The area that counts as fully marked: as the user states it, or inferred from the marks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from synapse_detect.geometry.blocks import has_depth
from synapse_detect.geometry.boxes import summed_area
from synapse_detect.geometry.coordinates import px_to_corner_nm, px_to_edge
from synapse_detect.io.images import Image
from synapse_detect.io.marks.marking import marked_runs, recognise_marking
from synapse_detect.io.marks.records import BOX_COLUMNS, Marks, tidy_regions


def stated_regions(boxes: pd.DataFrame, layers: pd.DataFrame, images: Sequence[Image]) -> pd.DataFrame:
    """Rows of `Entries`, clipped to the image. One without a layer holds in each of the marked `layers`."""
    rows = []
    for box in boxes.itertuples():
        depth, *sides = images[box.image].shape
        corners = np.array([box.y, box.x, box.y + box.height, box.x + box.width])
        edges = np.floor(px_to_edge(corners)).clip(0, sides * 2)
        if np.isnan(box.z):
            box_layers = layers.loc[layers["image"] == box.image, "z"]
        else:
            box_layers = range(int(box.z), int(min(box.z + box.depth, depth)))
        rows += [(box.image, z, *edges) for z in box_layers if (edges[2:] > edges[:2]).all()]
    return tidy_regions(rows)


def marking_with_boxes(
    synapses: pd.DataFrame, boxes: pd.DataFrame, images: Sequence[Image], stated: str | None
) -> tuple[str, str]:
    """`recognise_marking`. The layers of boxes that name none follow from it, so those tell nothing."""
    regions = stated_regions(boxes[boxes["z"].notna()], synapses, images)
    return recognise_marking(synapses, regions, images, stated)


def inferred_regions(synapses: pd.DataFrame, images: Sequence[Image], marking: str) -> pd.DataFrame:
    """Each whole layer that has a mark, or else the patches to which the marks keep.

    For whole synapses, the layers between the marks count too, and share their patches.
    """
    from synapse_detect.geometry.patches import marked_boxes  # SciPy is slow to import.

    # Files of one size are often the layers of one stack.
    alike: dict[tuple, dict[tuple, np.ndarray]] = defaultdict(dict)
    for number, run, layer in _marked_parts(synapses.sort_values(["y", "x"]), images, marking):
        image = images[number]
        points_nm = px_to_corner_nm(layer[["y", "x"]].to_numpy(), image.pixel_size_nm)
        alike[image.shape[1:], image.pixel_size_nm][number, run] = points_nm
    rows = []
    for (shape, size_nm), layers in alike.items():
        boxes_nm = marked_boxes(list(layers.values()), np.multiply(shape, size_nm))
        for (number, run), boxes in zip(layers, boxes_nm, strict=True):
            rows += [(number, z, *box) for z in run for box in (boxes / size_nm).round()]
    return tidy_regions(rows).query("y0 < y1 and x0 < x1").reset_index(drop=True)


def _marked_parts(
    synapses: pd.DataFrame, images: Sequence[Image], marking: str
) -> Iterator[tuple[int, range, pd.DataFrame]]:
    """The image, the layers and the marks of each layer or run of layers that was marked."""
    for number, own in synapses.groupby("image"):
        if marking == "profiles":
            yield from ((number, range(z, z + 1), layer) for z, layer in own.groupby("z"))
        else:
            for run in marked_runs(own["z"].to_numpy(), images[number].section_thickness_nm or 1):
                yield number, run, own[own["z"].between(run.start, run.stop - 1)]


def marked_layers(
    synapses: pd.DataFrame,
    images: Sequence[Image],
    marking: str = "profiles",
    all_layers_marked: bool = False,
) -> pd.DataFrame:
    """One region for each whole layer that counts as marked."""
    if all_layers_marked:
        runs = [(number, range(image.shape[0])) for number, image in enumerate(images)]
    else:
        runs = [(number, run) for number, run, _ in _marked_parts(synapses, images, marking)]
    return tidy_regions([(number, z, 0, 0, *images[number].shape[1:]) for number, run in runs for z in run])


def area_um2(regions: pd.DataFrame, images: Sequence[Image]) -> float:
    return sum(
        summed_area(boxes[BOX_COLUMNS].to_numpy() * images[number].pixel_size_nm / 1e3)
        for number, boxes in regions.groupby("image")
    )


def is_narrowed(marks: Marks, images: Sequence[Image]) -> bool:
    """Whether the area was inferred to be less than the layers with marks."""
    whole = marked_layers(marks.synapses, images, marks.marking)
    return marks.is_area_inferred and not marks.regions.equals(whole)


def describe_area(marks: Marks, images: Sequence[Image]) -> str:
    """What a mark stands for and what counts as fully marked, and how to change what was assumed."""
    if not any(has_depth(images[number]) for number in marks.synapses["image"].unique()):
        return _describe_regions(marks, images)
    unit, other = ("whole synapse", "profiles") if marks.marking == "synapses" else ("profile", "synapses")
    marking = f"Marking: one mark for each {unit}"
    if marks.marking_reason:
        marking += f", assumed because {marks.marking_reason}. If that is wrong, pass --marking {other}"
    return f"{marking}.\n{_describe_regions(marks, images)}"


def _describe_regions(marks: Marks, images: Sequence[Image]) -> str:
    count = len(marks.regions.drop_duplicates(["image", "z"]))
    layers = f"{count:,} layer{'s' * (count != 1)}"
    if not marks.is_area_inferred:
        return f"Marked area: as you gave it, in {layers}."
    marked_um2 = area_um2(marks.regions, images)
    which = "between the" if marks.marking == "synapses" else "with"
    if not is_narrowed(marks, images):
        return (
            f"Marked area: assumed to be all of the {layers} {which} marks, {marked_um2:,.0f} µm². "
            "If you marked only a part, add it to the marks as a region."
        )
    whole_um2 = area_um2(marked_layers(marks.synapses, images, marks.marking), images)
    return (
        f"Marked area: assumed to be the {marked_um2:,.0f} µm² around the marks in {layers}, out of "
        f"{whole_um2:,.0f} µm². To choose it yourself, add regions to the marks or pass --all-layers-marked."
    )
