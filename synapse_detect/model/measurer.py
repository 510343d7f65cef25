"""Measure what was found: its outline and size, and as far as the marks teach them, its type and sides."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.kernels.pools import with_idle_cores
from synapse_detect.model.embedder import Embedded
from synapse_detect.model.resnet import Trunk
from synapse_detect.model.synapse_types import Types, type_features
from synapse_detect.stages import sheets
from synapse_detect.stages.clefts import Clefts, Ridges, darker_sides
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.ribbons import VERTICES, Tracing, trace

# Below this score only the outline of a profile is taken, which is cheap and may be lifted by other layers.
LEAST_SCORE = 0.15
PARTNER_NM, EDGE_NM = 70.0, 25.0
SIDE_PX, SIDE_NM_PER_PX, SIDE_BANDS = 24, 18.0, 12
CUTS_AT_ONCE = {"cpu": 192, "cuda": 32_768}


class Measured(NamedTuple):
    """A row for each candidate. Offsets are z, y and x from its centre, and 0 where nothing was measured."""

    outline_nm: Tensor
    """(m, VERTICES, 3). For a whole synapse, the two rings of its `Sheets`."""
    area_um2: Tensor
    is_cut: Tensor
    partners_nm: Tensor
    """(m, 2, 3) the presynaptic point, then the postsynaptic."""
    type_example: Tensor
    """Its row in `Types.examples`, plus 1."""
    type_probability: Tensor

    @classmethod
    def nothing(cls, places: Tensor) -> "Measured":
        zeros = places.new_zeros(len(places))
        outlines, partners = (places.new_zeros(len(places), count, 3) for count in (VERTICES, 2))
        return cls(outlines, zeros, zeros.bool(), partners, zeros.long(), zeros.clone())


@dataclass(frozen=True, eq=False)
class Measurer:
    tracing: Tracing = Tracing()  # noqa: RUF009 (it is immutable)
    usual_core: Tensor | None = None
    """For whole synapses, the mean of the marks' `core_profiles`."""
    radius_scale: float = 1.0
    """For whole synapses, what brings their width to that of the user's outlines."""
    sides: Tensor | None = None
    """The weights of `side_features`: above 0, the normal points to the presynaptic side."""
    types: Types | None = None

    def measure(self, scene: Scene, found: Embedded, scores: Tensor, trunk: Trunk | None) -> Measured:
        """`scores` are the most that selection can leave of each within its layer."""
        measured, is_likely = Measured.nothing(found.centres), scores >= LEAST_SCORE
        places, rows = found.centres, torch.arange(len(scores), device=scores.device)
        if found.wholes:
            places = scene.in_depth.to_places(places) + F.pad(found.wholes.below_nm[:, None], (0, 2))
            rows = rows[is_likely]

        def fill(batch: Tensor) -> None:
            clefts = clefts_at(scene, places[batch], found.wholes is not None)
            part = self._measure(clefts, is_likely[batch], trunk)
            moved_nm = (clefts.places - places[batch])[:, None]
            part.outline_nm.add_(moved_nm)
            part.partners_nm.add_(moved_nm * (self.sides is not None))
            for values, own in zip(measured, part, strict=True):
                values[batch] = own

        with_idle_cores(fill, batches(rows, found.wholes is not None))
        return measured

    def _measure(self, clefts: Clefts, is_likely: Tensor, trunk: Trunk | None) -> Measured:
        ridges, measured = clefts.ridges(), Measured.nothing(clefts.places)
        if clefts.are_whole:
            sheet = sheets.sheets(
                clefts, ridges, self.radius_scale * sheets.radii_nm(ridges, self.usual_core)
            )
            measured = measured._replace(outline_nm=sheet.rings_nm.flatten(1, 2), area_um2=sheet.area_um2)
        else:
            across_nm, along_nm = trace(ridges, self.tracing).vertices_nm()
            measured = measured._replace(
                outline_nm=clefts.offsets_nm(across_nm[:, None], along_nm[:, None])[:, 0]
            )
        around_nm = measured.outline_nm[:, ::2] + EDGE_NM * F.normalize(measured.outline_nm[:, ::2], dim=2)
        measured = measured._replace(is_cut=clefts.leave_the_tissue(around_nm))
        if self.sides is None and self.types is None:
            return measured
        facing = self.facing_pre(clefts, ridges)
        if self.sides is not None:
            for side, sign in enumerate((1, -1)):
                measured.partners_nm[:, side] = facing.moved(sign * PARTNER_NM).places - clefts.places
        if self.types is not None and len(likely := is_likely.nonzero()[:, 0]):
            example, probability = self.types.predict(type_features(facing.take(likely), trunk))
            measured.type_example[likely], measured.type_probability[likely] = example + 1, probability
        return measured

    def facing_pre(self, clefts: Clefts, ridges: Ridges) -> Clefts:
        """On the ridge, with normals towards the presynaptic side: the darker, unless sides were taught."""
        centred = clefts.centred(ridges)
        if self.sides is None:
            signs = darker_sides(ridges)
        else:
            signs = torch.where((side_features(centred) * self.sides).sum(1) > 0, 1.0, -1.0)
        return centred._replace(normals=centred.normals * signs[:, None])


def clefts_at(scene: Scene, places: Tensor, are_whole: bool) -> Clefts:
    return Clefts.of_wholes(scene, places) if are_whole else Clefts.of_profiles(scene, places)


def batches(rows: Tensor, are_whole: bool) -> list[Tensor]:
    count = CUTS_AT_ONCE[rows.device.type] // (12 if are_whole else 1)
    return list(rows.split(count)) if len(rows) else []


def side_features(centred: Clefts) -> Tensor:
    """(m, SIDE_BANDS) how much darker and grainier each band beside the cleft is than its mirror image."""
    cuts = centred.cuts(SIDE_PX, SIDE_NM_PER_PX, SIDE_NM_PER_PX, slices=1)[..., 5:-5]
    rows = torch.stack([-cuts.mean((1, 3)), cuts.diff(dim=3).abs().mean((1, 3))], 1)
    bands = rows.unflatten(2, (SIDE_BANDS, -1)).mean(3)
    return (bands - bands.flip(2))[..., SIDE_BANDS // 2 :].flatten(1)
