"""The marked tissue, read once and shared by every fit."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import Settings
from synapse_detect.detection.scenes import read_scene
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block, Frames, first_layers, grid, home_block
from synapse_detect.geometry.coordinates import corner_nm_to_px, px_to_corner_nm
from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.kernels.devices import map_in_order
from synapse_detect.model import Backbone
from synapse_detect.progress import Progress
from synapse_detect.stages.chain import Stages, find_keypoints
from synapse_detect.stages.layers import Layers, Scene
from synapse_detect.stages.normalise import skew
from synapse_detect.stages.select import layer_step

# About 3 GB in memory at the working scale.
MAX_AREA_NM2 = 35_000e6
# Blocks without a mark add only background. They fill up to this area, or to twice that of the marked blocks.
UNMARKED_AREA_NM2 = 6_000e6
SKEW_BLOCKS, SKEW_STRIDE = 24, 37
# A user who skips half of the synapses still marks a third of them again in the next layer.
MIN_MARKS_TO_JUDGE_ALIGNMENT, CHANCE_CONTINUED = 20, 0.12


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Blocks stacked into one scene.

    A *local* point counts from the corner of a block, and its first column is the block's index. A *global*
    one counts from the corner of its image, and its first column numbers the layers of all images in turn.
    """

    images: Sequence[Image]
    settings: Settings
    stages: Stages
    backbone: Backbone | None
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
    """(s,) their ids in `Marks`."""
    rejected: Tensor
    """(r, 3) local points that the user says are not synapses."""
    regions: Tensor
    """(n, 5) global layer, y0, x0, y1, x1."""
    share_read: float
    """Of the blocks in the regions. Below 1, held-out figures lack the false detections of the rest."""

    def to_global(self, points: Tensor) -> Tensor:
        return torch.column_stack([self.layers[points[:, 0].long()], self.frames.in_image_nm(points)])

    def steps_of(self, points: Tensor) -> Tensor:
        return self.layer_steps[points[:, 0].long()]

    def in_regions(self, global_points: Tensor) -> Tensor:
        inside = torch.zeros_like(global_points[:, 0], dtype=torch.bool)
        place = global_points[:, None, 1:]
        for boxes in self.regions.split(64):
            within = ((place >= boxes[:, 1:3]) & (place < boxes[:, 3:])).all(2)
            inside |= (within & (global_points[:, :1] == boxes[:, 0])).any(1)
        return inside

    def locate(self, points: Tensor) -> pd.DataFrame:
        """(m, 3) local -> the columns image, z, y and x: a file's name, and pixels in that file."""
        blocks = [self.blocks[number] for number in points[:, 0].long().tolist()]
        files = pd.DataFrame(
            [self.images[block.image].locate(block.z) for block in blocks], columns=["image", "z"]
        )
        sizes_nm = points.new_tensor([self.images[block.image].pixel_size_nm for block in blocks])
        y, x = corner_nm_to_px(self.frames.in_image_nm(points), sizes_nm[:, None]).cpu().double().numpy().T
        return files.assign(y=y, x=x)


def read_training_set(
    images: Sequence[Image],
    marks: Marks,
    settings: Settings,
    stages: Stages,
    backbone: Backbone | None,
    device: torch.device,
    progress: Progress,
) -> TrainingSet:
    steps = [layer_step(image.section_thickness_nm, settings.select) for image in images]
    places = marks.points[["image", "z", "y", "x"]].itertuples(index=False)
    homes = [home_block(images, place, settings.blocks) for place in places]
    blocks, share_read = _choose_blocks(images, homes, marks.regions, steps, settings)

    def read(block: Block) -> tuple[Scene, Tensor]:
        scene = read_scene(images, block, settings, stages, device)
        return scene, find_keypoints(scene, settings, stages)

    if settings.normalise.skew is None:
        sampled = blocks[:: math.ceil(len(blocks) / SKEW_BLOCKS)]
        uncorrected = map_in_order(
            lambda block: read_scene(images, block, settings, stages, device), sampled, device
        )
        grey = torch.cat([scene.fine.pixels[scene.tissue.pixels][::SKEW_STRIDE] for scene in uncorrected])
        settings = settings.changed(
            {"normalise": {"skew": round(float(skew(grey[None])), 3) if len(grey) else 0}}
        )

    scenes, keypoints = [], []
    for number, (scene, points) in enumerate(map_in_order(read, blocks, device)):
        scenes.append(scene)
        keypoints.append(F.pad(points[:, 1:], (1, 0), value=number))
        progress("Reading marked tissue", number + 1, len(blocks))

    starts, numbers = first_layers(images, max(steps)), {block: number for number, block in enumerate(blocks)}
    local = {
        point.Index: (
            numbers[home],
            px_to_corner_nm(point.y - home.rows.start, images[home.image].pixel_size_nm),
            px_to_corner_nm(point.x - home.columns.start, images[home.image].pixel_size_nm),
        )
        for home, point in zip(homes, marks.points.itertuples(), strict=True)
        if home in numbers
    }
    mark_ids, rejected_ids = (
        table.index[table.index.isin(local)] for table in (marks.synapses, marks.background)
    )
    regions = [
        (starts[image] + z, *(edge * images[image].pixel_size_nm for edge in box))
        for image, z, *box in marks.regions.itertuples(index=False)
    ]

    def tensor(rows: Sequence[object]) -> Tensor:
        return torch.tensor(rows, dtype=torch.float32, device=device)

    data = TrainingSet(
        images=images,
        settings=settings,
        stages=stages,
        backbone=backbone,
        blocks=blocks,
        frames=Frames.of(images, blocks, device),
        scene=Scene._make([*map(_stack, zip(*(scene[:4] for scene in scenes), strict=True)), None]),
        keypoints=torch.cat(keypoints),
        layers=tensor([starts[block.image] + block.z for block in blocks]),
        layer_steps=tensor([steps[block.image] for block in blocks]),
        marks=tensor([local[id] for id in mark_ids]).view(-1, 3),
        mark_ids=mark_ids.to_numpy(),
        rejected=tensor([local[id] for id in rejected_ids]).view(-1, 3),
        regions=tensor(regions).view(-1, 5),
        share_read=share_read,
    )
    _check_marks_lie_on_tissue(data)
    if _marks_line_up(data):
        return data
    settings = settings.changed({"select": {"agreement_weight": 0}})
    return replace(data, settings=settings, layer_steps=torch.zeros_like(data.layer_steps))


def _check_marks_lie_on_tissue(data: TrainingSet) -> None:
    astray = data.marks[~data.scene.tissue.at(data.marks)]
    if len(astray):
        name, z, y, x = data.locate(astray[:1]).iloc[0]
        raise InputError(
            f"{name}: {len(astray)} of the marks lie on padding, blank or pure noise, the first at "
            f"z {z}, y {y:.0f}, x {x:.0f}; check that layers count from 0, or remove those marks"
        )


def _marks_line_up(data: TrainingSet) -> bool:
    """Whether the marks go on in the next marked layer. A fold alone holds too few synapses to tell."""
    marks, steps = data.to_global(data.marks), data.steps_of(data.marks)
    below = marks + F.pad(steps[:, None], (0, 2))
    below = below[(steps > 0) & torch.isin(below[:, 0], marks[:, 0]) & data.in_regions(below)]
    continued = nearest_within(below, marks, data.settings.select.agreement_radius_nm).is_found
    return len(below) < MIN_MARKS_TO_JUDGE_ALIGNMENT or float(continued.float().mean()) > CHANCE_CONTINUED


def _choose_blocks(
    images: Sequence[Image], homes: list[Block], regions: pd.DataFrame, steps: list[int], settings: Settings
) -> tuple[list[Block], float]:
    """The blocks with marks, a sample of the other marked tissue, the layers beside both; `share_read`."""
    covered = set()
    for image, z, y0, x0, y1, x1 in regions.itertuples(index=False):
        rows, columns = (
            [span for span in spans if span.core_start < stop and span.core_stop > start]
            for spans, start, stop in zip(
                grid(images[image], settings.blocks), (y0, x0), (y1, x1), strict=True
            )
        )
        covered |= {Block(image, z, *pair) for pair in itertools.product(rows, columns)}

    # All blocks are padded to the largest.
    sides_nm = [
        [side * images[block.image].pixel_size_nm for side in block.shape] for block in {*homes, *covered}
    ]
    padded_nm2 = math.prod(map(max, zip(*sides_nm, strict=True)))
    chosen: set[Block] = set()
    area_nm2, limit_nm2 = 0.0, MAX_AREA_NM2
    for group in (sorted(set(homes)), sorted(covered.difference(homes))):
        random.Random(settings.seed).shuffle(group)
        for block in group:
            if area_nm2 >= limit_nm2:
                break
            image, step = images[block.image], steps[block.image]
            beside = {
                block._replace(z=z)
                for z in (block.z - step, block.z, block.z + step)
                if 0 <= z < image.shape[0]
            }
            area_nm2 += len(beside - chosen) * padded_nm2
            chosen |= beside
        limit_nm2 = min(MAX_AREA_NM2, max(2 * area_nm2, UNMARKED_AREA_NM2))
    return sorted(chosen), len(chosen & covered) / len(covered) if covered else 1.0


def _stack(parts: Sequence[Layers]) -> Layers:
    """Bring single layers to the finest scale and the shape of the largest."""
    nm_per_px = min(part.nm_per_px for part in parts)
    planes = []
    for pixels, own_nm_per_px in parts:
        if not math.isclose(own_nm_per_px, nm_per_px, rel_tol=1e-4):
            zoom = own_nm_per_px / nm_per_px
            pixels = F.interpolate(pixels[None].float(), scale_factor=zoom, mode="bicubic")[0].to(
                pixels.dtype
            )
        planes.append(pixels[0])
    stacked = planes[0].new_zeros(
        len(planes), *(max(plane.shape[axis] for plane in planes) for axis in (0, 1))
    )
    for target, plane in zip(stacked, planes, strict=True):
        target[: plane.shape[0], : plane.shape[1]] = plane
    return Layers(stacked, nm_per_px)
