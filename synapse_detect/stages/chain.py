"""The stages in their order, from stored pixels to candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.config import ConvergeSettings, Settings
from synapse_detect.errors import InputError
from synapse_detect.kernels.pools import with_idle_cores
from synapse_detect.stages import (
    classify,
    cluster,
    converge,
    keypoints,
    label,
    normalise,
    polarity,
    select,
    smooth,
    tissue,
)
from synapse_detect.stages import filter as filtering
from synapse_detect.stages.classify import Neighbours
from synapse_detect.stages.label import Labels, label_whole
from synapse_detect.stages.layers import Layers, Scene
from synapse_detect.stages.select import select_whole

PIXELS_AT_ONCE = {"cpu": 2_000_000, "cuda": 256_000_000}


@dataclass(frozen=True)
class Stages:
    """The function that serves each stage. Pass another with the same signature to swap one."""

    normalise: Callable[..., tuple[Layers, Layers]] = normalise.normalise
    smooth: Callable[..., Layers] = smooth.smooth
    keypoints: Callable[..., Tensor] = keypoints.find_keypoints
    filter: Callable[..., Tensor] = filtering.filter_keypoints
    converge: Callable[..., Tensor] = converge.converge
    cluster: Callable[..., Tensor] = cluster.cluster
    label: Callable[..., Labels] = label.label
    features: Callable[[Scene, Tensor, Tensor], Tensor] | None = None
    """From the scene, (m, 3) points and (m,) membrane angles to (m, d). None follows the settings."""
    classify: Callable[..., Neighbours] = classify.find_neighbours
    select: Callable[..., Tensor] = select.select
    tissue: Callable[..., Layers] = tissue.find_tissue
    label_whole: Callable[..., Labels] = label_whole
    select_whole: Callable[..., Tensor] = select_whole
    """These two take the place of `label` and `select` for whole synapses."""

    def swapped(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not field.default]


STANDARD_STAGES = Stages()


class Funnel(NamedTuple):
    """The (m, 3) points that are left after each stage."""

    keypoints: Tensor
    filtered: Tensor
    converged: Tensor
    candidates: Tensor


def make_scene(stored: Layers, settings: Settings, stages: Stages) -> Scene:
    working = stored.at_scale(settings.normalise.nm_per_px)

    def flipped(which: Tensor) -> Layers:
        return working._replace(pixels=working.pixels * (1 - 2 * which)[:, None, None])

    def tissue_in(layers: Layers) -> Tensor:
        return stages.tissue(layers, settings.tissue, settings.normalise.blank_run_nm).pixels

    is_tissue, ridges = tissue_in(working), settings.normalise.ridges or 0
    is_inverted = polarity.are_inverted(working, is_tissue, ridges)
    # Folds are told from cell bodies by being dark, which holds where membranes are dark.
    has_pale_lines = is_inverted ^ (ridges <= -polarity.CLEAR_RIDGES)
    any_pale, any_inverted = torch.stack([has_pale_lines, is_inverted]).any(1).tolist()
    if any_pale:
        is_tissue = tissue_in(flipped(has_pale_lines))
    upright = flipped(is_inverted) if any_inverted else working
    if is_tissue.view(torch.uint8).min():
        fine, kept = stages.normalise(upright, settings.normalise)
    else:
        missing = upright._replace(pixels=upright.pixels.where(is_tissue, torch.nan))
        fine, kept = stages.normalise(missing, settings.normalise)
        if not fine.pixels.sum().isfinite():
            raise InputError(
                "the normalise stage gave NaN; it must ignore the NaN pixels, which are no tissue"
            )
    coarse = fine.at_scale(settings.smooth.nm_per_px)
    return Scene(fine, coarse, stages.smooth(coarse, settings.smooth), kept, is_inverted)


def find_keypoints(scene: Scene, settings: Settings, stages: Stages) -> Tensor:
    """In a volume, only in layers that lie far enough apart to show something new."""
    pixels, nm_per_px = scene.smoothed
    layers = torch.arange(len(pixels), device=pixels.device)
    if (volume := scene.volume) is not None:
        steps = (settings.whole.search_nm // volume.spacing_nm).clamp(min=1)
        layers = layers[(layers - volume.ends[:, 0]) % steps == 0]

    def search(batch: Tensor) -> Tensor:
        searched = pixels if len(batch) == len(pixels) else pixels[batch]
        points = stages.keypoints(Layers(searched, nm_per_px), settings.keypoints)
        return torch.column_stack([batch[points[:, 0].long()], points[:, 1:3]])

    return torch.cat(with_idle_cores(search, layers.split(_layers_at_once(pixels))))


def _layers_at_once(pixels: Tensor) -> int:
    return max(1, PIXELS_AT_ONCE[pixels.device.type] // pixels[0].numel())


def find_candidates(
    scene: Scene, keypoints: Tensor, max_brightness: float, settings: Settings, stages: Stages
) -> Funnel:
    filtered = stages.filter(keypoints, scene.smoothed, scene.tissue, max_brightness)
    points, candidates = [], []
    for moved in _converged(scene.smoothed, filtered, settings.converge, stages):
        moved = converge.merge_duplicates(moved[scene.tissue.at(moved)], scene.smoothed.nm_per_px)
        points.append(moved[:, :3])
        candidates.append(stages.cluster(moved[:, :3], moved[:, 3], settings.cluster))
    return Funnel(keypoints, filtered, torch.cat(points), torch.cat(candidates))


def _converged(
    smoothed: Layers, points: Tensor, settings: ConvergeSettings, stages: Stages
) -> Iterator[Tensor]:
    """A few layers at a time, so that memory does not grow with the scene."""
    count = _layers_at_once(smoothed.pixels)
    if count >= len(smoothed.pixels):
        yield stages.converge(points, smoothed, settings)
        return
    for first in range(0, len(smoothed.pixels), count):
        offset = points.new_tensor([first, 0, 0, 0])
        own = points[(points[:, 0] >= first) & (points[:, 0] < first + count)] - offset[:3]
        layers = smoothed._replace(pixels=smoothed.pixels[first : first + count])
        yield stages.converge(own, layers, settings) + offset


def converge_marks(scene: Scene, marks: Tensor, settings: Settings, stages: Stages) -> Tensor:
    """(s, 3) clicks -> (s, 3), moved only as far as forgives a sloppy click."""
    gentle = settings.converge.model_copy(update={"max_travel_nm": settings.converge.max_mark_travel_nm})
    order = marks[:, 0].argsort(stable=True)
    moved = torch.cat(list(_converged(scene.smoothed, marks[order], gentle, stages)))
    return moved[order.argsort(), :3]
