"""Make serial sections continuous: replace those that are lost or damaged, and undo jumps between them."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.stages.layers import Layers, Scene
from synapse_detect.stages.volume import Volume, one_stack

NM_PER_PX, WINDOW_NM = 40.0, 4000.0
# Slanted neurites move the tissue by less than the first; the second is as far as a jump is sought.
LEAST_JUMP_NM, MOST_JUMP_NM = 70.0, 1000.0
# A jump has to fit this much better than staying put, and to stand this far out among all shifts.
JUMP_GAIN, JUMP_DEVIATIONS = 1.5, 6.0
# A layer is lost if it fits neither neighbour even this well, as a share of how well they fit each other.
LOST_BELOW = 0.5
# No more tissue than this is made up, so the padding of a stack stays blank.
MOST_BRIDGED_NM = 150.0


class Fit(NamedTuple):
    """Of pairs of layers."""

    correlation: Tensor
    is_clear: Tensor
    shift_px: Tensor
    """(n, 2) from the second to the first; 0 unless it has clearly jumped."""


def continuous(scene: Scene, spacing_nm: float) -> Scene:
    """The scene of one stack, with its `volume`. A lost layer is overwritten with its nearest neighbour."""
    small = _middle(scene.coarse)
    spectra = torch.fft.rfft2(small.pixels)
    for lost, source in _replacements(spectra, scene.tissue, spacing_nm):
        for pixels in (*(layers.pixels for layers in scene[:4]), spectra):
            pixels[lost] = pixels[source]
    jumps_px = _fit(spectra[:-1], spectra[1:], small.nm_per_px).shift_px
    drift_px = (F.pad(jumps_px, (0, 0, 1, 0)).cumsum(0) * small.nm_per_px / scene.coarse.nm_per_px).round()
    return scene._replace(volume=_aligned(scene, drift_px.long(), spacing_nm))


def has_layer_beside(scene: Scene, points: Tensor) -> Tensor:
    """(m,) bool: false in the strip by which a shifted section sticks out from both of its neighbours."""
    volume, layers = scene.in_depth, points[:, 0].long()
    beside = torch.stack([layers - 1, layers + 1]).clamp(volume.ends[layers, 0], volume.ends[layers, 1])
    moved_nm = volume.shifts_nm[layers] - volume.shifts_nm[beside]
    size_nm, there_nm = (
        points.new_tensor(scene.coarse.pixels.shape[1:]) * scene.coarse.nm_per_px,
        points[:, 1:] + moved_nm,
    )
    return ((there_nm >= 0) & (there_nm <= size_nm) | (moved_nm == 0)).all(2).any(0)


def _middle(coarse: Layers) -> Layers:
    """A window of even sides, without its large structures, which would fit at any shift."""
    pixels, nm_per_px = coarse.at_scale(NM_PER_PX)
    for axis in (1, 2):
        side = min(pixels.shape[axis], round(WINDOW_NM / nm_per_px))
        pixels = pixels.narrow(axis, (pixels.shape[axis] - side) // 2, side)
    pixels = pixels.clamp(-2, 2)
    pixels = pixels - F.avg_pool2d(pixels, 7, 1, 3)
    return Layers(F.pad(pixels, (0, pixels.shape[2] % 2)), nm_per_px)


def _fit(first: Tensor, second: Tensor, nm_per_px: float) -> Fit:
    """From the layers' spectra, by cross-correlation."""
    if not len(first):
        nothing = first.real.new_zeros(0, 2)
        return Fit(nothing[:, 0], nothing[:, 0] > 0, nothing)
    own, other = map(_energy, (first, second))
    maps = torch.fft.irfft2(first * second.conj()) / (own * other).sqrt().clamp(min=1e-9)[:, None, None]
    axes = (torch.fft.fftfreq(side, 1 / side, device=maps.device) for side in maps.shape[1:])
    shifts_px = torch.cartesian_prod(*axes)
    maps, length_nm = maps.flatten(1), shifts_px.norm(dim=1) * nm_per_px
    best, at = maps.where(length_nm <= MOST_JUMP_NM, -1).max(1)
    staying = maps.where(length_nm < LEAST_JUMP_NM, -1).amax(1)
    is_clear = best > JUMP_DEVIATIONS * maps.square().mean(1).sqrt()
    has_jumped = is_clear & (best > JUMP_GAIN * staying)
    return Fit(best, is_clear, shifts_px[at] * has_jumped[:, None])


def _energy(spectra: Tensor) -> Tensor:
    """(n,) the summed squares of the pixels, by Parseval's theorem. The inner columns stand for two."""
    columns = torch.view_as_real(spectra).square().sum(1).sum(2)
    return (columns.sum(1) + columns[:, 1:-1].sum(1)) / (spectra.shape[1] * 2 * (spectra.shape[2] - 1))


def _replacements(spectra: Tensor, tissue: Layers, spacing_nm: float) -> list[tuple[int, int]]:
    """Each lost layer, and the one that takes its place."""
    shares = tissue.pixels[:, ::8, ::8].float().mean((1, 2))
    is_lost = shares < shares.median() / 4
    if len(spectra) > 2:
        beside = _fit(spectra[:-1], spectra[1:], NM_PER_PX).correlation
        across = _fit(spectra[:-2], spectra[2:], NM_PER_PX)
        is_lost[1:-1] |= across.is_clear & (beside[:-1].maximum(beside[1:]) < LOST_BELOW * across.correlation)
    good = (~is_lost).nonzero()[:, 0].tolist()
    return [
        (lost, above if lost - above <= below - lost else below)
        for above, below in itertools.pairwise(good)
        if below - above == 2 or (below - above - 1) * spacing_nm <= MOST_BRIDGED_NM
        for lost in range(above + 1, below)
    ]


def _aligned(scene: Scene, shifts_px: Tensor, spacing_nm: float) -> Volume:
    """Where a fold or a crack leaves a layer without tissue, its neighbours fill in."""
    pixels, nm_per_px = scene.coarse
    is_blank = ~F.interpolate(scene.tissue.pixels[None].view(torch.uint8), pixels.shape[1:])[0].bool()
    if shifts_px.any():
        shifts_px = _on_canvas(shifts_px, max(pixels.shape[1:]) // 2)
        room = shifts_px.amax(0)
        pixels, is_blank = (_moved(part, shifts_px.tolist(), room.tolist()) for part in (pixels, is_blank))
    damaged = is_blank[1:-1].flatten(1).any(1).nonzero()[:, 0] + 1
    if len(damaged):
        voices = (2 - is_blank[damaged - 1].int() - is_blank[damaged + 1].int()).clamp(min=1)
        filled = ((pixels[damaged - 1] + pixels[damaged + 1]) / voices).where(
            is_blank[damaged], pixels[damaged]
        )
        pixels = pixels.index_copy(0, damaged, filled)
    return one_stack(pixels, nm_per_px, shifts_px * nm_per_px, spacing_nm)


def _on_canvas(drift_px: Tensor, room_px: int) -> Tensor:
    """(n, 2) shifts from 0 to `room_px`, which bounds the memory. A stack that drifts further starts anew."""
    runs, left = [], drift_px
    while len(left):
        spread_px = (left.cummax(0).values - left.cummin(0).values).amax(1)
        run, left = left.tensor_split([int((spread_px <= room_px).sum())])
        runs.append(run - run.amin(0))
    return torch.cat(runs)


def _moved(layers: Tensor, shifts_px: list[list[int]], room: list[int]) -> Tensor:
    return torch.stack(
        [
            F.pad(layer, (x, room[1] - x, y, room[0] - y))
            for layer, (y, x) in zip(layers, shifts_px, strict=True)
        ]
    )
