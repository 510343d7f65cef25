"""Folds as boxes in y and x that run through all layers and files.

One synapse shows in several layers, and often in several files, so any other split would test on it what was
trained on it.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import EncoderSettings, FeatureSettings, Settings


class Box(NamedTuple):
    y0: float = -math.inf
    x0: float = -math.inf
    y1: float = math.inf
    x1: float = math.inf

    def holds(self, global_points: Tensor, margin_nm: float = 0.0) -> Tensor:
        """(m, 3) -> (m,) bool."""
        _, y, x = global_points.T
        in_rows = (y >= self.y0 - margin_nm) & (y < self.y1 + margin_nm)
        return in_rows & (x >= self.x0 - margin_nm) & (x < self.x1 + margin_nm)


def guard_nm(settings: Settings) -> float:
    """The band beside a held-out box that is not trained on: as wide as a patch, and as a mark's reach."""
    features, first_pass = settings.features, settings.first_pass
    patches: dict[str, FeatureSettings | EncoderSettings] = {
        "pretrained": features,
        "learned": features.encoder,
    }
    widths_nm = [settings.label.background_beyond_nm + settings.converge.max_mark_travel_nm]
    for patch in (patches.get(features.kind), first_pass.encoder if first_pass.enabled else None):
        widths_nm.append(patch.patch_px * patch.nm_per_px if patch else features.disk_nm)
    return max(widths_nm)


def clear_of(boxes: Iterable[Box], global_points: Tensor, margin_nm: float) -> Tensor:
    """(m, 3) -> (m,) bool: farther than `margin_nm` from every box."""
    clear = torch.ones_like(global_points[:, 0], dtype=torch.bool)
    for box in boxes:
        clear &= ~box.holds(global_points, margin_nm)
    return clear


def split(global_marks: Tensor, count: int, margin_nm: float, shuffle: int = 0) -> list[Box]:
    """`count` boxes that tile the plane and share the marks about equally, cut where few marks lie.

    A `shuffle` above 0 seeds another such split. Marks that lie on top of each other may give fewer boxes.
    """
    random = np.random.default_rng(shuffle)

    def cut(box: Box, places: np.ndarray, parts: int) -> list[Box]:
        first_parts = parts // 2 if not shuffle or parts == 1 else int(random.integers(1, parts))
        options = []
        for axis in (0, 1) if parts > 1 else ():
            ordered = np.sort(places[:, axis])
            distinct = np.unique(ordered)
            cuts = (distinct[1:] + distinct[:-1]) / 2
            before = np.searchsorted(ordered, cuts)
            guarded = np.searchsorted(ordered, cuts + margin_nm) - np.searchsorted(ordered, cuts - margin_nm)
            cost = np.abs(before - len(places) * first_parts / parts) + guarded / 2 - 1e-6 * np.diff(distinct)
            cost += len(places) * ((before < first_parts) | (len(places) - before < parts - first_parts))
            cost += random.uniform(0, 0.15 * len(places)) if shuffle else 0
            options += [(cost.min(), axis, float(cuts[cost.argmin()]))] if len(cuts) else []
        if not options:
            return [box]
        _, axis, at = min(options)
        low, high = (
            (box._replace(x1=at), box._replace(x0=at)) if axis else (box._replace(y1=at), box._replace(y0=at))
        )
        is_low = places[:, axis] < at
        return cut(low, places[is_low], first_parts) + cut(high, places[~is_low], parts - first_parts)

    return cut(Box(), global_marks[:, 1:].double().cpu().numpy(), count)
