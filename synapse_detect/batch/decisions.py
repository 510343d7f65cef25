"""Let a proofreader's marks overrule the scores, before anything is linked or counted."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from synapse_detect.batch.marked_details import take_details
from synapse_detect.config import Settings
from synapse_detect.detection.candidates import CANDIDATE
from synapse_detect.detection.profiles import ScoredLayer
from synapse_detect.geometry.coordinates import px_to_corner_nm
from synapse_detect.geometry.row_neighbours import nearest_row, row_pairs
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks, read_marks
from synapse_detect.io.options import MarkOptions
from synapse_detect.model import Model
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM, claim

LAYERS_APART_NM = 1e6


def decided(
    read_layers: Callable[[], Iterator[ScoredLayer]],
    images: Sequence[Image],
    marks: Marks,
    model: Model,
) -> Iterator[ScoredLayer]:
    """Each synapse mark is one detection with a score of 1, and a background mark leaves none beside it.

    A mark takes over the best candidate in reach, for its measurements, or else becomes one. Its own
    details replace those.
    """
    settings, is_whole = model.settings, model.settings.is_whole
    reach_nm = WHOLE_MATCH_RADIUS_NM if is_whole else MATCH_RADIUS_NM
    same_nm = (settings.whole if is_whole else settings.label).synapse_within_nm
    steps_nm = np.array([(is_whole and image.section_thickness_nm) or LAYERS_APART_NM for image in images])
    sizes_nm = np.array([image.pixel_size_nm for image in images])
    synapses, background = (
        np.column_stack([image, table["z"] * steps_nm[image], px_to_corner_nm(yx, sizes_nm[image, None])])
        for table in (marks.synapses, marks.background)
        for image, yx in [(table["image"].to_numpy(), table[["y", "x"]].to_numpy())]
    )
    near, last_id = [np.empty((0, 6))], 0
    for layer in read_layers():
        found = layer.candidates[~layer.candidates["is_suppressed"]]
        depths_nm = layer.z * steps_nm[layer.image] + found["below_nm"].astype(float)
        places = np.column_stack([np.full(len(found), layer.image), depths_nm, found["corner_nm"]])
        is_near = nearest_row(places, synapses, reach_nm, 3).is_found
        is_near |= nearest_row(places, background, same_nm, 3).is_found
        near.append(np.column_stack([places, found["final_score"], found["id"]])[is_near])
        last_id += len(layer.candidates)
    places, scores, ids = np.split(np.concatenate(near), [4, 5], axis=1)
    candidate, mark, gap_nm = row_pairs(places, synapses, reach_nm, 3)
    claimed = claim(candidate, mark, gap_nm, scores[:, 0])
    new, taken = defaultdict(list), dict(zip(ids[claimed >= 0, 0], claimed[claimed >= 0], strict=True))
    for row in np.setdiff1d(np.arange(len(synapses)), claimed):
        new[tuple(marks.synapses[["image", "z"]].iloc[row])].append(row)
    for layer in read_layers():
        rows, area = new[layer.image, layer.z], images[layer.image].area
        candidates, added = layer.candidates.copy(), np.zeros(len(rows), CANDIDATE)
        candidates["is_suppressed"] |= np.isin(candidates["id"], ids[claimed < 0])
        candidates["final_score"][np.isin(candidates["id"], ids[claimed >= 0])] = 1
        added["id"], added["corner_nm"] = last_id + 1 + np.array(rows), synapses[rows, 2:]
        added["score"], added["final_score"], added["resembles"] = 1, 1, -1
        if area is not None and rows:
            yx_px = marks.synapses[["y", "x"]].to_numpy()[rows]
            added["is_outside"] = ~area.are_within(np.full(len(rows), layer.z), yx_px)
        hits = np.flatnonzero(np.isin(candidates["id"], ids[claimed >= 0]))
        records = np.concatenate([candidates, added])
        own = marks.synapses.index[[*(taken[number] for number in candidates["id"][hits]), *rows]]
        for at, mark_id in zip([*hits, *range(len(candidates), len(records))], own, strict=True):
            if mark_id in marks.details.index:
                take_details(records[at], marks.details.loc[mark_id], layer.z, images[layer.image], model)
        yield layer._replace(candidates=records)


def read_decisions(source: Any, images: Sequence[Image], settings: Settings) -> tuple[Marks, str]:
    """The marks, and a checksum of them."""
    options = MarkOptions(marking=settings.marking)
    marks = source if isinstance(source, Marks) else read_marks(source, images, options)
    said = marks.points.to_csv(index=False) + (marks.details.to_json() if len(marks.details) else "")
    return marks, hashlib.sha256(said.encode()).hexdigest()[:32]
