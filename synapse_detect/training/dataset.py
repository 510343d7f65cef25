"""The marked tissue, read once and shared by every fit."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import Settings
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block, Frames, grid, home_block, read_blocks, stack_blocks
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.kernels.devices import map_in_order
from synapse_detect.progress import Progress
from synapse_detect.stages.chain import Stages, find_keypoints, make_scene
from synapse_detect.stages.label import nearest_within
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
class Material:
    """Blocks stacked into one scene.

    A *local* point counts from the corner of a block, and its first column is the block's index. A *global*
    one counts from the corner of its image, and its first column numbers the layers of all images in turn.
    """

    images: Sequence[Image]
    settings: Settings
    stages: Stages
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

    def origins(self, points: Tensor) -> tuple[Tensor, tuple[str, ...]]:
        """(m, 3) local -> (m, 4) file index, z, y and x in that file's pixels; and the files' names."""
        files = [self.images[block.image].locate(block.z) for block in self.blocks]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(name for name, _ in files))}
        rows = [
            (numbers[name], z, self.images[block.image].pixel_size_nm)
            for (name, z), block in zip(files, self.blocks, strict=True)
        ]
        table = points.new_tensor(rows)[points[:, 0].long()]
        return torch.column_stack(
            [table[:, :2], self.frames.in_image_nm(points) / table[:, 2:] - 0.5]
        ), tuple(numbers)


def read_material(
    images: Sequence[Image],
    marks: Marks,
    settings: Settings,
    stages: Stages,
    device: torch.device,
    progress: Progress,
) -> Material:
    steps = [layer_step(image.section_thickness_nm, settings.select) for image in images]
    places = marks.points[["image", "z", "y", "x"]].itertuples(index=False)
    homes = [home_block(images, place, settings.blocks) for place in places]
    blocks, share_read = _choose_blocks(images, homes, marks.regions, steps, settings)

    def read_scene(settings: Settings, block: Block) -> Scene:
        stored = stack_blocks(read_blocks(images, [block], device), images[block.image].pixel_size_nm)
        return make_scene(stored, settings, stages)

    def read(settings: Settings, block: Block) -> tuple[Scene, Tensor]:
        scene = read_scene(settings, block)
        return scene, find_keypoints(scene, settings, stages)

    if settings.normalise.skew is None:
        sampled = blocks[:: math.ceil(len(blocks) / SKEW_BLOCKS)]
        uncorrected = map_in_order(partial(read_scene, settings), sampled, device)
        grey = torch.cat([scene.fine.pixels[scene.tissue.pixels][::SKEW_STRIDE] for scene in uncorrected])
        settings = settings.changed(
            {"normalise": {"skew": round(float(skew(grey[None])), 3) if len(grey) else 0}}
        )

    scenes, keypoints = [], []
    for number, (scene, points) in enumerate(map_in_order(partial(read, settings), blocks, device)):
        scenes.append(scene)
        keypoints.append(F.pad(points[:, 1:], (1, 0), value=number))
        progress("Reading marked tissue", number + 1, len(blocks))

    # The gap after each image keeps its last layers from being neighbours of the next image's first.
    first_layers = [0, *itertools.accumulate(image.shape[0] + max(steps) for image in images)]
    numbers = {block: number for number, block in enumerate(blocks)}
    local: dict[bool, list[tuple[float, float, float]]] = {True: [], False: []}
    for home, point in zip(homes, marks.points.itertuples(), strict=True):
        if home in numbers:
            size_nm = images[home.image].pixel_size_nm
            y_nm, x_nm = (
                (point.y + 0.5 - home.rows.start) * size_nm,
                (point.x + 0.5 - home.columns.start) * size_nm,
            )
            local[point.is_synapse].append((numbers[home], y_nm, x_nm))
    regions = [
        (first_layers[image] + z, *(edge * images[image].pixel_size_nm for edge in box))
        for image, z, *box in marks.regions.itertuples(index=False)
    ]

    def tensor(rows: Sequence[object]) -> Tensor:
        return torch.tensor(rows, dtype=torch.float32, device=device)

    material = Material(
        images=images,
        settings=settings,
        stages=stages,
        blocks=blocks,
        frames=Frames.of(images, blocks, device),
        scene=Scene(*(_stack(parts) for parts in zip(*scenes, strict=True))),
        keypoints=torch.cat(keypoints),
        layers=tensor([first_layers[block.image] + block.z for block in blocks]),
        layer_steps=tensor([steps[block.image] for block in blocks]),
        marks=tensor(local[True]).view(-1, 3),
        rejected=tensor(local[False]).view(-1, 3),
        regions=tensor(regions).view(-1, 5),
        share_read=share_read,
    )
    _check_marks_lie_on_tissue(material)
    if _marks_line_up(material):
        return material
    settings = settings.changed({"select": {"agreement_weight": 0}})
    return replace(material, settings=settings, layer_steps=torch.zeros_like(material.layer_steps))


def _check_marks_lie_on_tissue(material: Material) -> None:
    astray = material.marks[~material.scene.tissue.at(material.marks)]
    if len(astray):
        origins, names = material.origins(astray[:1])
        file, z, y, x = origins[0].round().long().tolist()
        raise InputError(
            f"{names[file]}: {len(astray)} of the marks lie on padding, blank or pure noise, the first at "
            f"z {z}, y {y}, x {x}; check that layers count from 0, or remove those marks"
        )


def _marks_line_up(material: Material) -> bool:
    """Whether the marks go on in the next marked layer. A fold alone holds too few synapses to tell."""
    marks, steps = material.to_global(material.marks), material.steps_of(material.marks)
    below = marks + F.pad(steps[:, None], (0, 2))
    below = below[(steps > 0) & torch.isin(below[:, 0], marks[:, 0]) & material.in_regions(below)]
    continued = nearest_within(below, marks, material.settings.select.agreement_radius_nm)[0] >= 0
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
