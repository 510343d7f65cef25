"""Bring a model's neighbour index up to date with the user's notes, without retraining."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from synapse_detect.detection.scenes import read_around
from synapse_detect.detector import Detector
from synapse_detect.geometry.blocks import home_block
from synapse_detect.geometry.coordinates import px_to_corner_nm
from synapse_detect.io.images import Image
from synapse_detect.io.marks.records import by_name
from synapse_detect.model import Origin
from synapse_detect.review.history import Notes
from synapse_detect.review.places import Place, by_number, nearest
from synapse_detect.training.removed import comes_from

SAME_POINT_NM = 10.0


class Corrector:
    """A corrected model depends only on the trained one and the notes, so undo and resume are exact."""

    def __init__(self, trained: Detector, images: Sequence[Image]) -> None:
        self.trained, self.images = trained, images
        self._described: dict[Place, tuple[torch.Tensor, torch.Tensor]] = {}

    def corrected(self, notes: Notes) -> Detector:
        """With an example for each new point, and without the examples that are removed or contradicted."""
        model = self.trained.model
        known = by_number(self.images, model.origins)
        keep = np.ones(len(known), bool)
        for origin in notes.removed:
            keep &= ~comes_from(model.origins, origin)
        is_whole = model.settings.is_whole
        new, reach_nm = [], (model.settings.whole if is_whole else model.settings.label).synapse_within_nm
        is_ours, is_synapse = (known["image"] >= 0).to_numpy(), known["is_synapse"].to_numpy()
        for said, is_same in ((notes.marks.synapses, is_synapse), (notes.marks.background, ~is_synapse)):
            same, others = is_ours & is_same & keep, is_ours & ~is_same
            new.append(said[~nearest(self.images, said, known[same], SAME_POINT_NM, is_whole).is_found])
            keep[others] &= ~nearest(self.images, known[others], new[-1], reach_nm, is_whole).is_found
        for members in (is_synapse, ~is_synapse):
            keep[members] |= not keep[members].any()  # A score needs both classes.
        added = pd.concat(new)[list(Origin._fields)].sort_values(list(Place._fields))
        embedded = self.describe([Place.of(row) for row in added.itertuples()])
        return replace(self.trained, model=model.with_examples(keep, by_name(self.images, added), embedded))

    @torch.no_grad()
    def describe(self, places: Sequence[Place]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The vectors and the picture that each place has as an example."""
        model, missing = self.trained.model, defaultdict(list)
        for place in places:
            if place not in self._described:
                missing[home_block(self.images, place, model.settings.grid)].append(place)
        for scene, layers in read_around(
            self.images, list(missing), model.settings, model.stages, model.device
        ):
            members, clicks_nm = [], []
            for block, layer in layers.items():
                in_block_px = np.array(missing[block])[:, 2:] - (block.rows.start, block.columns.start)
                in_block_nm = px_to_corner_nm(in_block_px, self.images[block.image].pixel_size_nm)
                members += missing[block]
                clicks_nm.append(np.pad(in_block_nm, ((0, 0), (1, 0)), constant_values=layer))
            clicks = torch.tensor(np.concatenate(clicks_nm)).float().to(model.device)
            vectors, pictures = model.embed_clicks(scene, clicks, model.funnel(scene).candidates)
            self._described.update(zip(members, zip(vectors, pictures, strict=True), strict=True))
        return [self._described[place] for place in places]
