"""Compare any detections with marks, as profiles or as whole synapses."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.detection.linking import link_profiles
from synapse_detect.errors import InputError
from synapse_detect.evaluation.inputs import PLACE, Placed, label, place_by_name, place_in_images
from synapse_detect.evaluation.mask_truth import linked_profiles
from synapse_detect.evaluation.whole import Matched, match_whole
from synapse_detect.geometry.coordinates import px_to_table_nm
from synapse_detect.geometry.row_neighbours import row_pairs
from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks
from synapse_detect.io.marks.formats import is_mask
from synapse_detect.io.marks.marked_area import marked_layers
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, ImageOptions, MarkOptions
from synapse_detect.io.run_record import record_beside
from synapse_detect.training.ranking import MATCH_RADIUS_NM, Ranking, claim

# A table of ours that holds the low scores reaches below this.
LOW_SCORE = 0.1


def score_detections(
    marks: Any,
    detections: Any,
    images: Any = None,
    *,
    threshold: float | None = None,
    in_3d: bool = False,
    pixel_size_nm: float | None = None,
    section_thickness_nm: float | None = None,
    stack: bool = False,
    mark_options: MarkOptions = DEFAULT_MARK_OPTIONS,
) -> dict[str, float]:
    """The counts, precision, recall and f1; also ap, and best_f1 at the kindest threshold.

    Marks of whole synapses are matched in 3D. Marks of profiles that are linked `in_3d` give no ap.

    If `detect` left out low scores that might have found more marks, `ap_truncated_below` gives the score at
    which the table ends, and ap and best_f1 are only lower bounds.

    Args:
        marks: A CSV file or a table. With `images`, all that `read_marks` takes, and in 3D a mask array.
        detections: A CSV file or a table, with the columns image, z, y, x and score.
        images: They give the scale, and the area that counts as marked where no regions are stated.
        threshold: The least accepted score; by default every row is accepted. ap always uses every row.
        in_3d: Link the accepted detections across layers, and compare whole synapses.
    """
    options = ImageOptions(pixel_size_nm, section_thickness_nm, stack)
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold is {threshold}; give a number")
    if images is not None:
        opened = [image.whole for image in open_images(images, options)]
        if in_3d and is_mask(marks):
            points, marking = linked_profiles(marks, opened), "profiles"
            regions = marked_layers(points, opened, all_layers_marked=True)
        else:
            marked = read_marks(marks, opened, mark_options)
            points, regions, marking = marked.synapses, marked.regions, marked.marking
        placed = place_in_images(points, regions, marking, detections, opened)
    elif pixel_size_nm is None:
        raise InputError("the pixel size is unknown; give --pixel-size-nm, or the images with --image")
    elif stack or mark_options.units not in (None, "px"):
        raise InputError("--stack and --mark-units need the images; give them with --image")
    else:
        placed = place_by_name(marks, detections, options, mark_options)
    if placed.marks.empty:
        raise InputError(f"{label(marks, 'marks')}: no synapse is marked; scoring needs at least one")

    # Sorted, so that the order of the rows never settles a tie.
    placed = placed._replace(
        marks=placed.marks.sort_values(PLACE, ignore_index=True),
        detections=placed.detections.sort_values(PLACE, ignore_index=True),
    )
    threshold = -math.inf if threshold is None else threshold
    found = placed.detections
    if placed.marking == "synapses":
        owners = pd.Series(
            _link(found, placed)
            if in_3d and "synapse" not in found and not (found["z"] % 1).any()
            else found.index
        ).astype(str)
        owners = (
            found["synapse"].where(found["synapse"] != "", "row " + owners) if "synapse" in found else owners
        )
        matched = match_whole(placed, owners.rename("owner"))
    elif in_3d:
        return _score_synapses(placed, threshold)
    else:
        scores = found["score"].to_numpy(float)
        is_hit = claim(*_near_pairs(placed), scores) >= 0
        matched = Matched(scores, is_hit, is_hit | found["is_judged"].to_numpy(), len(placed.marks))
    return _figures(matched, threshold, _cut_off(detections, matched.scores))


def _cut_off(detections: Any, scores: np.ndarray) -> float:
    """The score below which `detect` left rows out, or 0. Another program's scores tell nothing of that."""
    if isinstance(detections, pd.DataFrame):
        is_ours = "resembles_image" in detections
    elif record := record_beside(Path(detections)):
        return record.threshold
    else:
        with Path(detections).open("rb") as file:
            is_ours = b"resembles_image" in file.readline()
    lowest = float(scores.min(initial=1))
    return lowest if is_ours and lowest >= LOW_SCORE else 0


def _figures(matched: Matched, threshold: float, cut_off: float) -> dict[str, float]:
    scores, is_hit, is_judged, marks = matched
    ranking = Ranking(scores[is_judged], is_hit[is_judged], marks)
    _, precision, recall = ranking.curve()
    is_accepted = scores >= threshold
    return {
        "marks": ranking.marks,
        "detections": int((is_accepted & is_judged).sum()),
        "hits": int((is_accepted & is_hit).sum()),
        "ignored": int((is_accepted & ~is_judged).sum()),
        **ranking.at(threshold),
        "ap": ranking.average_precision(),
        "best_f1": float((2 * precision * recall / (precision + recall).clip(min=1e-12)).max(initial=0)),
        **({"ap_truncated_below": cut_off} if cut_off and is_hit.sum() < ranking.marks else {}),
    }


def _score_synapses(placed: Placed, threshold: float) -> dict[str, float]:
    """A synapse claims one true synapse, if any of their profiles could match. Splits and merges cost."""
    marks, detections = placed.marks, placed.detections
    detections = detections[detections["score"] >= threshold].reset_index(drop=True)
    true = marks["synapse"].to_numpy() if "synapse" in marks else _link(marks, placed)
    found = _link(detections, placed)
    synapses = detections.groupby(found)[["score", "is_judged"]].max()
    scores = synapses["score"].to_numpy(float)
    detection, mark, gap_nm = _near_pairs(placed._replace(detections=detections))
    is_hit = claim(found[detection], true[mark], gap_nm, scores) >= 0
    is_judged = is_hit | synapses["is_judged"].to_numpy(bool)
    ranking = Ranking(scores[is_judged], is_hit[is_judged], len(np.unique(true)))
    return {
        "true_synapses": ranking.marks,
        "detected_synapses": int(is_judged.sum()),
        "hits": int(is_hit.sum()),
        "ignored": int((~is_judged).sum()),
        **ranking.at(threshold),
    }


def _link(profiles: pd.DataFrame, placed: Placed) -> np.ndarray:
    """(n,) synapse numbers, from 0 through all images."""
    ids = np.full(len(profiles), -1)
    for image, rows in profiles.groupby("image"):
        size_nm, thickness_nm = placed.images[image].pixel_size_nm, placed.images[image].section_thickness_nm
        if thickness_nm is None:
            raise InputError("--3d needs the distance between layers; give --section-thickness-nm")
        table = {
            "layer": rows["z"],
            "y_nm": px_to_table_nm(rows["y"], size_nm),
            "x_nm": px_to_table_nm(rows["x"], size_nm),
        }
        ids[rows.index] = ids.max() + 1 + link_profiles(table, thickness_nm)
    return ids


def _near_pairs(placed: Placed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each detection and mark of one layer that could match, and their distance in nanometres.

    Distances are taken in whole-image pixels and double precision, so that equal ones stay equal in a mosaic.
    """
    sizes_nm = np.array([image.pixel_size_nm for image in placed.images])
    found, marked = (table[PLACE].to_numpy(float) for table in (placed.detections, placed.marks))
    detection, mark, gap_px = row_pairs(found, marked, 1 + MATCH_RADIUS_NM / sizes_nm.min())
    gap_nm = gap_px * sizes_nm[found[detection, 0].astype(int)]
    is_near = gap_nm <= MATCH_RADIUS_NM
    return detection[is_near], mark[is_near], gap_nm[is_near]
