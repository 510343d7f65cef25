"""From images and marks to the training set."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.detection.scenes import alike_groups, joined_scenes, read_scene, read_slab
from synapse_detect.geometry.blocks import Block, first_layers
from synapse_detect.geometry.coordinates import px_to_corner_nm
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
from synapse_detect.training.checks import absent_shares, marks_line_up, unsuited_rules
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.sampling import plan_blocks, plan_slabs

# Small scenes are joined in groups, since the allocator hands only large pieces back to the system.
GROUP_BYTES = 140e6
PACKED_ABOVE_NM2 = 7000e6


def read_training_set(
    images: Sequence[Image],
    marks: Marks,
    settings: Settings,
    stages: Stages,
    backbone: Backbone | None,
    device: torch.device,
    progress: Progress,
) -> TrainingSet:
    for image in images:
        image.forget_chunks()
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
    if rules := unsuited_rules(data, data.marks[~on_tissue]):
        names = " and ".join(f"tissue.{rule}" for rule in rules)
        warnings.warn(
            f"many marks lie on what looks like no tissue, so this model turns off {names}", stacklevel=1
        )
        return read_training_set(
            images, marks, given.changed({"tissue": rules}), stages, backbone, device, progress
        )
    for name, share in absent_shares(data).items():
        warnings.warn(
            f"{100 * share:.3g}% of the marked part of {name} is absent from its store, and taught nothing; "
            "if the volume is not meant to have gaps, copy it again.",
            stacklevel=1,
        )
    data = replace(data, marks=data.marks[on_tissue], mark_ids=data.mark_ids[on_tissue.cpu().numpy()])
    if marks_line_up(data):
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
