"""Score a slab with a model of whole synapses."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from synapse_detect.detection.candidates import ScoredBlock, measured, new_candidates, scored
from synapse_detect.detection.restriction import read_restriction
from synapse_detect.detection.scenes import read_slab
from synapse_detect.detection.tissue_area import measure_tissue
from synapse_detect.geometry.blocks import SEAM_NM, Block
from synapse_detect.geometry.frames import Frames
from synapse_detect.geometry.slabs import Slab, spacing_nm
from synapse_detect.io.images import Image
from synapse_detect.model import Embedded, Model
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.sections import continuous

# Candidates this far beyond the core can belong to a synapse within it.
VOTER_REACH_NM = 450.0
# Two slabs place one synapse at most this far apart. Selection then drops the weaker.
WHOLE_SEAM_NM = 75.0


def embed_in_cores(model: Model, scene: Scene, candidates: Tensor, frames: Frames) -> Embedded:
    """What `model` finds in the cores of some blocks. Ids are rows of `candidates`."""
    is_whole = model.settings.is_whole
    ids = frames.are_in_cores(candidates, VOTER_REACH_NM if is_whole else SEAM_NM).nonzero()[:, 0]
    embedded = model.embed(scene, candidates[ids])
    if is_whole:
        embedded = embedded.take(frames.are_in_cores(embedded.centres, WHOLE_SEAM_NM))
    return embedded._replace(ids=ids[embedded.ids])


def score_slab(
    model: Model, images: Sequence[Image], slab: Slab, blocks: Sequence[Block], keep_vectors: bool
) -> Iterator[ScoredBlock]:
    """The results of `blocks`, which the slab scores. Each synapse goes to the layer of its centre."""
    image = images[slab.image]
    scene = read_slab(images, slab, model.settings, model.stages, model.device)
    layers = [slab.index_of(image, block.z) for block in blocks]
    restricted = zip(layers, blocks, (read_restriction(image, block) for block in blocks), strict=True)
    tissues = list(measure_tissue(scene.tissue, image, restricted, image.area is not None))
    scene, frames = continuous(scene, spacing_nm(image)), slab.frames(images, model.device)
    embedded = embed_in_cores(model, scene, model.funnel(scene).candidates, frames)
    (synapses,) = scored(model, new_candidates(embedded, frames), embedded.vectors)
    synapses = measured(model, scene, embedded, synapses)

    assert image.section_thickness_nm is not None and scene.is_inverted is not None
    source_z = np.array([block.z for block in slab.sources(image)])
    z = (
        source_z[embedded.centres[:, 0].long().cpu().numpy()]
        + synapses["below_nm"] / image.section_thickness_nm
    )
    z, own_blocks = z.clip(0, image.shape[0] - 1), slab.blocks(image)
    homes = z.round().clip(own_blocks[0].z, own_blocks[-1].z)
    synapses["below_nm"] = (z - homes) * image.section_thickness_nm
    vectors, are_inverted = embedded.vectors.cpu().numpy(), scene.is_inverted.tolist()
    for layer, block, (tissue_um2, coverage) in zip(layers, blocks, tissues, strict=True):
        own = synapses[homes == block.z]
        if len(own) and (restriction := read_restriction(image, block)):
            own["is_outside"] = restriction.are_outside(own["corner_nm"])
        own_vectors = vectors[homes == block.z] if keep_vectors else None
        yield ScoredBlock(block, own, tissue_um2, own_vectors, coverage, are_inverted[layer])
