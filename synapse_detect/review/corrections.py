"""Bring a model's neighbour index up to date with the user's notes, without retraining."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from synapse_detect.detector import Detector
from synapse_detect.geometry.blocks import Block, home_block
from synapse_detect.io.images import Image
from synapse_detect.model.core import Examples, Model, pictures
from synapse_detect.review.area import read_scene
from synapse_detect.review.history import Notes, Origin
from synapse_detect.review.places import Place, by_name, by_number, nearest
from synapse_detect.stages.chain import converge_marks
from synapse_detect.stages.label import nearest_within

SAME_POINT_NM = 10.0
SAME_POINT_PX = 2.0
CANDIDATE_REACH_NM = 500.0


def origins_table(model: Model) -> pd.DataFrame:
    """One row for each example, with the fields of `Origin`."""
    number, z, y, x = model.examples.origins.cpu().double().numpy().T
    columns = (np.array(model.image_names)[number.astype(int)], z.astype(int), y.round(1), x.round(1))
    return pd.DataFrame(
        dict(zip(Origin._fields, (*columns, model.examples.is_synapse.cpu().numpy()), strict=True))
    )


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
        self._origins = origins_table(trained.model)
        self._described: dict[Place, tuple[torch.Tensor, torch.Tensor]] = {}

    def corrected(self, notes: Notes) -> Detector:
        """With an example for each new point, and without the examples that are removed or contradicted."""
        model, points = self.trained.model, notes.marks.points
        known = by_number(self.images, self._origins)
        keep = np.ones(len(known), bool)
        for origin in notes.removed:
            keep &= ~comes_from(self._origins, origin)
        is_new = np.zeros(len(points), bool)
        reach_nm = self.trained.settings.label.synapse_within_nm
        for label in (True, False):
            is_said, is_ours = (points["is_synapse"] == label).to_numpy(), (known["image"] >= 0).to_numpy()
            is_same = (known["is_synapse"] == label).to_numpy()
            same = known[is_ours & is_same & keep]
            is_new[is_said] = nearest(self.images, points[is_said], same, SAME_POINT_NM) < 0
            others = is_ours & ~is_same
            keep[others] &= nearest(self.images, known[others], points[is_said & is_new], reach_nm) < 0
        for _, members in known.groupby("is_synapse").indices.items():
            keep[members] |= not keep[members].any()  # A score needs both classes.

        examples = model.examples.take(torch.from_numpy(keep).to(self.trained.device))
        names = model.image_names
        if is_new.any():
            new = by_name(self.images, points[is_new])
            names = tuple(dict.fromkeys([*names, *new["image"]]))
            origins = new.assign(image=new["image"].map(names.index))[list(Place._fields)]
            vectors, patches = self.describe([Place.of(row) for row in points[is_new].itertuples()])
            labels = examples.is_synapse.new_tensor(new["is_synapse"].tolist())
            added = Examples(vectors, labels, patches, examples.origins.new_tensor(origins.to_numpy(float)))
            examples = Examples(*map(torch.cat, zip(examples, added, strict=True)))
        return replace(self.trained, model=replace(model, examples=examples, image_names=names))

    def describe(self, places: Sequence[Place]) -> tuple[torch.Tensor, torch.Tensor]:
        """The vectors and the pictures that `places` have as examples."""
        missing = defaultdict(list)
        for place in places:
            if place not in self._described:
                missing[home_block(self.images, place, self.trained.settings.blocks)].append(place)
        for block, members in missing.items():
            self._described.update(
                zip(members, zip(*self._describe(block, members), strict=True), strict=True)
            )
        vectors, patches = zip(*(self._described[place] for place in places), strict=True)
        return torch.stack(vectors), torch.stack(patches)

    @torch.no_grad()
    def _describe(self, block: Block, places: list[Place]) -> tuple[torch.Tensor, torch.Tensor]:
        describer = self.trained.model.describer
        scene, frames = read_scene(self.trained, self.images, block)
        clicks = frames.origins.new_tensor([(0, place.y + 0.5, place.x + 0.5) for place in places])
        clicks[:, 1:] = clicks[:, 1:] * self.images[block.image].pixel_size_nm - frames.origins
        points = converge_marks(scene, clicks, describer.settings, describer.stages)
        # A detection lies a little off its candidate, and it is the candidate that the user has judged.
        candidates = self.trained.model.funnel(scene).candidates
        is_near = nearest_within(candidates, clicks, CANDIDATE_REACH_NM)[0] >= 0
        passed = self.trained.model.screen(scene, candidates[is_near])
        own = nearest_within(clicks, passed.centres, SAME_POINT_NM)[0]
        points[own >= 0] = passed.points[own[own >= 0]]
        sites = describer.look(scene, points)
        vectors = describer.example_vectors(scene, sites, describer.features(scene, sites))
        return vectors, pictures(scene, sites.points)
