"""Fit the measurer to whatever the marks say beyond their place."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.errors import some_of
from synapse_detect.geometry import polygons
from synapse_detect.model.measurer import Measurer, batches, clefts_at, side_features
from synapse_detect.model.projection import logistic_regression
from synapse_detect.model.resnet import Trunk
from synapse_detect.model.synapse_types import Types, type_features
from synapse_detect.stages import sheets
from synapse_detect.stages.clefts import ACROSS_NM, ALONG_NM, SIDE_PX, Clefts, Ridges, span
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.ribbons import Tracing, trace

MIN_MARKS, TYPES_NAMED = 5, 10
MOST_PER_TYPE, MOST_OUTLINES, MOST_CORES = 500, 100, 200
# A default counts for as much as this many of the user's outlines.
PRIOR_OUTLINES = 3
TRACING_STEPS, TRACING_RATE, TRACING_PENALTY, ENDS_WEIGHT = 60, 0.08, 0.03, 0.3
# How far each field of `Tracing` may be expected to move.
TRACING_SPREAD = (0.3, 0.5, 0.6, 0.3, 0.3, 0.5, 10.0, 20.0)
# Loose rings around synapses, and dabs on them, are marks and no outlines.
LEAST_DICE, LENGTH_RATIOS = 0.45, (0.6, 1.7)
SIDE_REGULARISATION, LEAST_CROSSING = 1.0, 0.3


class Details(NamedTuple):
    """A row for each mark. Offsets are in nanometres from it."""

    points: Tensor
    types: pd.Series
    """NaN where there is none."""
    outlines_nm: pd.Series
    """(n, 2) y and x, or NaN."""
    to_pre_nm: np.ndarray
    """(m, 3) z, y and x from the postsynaptic point to the presynaptic, or NaN."""
    folds: Tensor
    """Marks of one synapse share a fold."""


def fit_measurer(
    scene: Scene,
    details: Details,
    are_whole: bool,
    trunk: Trunk | None,
    locate: Callable[[Tensor], pd.DataFrame],
) -> tuple[Measurer, list[str]]:
    """The measurer, and a line on each thing that the marks could not teach."""
    places = scene.in_depth.to_places(details.points) if are_whole else details.points
    measurer, notes = Measurer(), []

    def clefts_of(rows: np.ndarray) -> list[Clefts]:
        own = places[rows.tolist()]
        return [
            clefts_at(scene, own[batch], are_whole)
            for batch in batches(torch.arange(len(own), device=own.device), are_whole)
        ]

    if are_whole:
        cores = [
            sheets.core_profiles(part.ridges())
            for part in clefts_of(_spread(np.arange(len(places)), MOST_CORES))
        ]
        measurer = replace(measurer, usual_core=torch.cat(cores).mean(0))

    if len(drawn := _spread(np.flatnonzero(details.outlines_nm.notna()), MOST_OUTLINES)):
        clefts = clefts_at(scene, places[drawn.tolist()], are_whole)
        taught = (_with_radius_scale if are_whole else _with_tracing)(
            measurer, clefts, details.outlines_nm.iloc[drawn]
        )
        measurer = taught or measurer
        notes += (
            []
            if taught
            else ["The drawn outlines do not follow the dense stain, so they served only as marks."]
        )

    if len(directed := np.flatnonzero(~np.isnan(details.to_pre_nm[:, 0]))):
        sides, count = _sides(clefts_of(directed), places.new_tensor(details.to_pre_nm[directed]))
        measurer = replace(measurer, sides=sides)
        if sides is None:
            notes.append(
                f"Partners need {MIN_MARKS} marks with a direction across the cleft; there are {count}."
            )

    counts = details.types.value_counts().sort_index()
    if len(counts) > 1 and len(rare := counts[counts < MIN_MARKS]):
        wanted = [f"{name} ({MIN_MARKS - count} more)" for name, count in rare.items()]
        notes.append(f"A type needs {MIN_MARKS} marks. Not learned: {some_of(wanted, TYPES_NAMED)}.")
    if len(names := counts.index[counts >= MIN_MARKS]) > 1:
        rows = np.concatenate(
            [_spread(np.flatnonzero(details.types == name), MOST_PER_TYPE) for name in names]
        )
        features = [
            type_features(measurer.facing_pre(part, part.ridges()), trunk) for part in clefts_of(rows)
        ]
        examples = (
            locate(details.points[rows.tolist()]).round(1).assign(type=details.types.iloc[rows].to_numpy())
        )
        measurer = replace(
            measurer, types=Types.fit(examples, torch.cat(features), details.folds[rows.tolist()])
        )
    elif len(names) == 1:
        notes.append(f"Only the type {names[0]} has {MIN_MARKS} marks, so no types are given; mark a second.")
    return measurer, notes


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).round().astype(int)]


def _sides(parts: list[Clefts], to_pre_nm: Tensor) -> tuple[Tensor | None, int]:
    """The weights, and how many marks teach them. A direction along the cleft tells nothing."""
    features = torch.cat([side_features(part.centred(part.ridges())) for part in parts])
    crossing = torch.cosine_similarity(torch.cat([part.normals for part in parts]), to_pre_nm)
    facing = (features * crossing.sign()[:, None])[crossing.abs() >= LEAST_CROSSING]
    if len(facing) < MIN_MARKS:
        return None, len(facing)
    is_pre = torch.arange(2 * len(facing), device=facing.device) < len(facing)
    return logistic_regression(torch.cat([facing, -facing]), is_pre, SIDE_REGULARISATION)[:-1], len(facing)


def _with_radius_scale(measurer: Measurer, clefts: Clefts, outlines_nm: pd.Series) -> Measurer | None:
    """A whole synapse's outline in the layer of its mark is about as long as its level cut."""
    widths_nm = sheets.radii_nm(clefts.ridges(), measurer.usual_core)[..., 0].sum(1).cpu().numpy()
    ratio = float(np.median(outlines_nm.map(polygons.drawn_length) / widths_nm))
    if not LENGTH_RATIOS[0] <= ratio <= LENGTH_RATIOS[1]:
        return None
    return replace(measurer, radius_scale=ratio ** (len(widths_nm) / (len(widths_nm) + PRIOR_OUTLINES)))


def _with_tracing(measurer: Measurer, clefts: Clefts, outlines_nm: pd.Series) -> Measurer | None:
    """Move the tracing's few numbers downhill. Areas teach sides and ends, and lines only the ends."""
    axes = torch.stack([clefts.normals, clefts.alongs[:, 0]], 2)[:, 1:].cpu().numpy()
    in_cuts_nm = [outline @ own for outline, own in zip(outlines_nm, axes, strict=True)]
    masks = [
        polygons.filled(part / (ACROSS_NM, ALONG_NM) + SIDE_PX // 2, (SIDE_PX,) * 2) for part in in_cuts_nm
    ]
    tensor, ridges = clefts.places.new_tensor, clefts.ridges()
    drawn = _Drawn(
        tensor(np.array(masks)),
        tensor([not polygons.is_line(part) for part in in_cuts_nm]),
        tensor([(part[:, 1].min(), part[:, 1].max()) for part in in_cuts_nm]),
    )
    dice, _, ratio = _agreement(ridges, Tracing(), drawn)
    if (
        not LENGTH_RATIOS[0] <= ratio.median() <= LENGTH_RATIOS[1]
        or dice[drawn.is_area > 0].median() < LEAST_DICE
    ):
        return None

    usual, spread, moves = tensor(Tracing()), tensor(TRACING_SPREAD), tensor([0.0] * len(TRACING_SPREAD))
    optimiser = torch.optim.Adam([moves.requires_grad_()])
    for step in range(TRACING_STEPS):
        optimiser.param_groups[0]["lr"] = TRACING_RATE * (1 - step / TRACING_STEPS)
        dice, ends_error, _ = _agreement(ridges, Tracing(*(usual + spread * moves)), drawn)
        misfit = (ENDS_WEIGHT * ends_error - dice * drawn.is_area).sum()
        ((misfit + PRIOR_OUTLINES * TRACING_PENALTY * moves.square().sum()) / len(dice)).backward()
        optimiser.step()
        optimiser.zero_grad()
    return replace(
        measurer, tracing=Tracing(*(round(value, 3) for value in (usual + spread * moves).tolist()))
    )


class _Drawn(NamedTuple):
    masks: Tensor
    is_area: Tensor
    ends_nm: Tensor


def _agreement(ridges: Ridges, tracing: Tracing, drawn: _Drawn) -> tuple[Tensor, Tensor, Tensor]:
    """(m,) each: a soft Dice, the ends' error as a share of the length, and drawn over traced length."""
    ribbons, device = trace(ridges, tracing), drawn.masks.device
    along_nm = span(device, SIDE_PX, ALONG_NM).expand(len(drawn.masks), -1)
    middle_nm, half_width_nm = (part[:, None] for part in ribbons.edges_nm(along_nm))
    inside_nm = (along_nm - ribbons.ends_nm[:, :1]).minimum(ribbons.ends_nm[:, 1:] - along_nm)
    masks = ((half_width_nm - (span(device, SIDE_PX, ACROSS_NM)[:, None] - middle_nm).abs()) / 2.5).sigmoid()
    masks = masks * (inside_nm[:, None] / 5).sigmoid()
    dice = 2 * (masks * drawn.masks).sum((1, 2)) / (masks + drawn.masks).sum((1, 2))
    length_nm = drawn.ends_nm.diff()[:, 0].clamp(min=2 * ALONG_NM)
    ends_error = ((ribbons.ends_nm - drawn.ends_nm).abs().sum(1) / length_nm).tanh()
    return dice, ends_error, length_nm / ribbons.ends_nm.diff()[:, 0]
