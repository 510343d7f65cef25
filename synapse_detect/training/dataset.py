"""The marked tissue, read once and shared by every fit."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import Settings
from synapse_detect.detection.scenes import alike_groups, joined_scenes, read_scene, read_slab
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block, first_layers
from synapse_detect.geometry.coordinates import corner_nm_to_px, px_to_corner_nm
from synapse_detect.geometry.frames import Frames
from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.geometry.row_neighbours import Nearest
from synapse_detect.geometry.slabs import Slab, spacing_nm
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.model import Backbone
from synapse_detect.progress import Progress
from synapse_detect.stages.chain import Stages, find_keypoints
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.sections import continuous
from synapse_detect.stages.select import layer_step
from synapse_detect.stages.volume import STACK_GAP_NM
from synapse_detect.training.appearance import with_appearance
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM
from synapse_detect.training.sampling import plan_blocks, plan_slabs

# With more of the marks off the tissue, what was taken for resin or for text is how this tissue looks.
MOST_ASTRAY_SHARE, ALWAYS_ALLOWED_ASTRAY = 0.1, 2
# A user who skips half of the synapses still marks a third of them again in the next layer.
MIN_MARKS_TO_JUDGE_ALIGNMENT, CHANCE_CONTINUED = 20, 0.12
# Small scenes are joined in groups, since the allocator hands only large pieces back to the system.
GROUP_BYTES = 140e6
PACKED_ABOVE_NM2 = 7000e6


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


def read_training_set(
    images: Sequence[Image],
    marks: Marks,
    settings: Settings,
    stages: Stages,
    backbone: Backbone | None,
    device: torch.device,
    progress: Progress,
) -> TrainingSet:
    given, settings = settings, settings.changed({"marking": marks.marking})
    steps = [layer_step(image.section_thickness_nm, settings.select) for image in images]
    steps = [0] * len(images) if settings.is_whole else steps
    plan = (
        plan_slabs(images, marks, settings)
        if settings.is_whole
        else plan_blocks(images, marks, steps, settings)
    )
    blocks, homes = plan.blocks, plan.homes
    area_nm2 = sum(math.prod(block.shape) * images[block.image].pixel_size_nm ** 2 for block in blocks)
    packs = area_nm2 > PACKED_ABOVE_NM2 and stages.features is None  # Swapped features may read the pixels.

    def read(part: tuple[Block, ...] | Slab) -> tuple[Scene, Tensor]:
        if isinstance(part, Slab):
            scene = continuous(
                read_slab(images, part, settings, stages, device), spacing_nm(images[part.image])
            )
        else:
            scene = read_scene(images, part, settings, stages, device)
            scene = scene._replace(fine=scene.fine.packed()) if packs else scene
        return scene, find_keypoints(scene, settings, stages)

    settings = with_appearance(images, blocks, settings, stages, device)
    parts: Iterable[tuple[Block, ...] | Slab] = plan.slabs or alike_groups(images, blocks, settings, device)
    groups: list[Scene] = []
    scenes, keypoints, first = [], [], 0
    for scene, points in map_in_order(read, parts, device):
        scenes.append(scene)
        if sum(part.fine.pixels.nbytes for part in scenes) > GROUP_BYTES:
            groups.append(joined_scenes(scenes))
        keypoints.append(points + points.new_tensor([first, 0, 0]))
        first += len(scene.fine.pixels)
        progress("Reading marked tissue", first, len(blocks))
    groups += scenes
    del scene, scenes

    level = _levels(images, settings, max(steps))
    numbers = {block: number for number, block in enumerate(blocks)}
    local = {
        point.Index: (
            numbers[home],
            px_to_corner_nm(point.y - home.rows.start, images[home.image].pixel_size_nm),
            px_to_corner_nm(point.x - home.columns.start, images[home.image].pixel_size_nm),
        )
        for home, point in zip(homes, marks.points.itertuples(), strict=True)
        if home is not None
    }
    mark_ids, rejected_ids = (
        table.index[table.index.isin(local)] for table in (marks.synapses, marks.background)
    )
    regions = [
        (level(image, z), *(edge * images[image].pixel_size_nm for edge in box))
        for image, z, *box in marks.regions.itertuples(index=False)
    ]

    def tensor(rows: Sequence[object]) -> Tensor:
        return torch.tensor(rows, dtype=torch.float32, device=device)

    data = TrainingSet(
        images=images,
        settings=settings,
        stages=stages,
        backbone=backbone,
        given=marks,
        blocks=blocks,
        frames=plan.frames(images, device),
        scene=joined_scenes(groups),
        keypoints=torch.cat(keypoints),
        layers=tensor([level(block.image, block.z) for block in blocks]),
        layer_steps=tensor([steps[block.image] for block in blocks]),
        marks=tensor([local[id] for id in mark_ids]).view(-1, 3),
        mark_ids=mark_ids.to_numpy(),
        rejected=tensor([local[id] for id in rejected_ids]).view(-1, 3),
        regions=tensor(regions).view(-1, 5),
        weights=np.array(plan.weights),
    )
    on_tissue = data.scene.tissue.at(data.marks)
    if rules := _unsuited_rules(data, data.marks[~on_tissue]):
        names = " and ".join(f"tissue.{rule}" for rule in rules)
        warnings.warn(
            f"many marks lie on what looks like no tissue, so this model turns off {names}", stacklevel=1
        )
        return read_training_set(
            images, marks, given.changed({"tissue": rules}), stages, backbone, device, progress
        )
    data = replace(data, marks=data.marks[on_tissue], mark_ids=data.mark_ids[on_tissue.cpu().numpy()])
    if _marks_line_up(data):
        return data
    settings = settings.changed({"select": {"agreement_weight": 0}})
    return replace(data, settings=settings, layer_steps=torch.zeros_like(data.layer_steps))


def _levels(images: Sequence[Image], settings: Settings, gap: int) -> Callable[[int, int], float]:
    """From an image and a layer to the first column of a global point."""
    if not settings.is_whole:
        numbers = first_layers(images, gap)
        return lambda image, z: numbers[image] + z
    steps_nm = [image.section_thickness_nm or 0 for image in images]
    depths_nm = (
        image.shape[0] * step_nm + STACK_GAP_NM for image, step_nm in zip(images, steps_nm, strict=True)
    )
    starts_nm = [0, *itertools.accumulate(depths_nm)]
    return lambda image, z: starts_nm[image] + z * steps_nm[image]


def _unsuited_rules(data: TrainingSet, astray: Tensor) -> dict[str, bool]:
    """The tissue settings that bring back enough of the marks that lie `astray`; none if those are few.

    A mark in a fold or under a scale bar is only left out. One on padding shows a mistake.
    """

    def still_astray(rules: dict[str, bool]) -> Tensor:
        settings, is_blank = (
            data.settings.changed({"tissue": rules}),
            torch.zeros_like(astray[:, 0], dtype=torch.bool),
        )
        for number in astray[:, 0].unique().long().tolist():
            tissue = read_scene(
                data.images, [data.blocks[number]], settings, data.stages, astray.device
            ).tissue
            is_blank |= (astray[:, 0] == number) & ~tissue.at(F.pad(astray[:, 1:], (1, 0)))
        return astray[is_blank]

    neither = {"empty": False, "graphics": False}
    if len(on_padding := still_astray(neither)):
        name, z, y, x = data.locate(on_padding[:1]).iloc[0]
        raise InputError(
            f"{name}: {len(on_padding)} of the marks lie on padding, blank or pure noise, the first at "
            f"z {z}, y {y:.0f}, x {x:.0f}; check that layers count from 0, or remove those marks"
        )
    allowed = max(MOST_ASTRAY_SHARE * len(data.marks), ALWAYS_ALLOWED_ASTRAY)
    choices: list[dict[str, bool]] = [{}, {"graphics": False}, {"empty": False}]
    return next((rules for rules in choices if len(still_astray(rules)) <= allowed), neither)


def _marks_line_up(data: TrainingSet) -> bool:
    """Whether the marks go on in the next marked layer. A fold alone holds too few synapses to tell."""
    marks, steps = data.to_global(data.marks), data.steps_of(data.marks)
    below = marks + F.pad(steps[:, None], (0, 2))
    below = below[(steps > 0) & torch.isin(below[:, 0], marks[:, 0]) & data.in_regions(below)]
    continued = nearest_within(below, marks, data.settings.select.agreement_radius_nm).is_found
    return len(below) < MIN_MARKS_TO_JUDGE_ALIGNMENT or float(continued.float().mean()) > CHANCE_CONTINUED
