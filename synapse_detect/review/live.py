"""Candidates that keep their feature vectors, and so can be scored again in an instant."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch

from synapse_detect.detection.candidates import scored
from synapse_detect.detection.profiles import detections_table, select_layers, whole_layers
from synapse_detect.detection.tiles import ScoredBlock, Unreadable, score_tile
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block
from synapse_detect.io.images import Image
from synapse_detect.kernels.devices import map_in_order
from synapse_detect.model import Model
from synapse_detect.progress import Progress
from synapse_detect.review.places import by_number

DETECTION_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "score": "float64"}


class LiveDetections:
    def __init__(
        self, detector: Detector, images: Sequence[Image], blocks: Sequence[Block], progress: Progress
    ) -> None:
        self.images, self.blocks = images, blocks
        results: list[ScoredBlock] = []
        work = partial(score_tile, detector.model, images, keep_vectors=True)
        progress("Detecting", 0, len(blocks))
        for (result,) in map_in_order(work, [(block,) for block in blocks], detector.device):
            if isinstance(result, Unreadable):
                raise InputError(result.message)
            results.append(result)
            progress("Detecting", len(results), len(blocks))
        vectors = [result.vectors for result in results if result.vectors is not None]
        self._vectors = torch.from_numpy(np.concatenate(vectors)).to(detector.device)
        self._layers = list(whole_layers(results))
        self._candidates = np.concatenate([layer.candidates for layer in self._layers])

    def detections(self, model: Model) -> pd.DataFrame:
        """What `model`, which may have other examples, detects at a threshold of 0."""
        ends = np.cumsum([len(layer.candidates) for layer in self._layers])
        parts = np.split(scored(model, self._candidates, self._vectors)[0], ends[:-1])
        layers = [layer._replace(candidates=part) for layer, part in zip(self._layers, parts, strict=True)]
        table = detections_table(model, self.images, list(select_layers(model, self.images, layers)), 0)
        return by_number(self.images, table[[*DETECTION_COLUMNS, "id"]])

    def vector(self, candidate_id: int) -> torch.Tensor:
        return self._vectors[int(self._candidates["id"].searchsorted(candidate_id))]
