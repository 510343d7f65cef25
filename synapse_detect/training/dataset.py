"""The marked tissue, read once and shared by every fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.coordinates import corner_nm_to_px
from synapse_detect.geometry.frames import Frames
from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.geometry.row_neighbours import Nearest
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.model import Backbone
from synapse_detect.stages.chain import Stages
from synapse_detect.stages.layers import Scene
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Blocks stacked into one scene.

    A *local* point counts from the corner of a block, and its first column is the block's index. A *global*
    one counts from the corner of its image, and its first column numbers the layers of all images in turn.
    For whole synapses it counts them in nanometres.
    """

    images: Sequence[Image]
    settings: Settings
    stages: Stages
    backbone: Backbone | None
    given: Marks
    blocks: list[Block]
    frames: Frames
    scene: Scene
    keypoints: Tensor
    layers: Tensor
    """(blocks,) global layer numbers."""
    layer_steps: Tensor
    """(blocks,) as `select` takes them."""
    marks: Tensor
    """(s, 3) local, where the user clicked."""
    mark_ids: np.ndarray
    """(s,) their ids in `given`."""
    rejected: Tensor
    """(r, 3) local points that the user says are not synapses."""
    regions: Tensor
    """(n, 5) global layer, y0, x0, y1, x1."""
    weights: np.ndarray
    """(blocks,) how many blocks each stands for. Above 1 where those without marks are a sample."""

    def to_global(self, points: Tensor) -> Tensor:
        return torch.column_stack([self.layers[points[:, 0].long()], self.frames.in_image_nm(points)])

    def nearest(self, global_queries: Tensor, global_points: Tensor, radius_nm: float) -> Nearest:
        return nearest_within(global_queries, global_points, radius_nm, self.settings.is_whole)

    @property
    def match_radius_nm(self) -> float:
        return WHOLE_MATCH_RADIUS_NM if self.settings.is_whole else MATCH_RADIUS_NM

    def steps_of(self, points: Tensor) -> Tensor:
        return self.layer_steps[points[:, 0].long()]

    def in_regions(self, global_points: Tensor) -> Tensor:
        """(m,) bool. Each point tries only the boxes of its own layer."""
        inside = torch.zeros_like(global_points[:, 0], dtype=torch.bool)
        levels, order = self.regions[:, 0].sort(stable=True)
        first, stop = (
            torch.searchsorted(levels, global_points[:, 0].contiguous(), right=end) for end in (False, True)
        )
        place = global_points[:, 1:]
        for turn in range(int((stop - first).max()) if len(place) else 0):
            boxes = self.regions[order[(first + turn).clamp(max=len(order) - 1)]]
            inside |= ((place >= boxes[:, 1:3]) & (place < boxes[:, 3:])).all(1) & (first + turn < stop)
        return inside

    def images_left_out(self) -> list[str]:
        if self.settings.is_whole:  # One layer may stand for the files beside it.
            numbers = {block.image for block in self.blocks}
            read = {name for number in numbers for name in self.images[number].volume_names}
        else:
            read = {self.images[block.image].locate(block.z)[0] for block in self.blocks}
        return [name for image in self.images for name in image.volume_names if name not in read]

    def locate(self, points: Tensor) -> pd.DataFrame:
        """(m, 3) local -> the columns image, z, y and x: a file's name, and pixels in that file."""
        blocks = [self.blocks[number] for number in points[:, 0].long().tolist()]
        files = pd.DataFrame(
            [self.images[block.image].locate(block.z) for block in blocks], columns=["image", "z"]
        )
        sizes_nm = points.new_tensor([self.images[block.image].pixel_size_nm for block in blocks])
        y, x = corner_nm_to_px(self.frames.in_image_nm(points), sizes_nm[:, None]).cpu().double().numpy().T
        corners = np.array([self.images[block.image].corner for block in blocks]).reshape(-1, 3)
        return files.assign(y=y + corners[:, 1], x=x + corners[:, 2])
