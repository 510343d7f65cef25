"""Keep the plausible candidates of a run, at any threshold, for its audits."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np

from synapse_detect.batch.journal import ORIGINS_Z, Journal
from synapse_detect.detection.candidates import accepted
from synapse_detect.detection.profiles import ScoredLayer
from synapse_detect.geometry.coordinates import corner_nm_to_px
from synapse_detect.io.images import Image
from synapse_detect.model import Model

# So few below this are synapses that an audit finds those sooner in its fields.
LEAST_AUDITED_SCORE = 0.1


def keeping_places(
    layers: Iterable[ScoredLayer], model: Model, images: Sequence[Image], journal: Journal
) -> Iterator[ScoredLayer]:
    origins = model.origins
    by_file = {
        name: rows[["z", "y", "x", "is_synapse"]].to_numpy(float)
        for name, rows in origins.groupby(origins["image"].str.rpartition("/")[2])
    }
    none = np.empty((0, 4))
    for layer in layers:
        image = images[layer.image]
        if layer.z == 0:
            files = zip(image.volume_names, image.first_layers, strict=True)
            own = [
                by_file.get(PurePosixPath(name).name, none) + np.array([first, 0, 0, 0])
                for name, first in files
            ]
            journal.add_places(layer.image, ORIGINS_Z, np.concatenate(own) - (*image.corner, 0))
        kept = accepted(layer.candidates[~layer.candidates["is_outside"]], LEAST_AUDITED_SCORE)
        scores, z = kept["final_score"], layer.z + kept["below_nm"] / (image.section_thickness_nm or 1)
        probabilities = model.probability(scores)
        rows = [z, corner_nm_to_px(kept["corner_nm"], image.pixel_size_nm), scores]
        rows.append(np.where(np.isnan(probabilities), scores, probabilities))
        journal.add_places(layer.image, layer.z, np.column_stack(rows))
        yield layer
