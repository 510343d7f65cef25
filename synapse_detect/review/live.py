"""Candidates that keep their feature vectors, and so can be scored again in an instant."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from numpy.lib.recfunctions import unstructured_to_structured

from synapse_detect.detection.profiles import detections_table, select_layers, whole_layers
from synapse_detect.detection.tiles import CANDIDATE, ScoredBlock, Unreadable, classify, score_tile
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block
from synapse_detect.io.images import Image
from synapse_detect.kernels.devices import map_in_order
from synapse_detect.model.core import Model
from synapse_detect.progress import Progress
from synapse_detect.review.places import Place, by_number, nearest

DETECTION_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "score": "float64"}
ROUNDING_NM = 10.0


class Candidates:
    def __init__(
        self, detector: Detector, images: Sequence[Image], blocks: Sequence[Block], progress: Progress
    ) -> None:
        self.images, self.blocks = images, blocks
        self._scored: list[ScoredBlock] = []
        work = partial(score_tile, detector.model, images, keep_vectors=True)
        progress("Detecting", 0, len(blocks))
        for (result,) in map_in_order(work, [(block,) for block in blocks], detector.device):
            if isinstance(result, Unreadable):
                raise InputError(result.message)
            self._scored.append(result)
            progress("Detecting", len(self._scored), len(blocks))
        vectors = [scored.vectors for scored in self._scored if scored.vectors is not None]
        self._vectors = torch.from_numpy(np.concatenate(vectors)).to(detector.device)
        self._records = np.concatenate([scored.candidates for scored in self._scored])
        self._counts = [len(scored.candidates) for scored in self._scored]

    def detections(self, model: Model) -> pd.DataFrame:
        """What `model`, which may have other examples, detects at a threshold of 0."""
        verdicts = classify(model, self._vectors).cpu().numpy()
        rows = np.column_stack([self._records["y_nm"], self._records["x_nm"], verdicts])
        parts = np.split(unstructured_to_structured(rows, CANDIDATE), np.cumsum(self._counts)[:-1])
        blocks = [scored._replace(candidates=part) for scored, part in zip(self._scored, parts, strict=True)]
        layers = list(select_layers(model, self.images, whole_layers(blocks)))
        table = detections_table(model, self.images, layers, 0)
        return by_number(self.images, table[list(DETECTION_COLUMNS)])

    def vector_at(self, place: Place) -> torch.Tensor | None:
        """(1, d), if a candidate lies there."""
        image, z = np.repeat([block[:2] for block in self.blocks], self._counts, axis=0).T
        size_nm = self.images[place.image].pixel_size_nm
        y, x = (self._records[name] / size_nm - 0.5 for name in ("y_nm", "x_nm"))
        table = pd.DataFrame({"image": image, "z": z, "y": y, "x": x})
        (found,) = nearest(self.images, place.table(), table, ROUNDING_NM)
        return self._vectors[found, None] if found >= 0 else None
