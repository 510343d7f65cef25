"""How much tissue counts in each block of a batch, and where it lies."""

from collections.abc import Iterable, Iterator

import numpy as np

from synapse_detect.detection.coverage import cell_counts, pack_coverage
from synapse_detect.detection.restriction import Restriction
from synapse_detect.geometry.blocks import Block
from synapse_detect.io.images import Image
from synapse_detect.stages.layers import Layers

SAMPLE_STRIDE = 8
_EVERYWHERE = np.ones((1, 1), bool)


def measure_tissue(
    tissue: Layers, image: Image, blocks: Iterable[tuple[int, Block, Restriction | None]], is_restricted: bool
) -> Iterator[tuple[float, bytes | None]]:
    """The area in µm² and the packed coverage of each block's core, from the layer of `tissue` beside it.

    A sample of the mask serves for a whole block. An area that the user drew may be small, so it is measured
    in stored pixels.
    """
    fetched_stride, pixel_size_nm = 1 if is_restricted else SAMPLE_STRIDE, image.pixel_size_nm
    masks = tissue.pixels[:, ::fetched_stride, ::fetched_stride].cpu().numpy()
    step = SAMPLE_STRIDE // fetched_stride
    for layer, block, restriction in blocks:
        mask = masks[layer]
        if restriction is None:
            within = _EVERYWHERE
            searched = _core_of(mask[::step, ::step], block, SAMPLE_STRIDE * tissue.nm_per_px / pixel_size_nm)
            cells = searched.shape
        else:
            within, searched = restriction.within[block.core], restriction.searched(mask, tissue.nm_per_px)
            cells = cell_counts(block, pixel_size_nm)
        share = np.count_nonzero(searched & within) / max(searched.size, 1)
        yield share * block.core_pixels * pixel_size_nm**2 / 1e6, pack_coverage(searched, within, cells)


def _core_of(sample: np.ndarray, block: Block, stride_px: float) -> np.ndarray:
    (top, bottom), (left, right) = np.ceil(
        [(at.start / stride_px, at.stop / stride_px) for at in block.core]
    ).astype(int)
    return sample[top:bottom, left:right]
