"""Change patches as another microscope would, and draw on them what is never a synapse."""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.stages.clefts import gaussian, span
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.volume import Volume

BLUR_NM = 11.0
# Standard deviations of each change. Noise is per nanometre of pixel, as it averages out in larger ones.
FOCUS, TAIL, GAIN, GAMMA, OFFSET, NOISE_NM = 0.5, 0.25, 0.12, 0.04, 0.12, 2.0


def augmented(patches: Tensor, clean: int, nm_per_px: float, random: torch.Generator) -> Tensor:
    """(steps, batch, ...) patches, all reimaged. Those of each batch from `clean` on are soiled first."""
    patches[:, clean:] = soiled(patches[:, clean:].flatten(0, 1), nm_per_px, random).view_as(
        patches[:, clean:]
    )
    return reimaged(patches.flatten(0, 1), nm_per_px, random).view_as(patches)


def reimaged(patches: Tensor, nm_per_px: float, random: torch.Generator) -> Tensor:
    """Normalised patches or cubes, each with another focus, grey curve, gain, offset and noise."""
    draws = torch.randn(6, len(patches), *[1] * (patches.ndim - 1), generator=random, device=patches.device)
    focus, noise, gamma, tail, gain, offset = draws
    sigma_px = max(BLUR_NM / nm_per_px, 0.6)
    rows, columns = (gaussian(patches.device, side, 1, sigma_px) for side in patches.shape[-2:])
    patches = patches.lerp(rows @ patches @ columns.T, (focus * FOCUS).clamp(max=1))
    # A gamma acts most on the darkest greys, which are the synapses' own.
    patches = patches.addcmul_(tail * TAIL, (patches + 1).clamp_(-2, 0))
    patches = torch.addcmul(
        offset * OFFSET, patches, torch.addcmul((gain * GAIN).exp(), gamma * GAMMA, patches)
    )
    grain = torch.randn(patches.shape, generator=random, device=patches.device)
    return patches.addcmul_(grain, noise.clamp(min=0) * (NOISE_NM / nm_per_px))


def soiled(patches: Tensor, nm_per_px: float, random: torch.Generator) -> Tensor:
    """Each with a dark speck near its middle, or a dark band across it, as of dirt, a fold or myelin."""
    draws = torch.rand(9, len(patches), *[1] * (patches.ndim - 1), generator=random, device=patches.device)
    size, stretch, _, _, kind, darkness, texture, softness, bend = draws
    down_nm, right_nm = 60 * (draws[2:4] - 0.5)
    rows_nm, columns_nm = (span(patches.device, side, nm_per_px) for side in patches.shape[-2:])
    y, x = rows_nm[:, None] + down_nm, columns_nm + right_nm
    into_speck_nm = 30 + 140 * size - torch.hypot(y * (1 + 0.5 * stretch), x)
    into_band_nm = 25 + 65 * size**2 - (y + (bend - 0.5) / 350 * x**2).abs()
    cover = (into_speck_nm.where(kind < 0.5, into_band_nm) / (3 + 7 * softness)).sigmoid()
    # Most are about as dark as a synapse, so that their even grey and sharp edge have to tell.
    grey = -1.7 - 3 * darkness**3
    return patches.lerp(0.3 * texture * patches + grey, cover)


class Soiled(NamedTuple):
    """Gives patches as a scene does. The same points get the same dirt in every call."""

    scene: Scene
    seed: int

    @property
    def in_depth(self) -> Volume:
        return self.scene.in_depth

    def patches(self, points_nm: Tensor, size_px: int, nm_per_px: float, turns: Tensor) -> Tensor:
        random = torch.Generator(points_nm.device).manual_seed(self.seed)
        return soiled(self.scene.patches(points_nm, size_px, nm_per_px, turns), nm_per_px, random)
