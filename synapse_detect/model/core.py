"""All that is learned from marks, behind one interface: fit, score, measure, explain, state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.model import fitting, state, whole_fitting
from synapse_detect.model.calibration import Calibration
from synapse_detect.model.embedder import Embedded, Embedder
from synapse_detect.model.examples import Examples, Neighbour, Origin, pictures
from synapse_detect.model.measurer import Measured, Measurer
from synapse_detect.model.measurer_fitting import Details, fit_measurer
from synapse_detect.model.network_training import LabelledPoints
from synapse_detect.model.pretrained import Backbone
from synapse_detect.model.resnet import Trunk
from synapse_detect.model.whole import WholeEmbedder
from synapse_detect.stages.chain import Funnel, Stages, find_candidates, find_keypoints
from synapse_detect.stages.classify import Neighbours
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.select import supported

SEARCHED_PER_SHOWN = 16


class Scores(NamedTuple):
    by_k: Tensor
    """(m, ks) in 0 to 1."""
    resembles: Tensor
    """(m,) the row of the nearest synapse in `Model.origins`."""


@dataclass(frozen=True, eq=False)
class Model:
    settings: Settings
    stages: Stages
    device: torch.device
    max_brightness: float
    _embedder: Embedder
    examples: Examples
    calibration: Calibration | None = None
    """None where no marks were held out."""
    clear_share: float = 0.0
    """Of the plausible detections in the training tissue. Familiarity compares with it."""
    _measurer: Measurer = field(default_factory=Measurer)

    @classmethod
    def fit(
        cls,
        scene: Scene,
        labelled: LabelledPoints,
        max_brightness: float,
        settings: Settings,
        stages: Stages,
        backbone: Backbone | None,
        locate: Callable[[Tensor], pd.DataFrame],
    ) -> "Model":
        """`locate` gives the image, z, y and x of points in the scene."""
        if settings.is_whole:
            parts = whole_fitting.fit(scene, labelled, WholeEmbedder(settings, stages), backbone, locate)
        else:
            parts = fitting.fit(scene, labelled, Embedder(settings, stages), backbone, locate)
        return cls(settings, stages, labelled.points.device, max_brightness, *parts)

    def funnel(self, scene: Scene) -> Funnel:
        """The points after each stage, up to the candidates."""
        keypoints = find_keypoints(scene, self.settings, self.stages)
        return find_candidates(scene, keypoints, self.max_brightness, self.settings, self.stages)

    def embed(self, scene: Scene, candidates: Tensor) -> Embedded:
        """The vectors of those (m, 3) candidates that may be synapses. No example has a part in them."""
        return self._embedder.embed(scene, candidates)

    def score(self, vectors: Tensor, ks: Sequence[int]) -> Scores:
        """One search among the examples serves every k."""
        found = self._neighbours(vectors, max(ks))
        by_k = torch.stack([found.scores(k, self.settings.classify.rule) for k in ks], 1)
        return Scores(by_k, found.synapse_ids[:, 0])

    def with_measurer(
        self, scene: Scene, details: Details, locate: Callable[[Tensor], pd.DataFrame]
    ) -> tuple["Model", list[str]]:
        """Taught by the marks' details; and a line on each thing that they could not teach."""
        measurer, notes = fit_measurer(scene, details, self.settings.is_whole, self._trunk, locate)
        return replace(self, _measurer=measurer), notes

    def measure(self, scene: Scene, found: Embedded, scores: Tensor) -> Measured:
        """`scores` are the classifier's."""
        if not self.settings.measure:
            return Measured.nothing(found.centres)
        scores = supported(scores, found.wholes.support) if found.wholes else scores
        return self._measurer.measure(scene, found, scores, self._trunk)

    @cached_property
    def type_examples(self) -> pd.DataFrame:
        """The marks that taught the types, with the columns type, image, z, y and x; or no rows."""
        types, columns = (
            self._measurer.types,
            {"type": object, "image": object, "z": "Int64", "y": float, "x": float},
        )
        return (types.examples if types else pd.DataFrame(columns=list(columns))).astype(columns)

    @cached_property
    def type_names(self) -> list[str]:
        return self.type_examples["type"].unique().tolist()

    @cached_property
    def type_numbers(self) -> np.ndarray:
        """For each of `type_examples`, its place in `type_names`."""
        return pd.factorize(self.type_examples["type"])[0]

    @property
    def gives_partners(self) -> bool:
        return self.settings.measure and self._measurer.sides is not None

    @property
    def _trunk(self) -> Trunk | None:
        return self._embedder.network if isinstance(self._embedder.network, Trunk) else None

    def probability(self, final_scores: np.ndarray) -> np.ndarray:
        """That a detection is a synapse which the user would have marked; NaN without a calibration."""
        return self.calibration(final_scores) if self.calibration else np.full(len(final_scores), np.nan)

    def explain(self, vector: Tensor, count: int) -> list[Neighbour]:
        """The `count` synapses nearest to a (d,) vector, then as many of background. A mark comes once."""
        found, neighbours = self._neighbours(vector[None], SEARCHED_PER_SHOWN * count), []
        for ids, distances in (found[:2], found[2:]):
            rows = self.origins.iloc[ids[0].tolist()].assign(distance=distances[0].tolist())
            for row, *origin, distance in rows.drop_duplicates(list(Origin._fields))[:count].itertuples():
                neighbours.append(
                    Neighbour(Origin(*origin), distance, self.examples.pictures[row].cpu().numpy())
                )
        return neighbours

    @cached_property
    def origins(self) -> pd.DataFrame:
        """A row for each example, with the columns of `Origin`."""
        return self.examples.table()

    def embed_clicks(self, scene: Scene, clicks: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The (m, rotations, d) vectors and the pictures that (m, 3) clicks have as examples."""
        vectors, points = self._embedder.click_vectors(scene, clicks, candidates)
        return vectors, pictures(scene, points)

    def with_examples(
        self, keep: np.ndarray, origins: pd.DataFrame, embedded: Sequence[Sequence[Tensor]]
    ) -> "Model":
        """With the examples that `keep` picks, and new ones: their origins, and rows of `embed_clicks`."""
        if keep.all() and origins.empty:
            return self
        kept = torch.from_numpy(keep).to(self.device)
        old = self.examples.vectors[kept], self.examples.pictures[kept]
        parts = (torch.cat([part, *(row[at][None] for row in embedded)]) for at, part in enumerate(old))
        return replace(self, examples=Examples.of(pd.concat([self.origins[keep], origins]), *parts))

    @property
    def largest_k(self) -> int:
        """The size of the smaller class."""
        return int(self.origins["is_synapse"].value_counts().min()) * self.examples.vectors.shape[1]

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A JSON record and named arrays, as docs/model-format.md describes them."""
        record, arrays = state.pack(self._embedder, self.examples, self._measurer)
        given = {"settings": self.settings.model_dump(), "swapped_stages": self.stages.swapped()}
        return record | given | {
            "max_brightness": self.max_brightness,
            "calibration": self.calibration,
            "clear_share": self.clear_share,
        }, arrays

    @classmethod
    def from_state(
        cls, record: dict[str, Any], arrays: dict[str, np.ndarray], stages: Stages, device: torch.device
    ) -> "Model":
        settings = Settings.model_validate(record["settings"])
        calibration = record["calibration"]
        parts = state.unpack(record, arrays, settings, stages, device)
        return cls(
            settings,
            stages,
            device,
            record["max_brightness"],
            *parts,
            calibration and Calibration(*calibration),
            record["clear_share"],
            state.unpack_measurer(record["measurer"], arrays, device),
        )

    @cached_property
    def on_cpu(self) -> "Model":
        return Model.from_state(*self.state(), self.stages, torch.device("cpu"))

    def _neighbours(self, vectors: Tensor, k: int) -> Neighbours:
        rotations = self.examples.vectors.shape[1]
        is_synapse = self.examples.is_synapse.repeat_interleave(rotations)
        found = self.stages.classify(vectors, self.examples.vectors.flatten(0, 1), is_synapse, k)
        return found._replace(
            synapse_ids=found.synapse_ids // rotations, background_ids=found.background_ids // rotations
        )
