"""Bring a model's neighbour index up to date with the user's notes, without retraining."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from synapse_detect.detection.scenes import read_scene
from synapse_detect.detector import Detector
from synapse_detect.geometry.blocks import Block, home_block
from synapse_detect.geometry.coordinates import px_to_corner_nm
from synapse_detect.io.images import Image
from synapse_detect.model import Origin
from synapse_detect.review.history import Notes
from synapse_detect.review.places import Place, by_name, by_number, nearest

SAME_POINT_NM = 10.0
SAME_POINT_PX = 2.0


def comes_from(origins: pd.DataFrame, origin: Origin) -> np.ndarray:
    """Which examples stem from `origin`. A mark gives several."""
    is_alike = (origins[["image", "z", "is_synapse"]] == [origin.image, origin.z, origin.is_synapse]).all(
        axis=1
    )
    return (
        is_alike & (np.hypot(origins["y"] - origin.y, origins["x"] - origin.x) < SAME_POINT_PX)
    ).to_numpy()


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
        new, reach_nm = [], model.settings.label.synapse_within_nm
        is_ours, is_synapse = (known["image"] >= 0).to_numpy(), known["is_synapse"].to_numpy()
        for said, is_same in ((notes.marks.synapses, is_synapse), (notes.marks.background, ~is_synapse)):
            new.append(
                said[~nearest(self.images, said, known[is_ours & is_same & keep], SAME_POINT_NM).is_found]
            )
            others = is_ours & ~is_same
            keep[others] &= ~nearest(self.images, known[others], new[-1], reach_nm).is_found
        for members in (is_synapse, ~is_synapse):
            keep[members] |= not keep[members].any()  # A score needs both classes.
        added = pd.concat(new)[list(Origin._fields)].sort_values(list(Place._fields))
        embedded = self.describe([Place.of(row) for row in added.itertuples()])
        return replace(self.trained, model=model.with_examples(keep, by_name(self.images, added), embedded))

    def describe(self, places: Sequence[Place]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The vectors and the picture that each place has as an example."""
        missing = defaultdict(list)
        for place in places:
            if place not in self._described:
                missing[home_block(self.images, place, self.trained.settings.blocks)].append(place)
        for block, members in missing.items():
            self._described.update(
                zip(members, zip(*self._describe(block, members), strict=True), strict=True)
            )
        return [self._described[place] for place in places]

    @torch.no_grad()
    def _describe(self, block: Block, places: list[Place]) -> tuple[torch.Tensor, torch.Tensor]:
        model, size_nm = self.trained.model, self.images[block.image].pixel_size_nm
        scene = read_scene(self.images, block, model.settings, model.stages, model.device)
        in_block_px = np.array(places)[:, 2:] - (block.rows.start, block.columns.start)
        clicks = torch.tensor(np.pad(px_to_corner_nm(in_block_px, size_nm), ((0, 0), (1, 0)))).float()
        return model.embed_clicks(scene, clicks.to(model.device), model.funnel(scene).candidates)
