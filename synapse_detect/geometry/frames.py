"""Where the blocks of a scene lie in their images."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.geometry.blocks import SEAM_NM, Block, Image


class Frames(NamedTuple):
    """Where each of n stacked blocks lies in its image, in corner nanometres."""

    origins: Tensor
    """(n, 2): y and x of the block's corner."""
    cores: Tensor
    """(n, 2, 2): the least and the greatest y and x of the core, from that corner."""
    beyond_nm: Tensor
    """(n,) how far above or below the core of its slab it lies."""

    @classmethod
    def of(cls, images: Sequence[Image], blocks: Sequence[Block], device: torch.device) -> "Frames":
        sizes_nm = torch.tensor([images[block.image].pixel_size_nm for block in blocks])
        table = (torch.tensor([block[2:] for block in blocks]) * sizes_nm[:, None, None]).to(device)
        return cls(table[..., 0], (table[..., 2:] - table[..., :1]).mT, torch.zeros_like(table[:, 0, 0]))

    def are_in_cores(self, points: Tensor, seam_nm: float = SEAM_NM) -> Tensor:
        """(m, 3) -> (m,) whether its block keeps each point."""
        blocks = points[:, 0].long()
        low, high = self.cores[blocks].unbind(1)
        is_within = ((points[:, 1:] >= low - seam_nm) & (points[:, 1:] < high + seam_nm)).all(1)
        return is_within & (self.beyond_nm[blocks] <= seam_nm)

    def in_cores(self, points: Tensor) -> Tensor:
        return points[self.are_in_cores(points)]

    def in_image_nm(self, points: Tensor) -> Tensor:
        """(m, 3) points of blocks -> (m, 2) y and x from the image's corner."""
        return points[:, 1:] + self.origins[points[:, 0].long()]
