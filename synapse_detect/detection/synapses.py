"""From a stream of selected layers to profiles and the synapses that they belong to.

Synapses are linked from a model's profiles, or profiles are cut from its whole synapses.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from synapse_detect.detection.candidates import (
    CANDIDATE,
    MEASURED_FIELDS,
    OUTLINE_STEP_NM,
    accepted,
)
from synapse_detect.detection.linking import PROFILE, SYNAPSE, describe_synapses, link_profiles, link_reach
from synapse_detect.detection.measurements import (
    outlines_nm,
    vote_on_partners,
    vote_on_types,
)
from synapse_detect.detection.profiles import (
    MOST_BELOW_NM,
    ScoredLayer,
    table_px,
)
from synapse_detect.detection.sizes import cut_sheets, linked_areas_um2
from synapse_detect.geometry.blocks import is_volume
from synapse_detect.geometry.coordinates import px_to_table_nm, table_nm_to_px
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.stages.ribbons import VERTICES

# Linking many small layers at once saves the fixed cost of each call.
PROFILES_PER_LINKING = 20_000
NO_SYNAPSES = np.empty(0, SYNAPSE)


class Found(NamedTuple):
    layer: ScoredLayer
    profiles: np.ndarray
    """Records of type `CANDIDATE`: those that the layer lists, the best first."""
    synapses: np.ndarray
    """Records of type `SYNAPSE`. Each comes once, with one of its stack's layers."""


def find_synapses(
    model: Model,
    images: Sequence[Image],
    layers: Iterable[ScoredLayer],
    threshold: float,
    counted_threshold: float,
) -> Iterator[Found]:
    """What scores `threshold` or more. Listing scores below `counted_threshold` changes nothing above it."""
    ids = itertools.count(1)
    for index, own in itertools.groupby(layers, lambda layer: layer.image):
        if model.settings.is_whole:
            yield from _cut(images[index], own, threshold, ids)
        elif is_volume(images[index]):
            yield from _linked(model, images[index], own, threshold, counted_threshold)
        else:
            yield from (Found(layer, accepted(layer.candidates, threshold), NO_SYNAPSES) for layer in own)


def _linked(
    model: Model, image: Image, layers: Iterable[ScoredLayer], threshold: float, counted_threshold: float
) -> Iterator[Found]:
    """A layer is held until all of its synapses have ended. Open profiles have no `synapse` yet."""
    held: deque[Found] = deque()
    new_rows = 0
    for layer in layers:
        held.append(Found(layer, accepted(layer.candidates, threshold), NO_SYNAPSES))
        new_rows += len(held[-1].profiles) + 1
        is_last = layer.z == image.shape[0] - 1
        if new_rows >= PROFILES_PER_LINKING or is_last:
            _link(model, image, held, counted_threshold, math.inf if is_last else layer.z + 1)
            new_rows = 0
            while held and held[0].profiles["synapse"].all():
                yield held.popleft()


def _link(
    model: Model, image: Image, held: deque[Found], counted_threshold: float, next_layer: float
) -> None:
    """Settle the synapses that no profile from `next_layer` on can join. Each has its first profile's id."""
    thickness_nm = image.section_thickness_nm or math.nan
    counts = [len(found.profiles) for found in held]
    profiles = np.concatenate([found.profiles for found in held])
    table = _profile_table(image, profiles, np.repeat([found.layer.z for found in held], counts))
    ended = []
    # Low scores are linked only with each other.
    for is_kind in (table["score"] >= counted_threshold, table["score"] < counted_threshold):
        rows = np.flatnonzero(is_kind & (profiles["synapse"] == 0))
        owners = link_profiles(table[rows], thickness_nm, outlines_nm(profiles[rows]))
        synapses = describe_synapses(table[rows], owners, thickness_nm)
        _measure_linked(model, image, profiles[rows], table[rows], owners, synapses)
        has_ended = synapses["last_layer"] + link_reach(thickness_nm) < next_layer
        for name in ("type_example", "type_probability"):
            profiles[name][rows] = np.where(has_ended[owners], synapses[name][owners], profiles[name][rows])
        profiles["synapse"][rows] = (synapses["id"] * has_ended)[owners]
        ended.append(_in_area(image, synapses[has_ended]))
    for number, part in enumerate(np.split(profiles, np.cumsum(counts)[:-1])):
        held[number].profiles[:] = part
    held[0] = held[0]._replace(synapses=np.concatenate([held[0].synapses, *ended]))


def _measure_linked(
    model: Model,
    image: Image,
    profiles: np.ndarray,
    table: np.ndarray,
    owners: np.ndarray,
    synapses: np.ndarray,
) -> None:
    thickness_nm = image.section_thickness_nm or math.nan
    in_image_nm = profiles["corner_nm"][:, None].astype(float) + outlines_nm(profiles)
    synapses["area_um2"] = linked_areas_um2(in_image_nm, owners, thickness_nm)
    is_cut = table["is_cut"] | np.isin(table["layer"], (0, image.shape[0] - 1))
    synapses["is_cut"] = np.bincount(owners, is_cut, len(synapses)) > 0
    vote_on_types(model, table, owners, synapses)
    vote_on_partners(table, owners, synapses, thickness_nm)


def _in_area(image: Image, synapses: np.ndarray) -> np.ndarray:
    """Those whose centre `--within` holds in any of their layers."""
    if image.area is None:
        return synapses
    owners, layers = _each_layer(synapses["first_layer"], synapses["last_layer"])
    centres_px = table_nm_to_px(np.column_stack([synapses["y_nm"], synapses["x_nm"]]), image.pixel_size_nm)
    are_within = image.area.are_within(layers, centres_px.round(1)[owners])
    return synapses[np.bincount(owners, are_within, len(synapses)) > 0]


def _each_layer(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The synapse and the layer, for each layer of each synapse."""
    owners = np.arange(len(first)).repeat(last - first + 1)
    return owners, first[owners] + np.arange(len(owners)) - owners.searchsorted(owners)


def _profile_table(image: Image, profiles: np.ndarray, layers: np.ndarray) -> np.ndarray:
    table = np.empty(len(profiles), PROFILE)
    px = table_px(profiles["corner_nm"], image.pixel_size_nm, np.array(image.shape[1:]))
    table["y_nm"], table["x_nm"] = px_to_table_nm(px, image.pixel_size_nm).round(1).T
    table["layer"], table["score"] = layers, profiles["final_score"]
    for name in ("id", "resembles", *(field[0] for field in MEASURED_FIELDS)):
        table[name] = profiles[name]
    return table


def _cut(
    image: Image, layers: Iterable[ScoredLayer], threshold: float, ids: Iterator[int]
) -> Iterator[Found]:
    """A layer is held until no later synapse can reach into it."""
    thickness_nm = image.section_thickness_nm or math.nan
    reach = math.ceil((np.iinfo(np.int8).max * OUTLINE_STEP_NM + MOST_BELOW_NM) / thickness_nm)
    held: deque[Found] = deque()
    pieces: dict[int, list[np.ndarray]] = {}
    for layer in layers:
        profiles, z, synapses = _profiles_of(image, layer, ids, threshold)
        for at in np.unique(z).tolist():
            pieces.setdefault(at, []).append(profiles[z == at])
        held.append(Found(layer, profiles[:0], synapses))
        while held and (held[0].layer.z + reach <= layer.z or layer.z == image.shape[0] - 1):
            done = held.popleft()
            own = np.concatenate([np.empty(0, CANDIDATE), *pieces.pop(done.layer.z, [])])
            yield done._replace(profiles=accepted(own, threshold) if done.layer.tissue_um2 else own[:0])


def _profiles_of(
    image: Image, layer: ScoredLayer, ids: Iterator[int], threshold: float
) -> tuple[np.ndarray, ...]:
    """The listed synapses whose centre `layer` holds: their profiles, the layers of those, and themselves."""
    thickness_nm = image.section_thickness_nm or math.nan
    wholes = accepted(layer.candidates[~layer.candidates["is_outside"]], 0)
    centres, rings_nm = layer.z + wholes["below_nm"] / thickness_nm, wholes["outline"] * OUTLINE_STEP_NM
    depths = centres[:, None] + rings_nm[..., 0] / thickness_nm
    first, last = (
        end.clip(0, image.shape[0] - 1).astype(int)
        for end in (
            np.minimum(np.ceil(depths.min(1)), centres.round()),
            np.maximum(np.floor(depths.max(1)), centres.round()),
        )
    )
    owners, z = _each_layer(first, last)
    # Ids do not depend on the threshold. The best come first, so those that are listed lead.
    numbers, listed = np.fromiter(ids, int, len(z)), np.count_nonzero(wholes["final_score"] >= threshold)
    if not listed:
        return wholes[:0], z[:0], NO_SYNAPSES
    wholes, centres, z, owners = (
        wholes[:listed],
        centres[:listed],
        z[owners < listed],
        owners[owners < listed],
    )
    profiles, below_nm = wholes[owners], (z - centres[owners]) * thickness_nm
    cut_nm = cut_sheets(rings_nm[owners], below_nm, thickness_nm)
    moved_nm = np.column_stack([below_nm, cut_nm[:, [VERTICES // 4, -VERTICES // 4]].mean(1)])
    profiles["id"], profiles["corner_nm"] = numbers[: len(z)], profiles["corner_nm"] + moved_nm[:, 1:]
    profiles["outline"][..., 0] = 0
    profiles["outline"][..., 1:] = (
        ((cut_nm - moved_nm[:, None, 1:]) / OUTLINE_STEP_NM).round().clip(-127, 127)
    )
    profiles["partners_nm"] -= moved_nm[:, None] * profiles["partners_nm"].any((1, 2))[:, None, None]
    synapses = describe_synapses(_profile_table(image, profiles, z), owners, thickness_nm)
    profiles["synapse"] = synapses["id"][owners]
    at_centres = _profile_table(image, wholes, first[:listed])
    for name in ("y_nm", "x_nm", *(field[0] for field in MEASURED_FIELDS)):
        synapses[name] = at_centres[name]
    synapses["layer"], synapses["area_um2"] = centres, wholes["area_um2"]
    return profiles, z, synapses
