"""The detector: fit it to marks, detect with it, save it and load it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from synapse_detect import __version__
from synapse_detect.config import Settings
from synapse_detect.detection.profiles import detections_table, select_layers, whole_layers
from synapse_detect.detection.tiles import ScoredBlock, Unreadable, batch_pixels, plan_tiles, score_tile
from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, reading
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.model_file import checksum, read_model_file, write_model_file
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, ImageOptions, MarkOptions
from synapse_detect.kernels.devices import choose_device, map_in_order
from synapse_detect.model import Model
from synapse_detect.progress import Progress, silent
from synapse_detect.stages.chain import STANDARD_STAGES, Stages


@dataclass(frozen=True, eq=False)
class Detector:
    """A trained detector.

    Attributes:
        model: Everything that was learned.
        threshold: The least score that `detect` accepts by default.
        summary: Facts of the training: `marks`, and `held_out_ap` where the threshold was tuned.
    """

    model: Model
    threshold: float
    summary: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        images: Any,
        marks: Any,
        settings: Settings | None = None,
        *,
        pixel_size_nm: float | None = None,
        section_thickness_nm: float | None = None,
        stack: bool = False,
        mark_options: MarkOptions = DEFAULT_MARK_OPTIONS,
        weights: str | Path | None = None,
        stages: Stages = STANDARD_STAGES,
        device: str | torch.device = "auto",
        progress: Progress = silent,
    ) -> "Detector":
        """Learn from marked images.

        Args:
            images: Files, folders, arrays, tensors, or what `open_images` returns.
            marks: A file, a table with the columns image, z, y and x, or an array of (z, y, x) rows.
            weights: A ResNet-18 safetensors file, in place of the download.
        """
        # Detecting needs none of this, and should start at once.
        from synapse_detect.io.marks import read_marks
        from synapse_detect.training.train import prepare, train

        device = choose_device(device)
        opened = open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack))
        marks = read_marks(marks, opened, mark_options)
        data = prepare(opened, marks, settings or Settings(), stages, weights, device, progress)
        return cls(*train(data, progress))

    def detect(
        self,
        images: Any,
        threshold: float | None = None,
        *,
        pixel_size_nm: float | None = None,
        section_thickness_nm: float | None = None,
        stack: bool = False,
        tile_size_px: int | None = None,
        progress: Progress = silent,
    ) -> pd.DataFrame:
        """One row per synapse profile, starting with the columns image, z, y, x and score.

        Images of any size are read piece by piece. A `threshold` of 0 keeps the low scores too.
        """
        threshold = self.threshold_or(threshold)
        opened = open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack))
        layers = select_layers(self.model, opened, whole_layers(self.score(opened, tile_size_px, progress)))
        return detections_table(self.model, opened, list(layers), threshold)

    def score(
        self,
        images: Sequence[Image],
        tile_size_px: int | None = None,
        progress: Progress = silent,
        keep_vectors: bool = False,
    ) -> Iterator[ScoredBlock]:
        """The scored candidates of each block, before selection."""
        tiles = plan_tiles(images, self.settings.blocks, tile_size_px, batch_pixels(self.device))
        work = partial(score_tile, self.model, images, keep_vectors=keep_vectors)
        done, total = 0, sum(math.prod(image.shape) for image in images)
        for results in map_in_order(work, tiles, self.device):
            for result in results:
                if isinstance(result, Unreadable):
                    raise InputError(result.message)
                done += result.block.core_pixels
                yield result
            progress("Detecting", done, total)

    def threshold_or(self, threshold: float | None) -> float:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"--threshold is {threshold}; scores lie in 0 to 1")
        return self.threshold if threshold is None else threshold

    @property
    def settings(self) -> Settings:
        return self.model.settings

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def fingerprint(self) -> str:
        """Differs between any two models that could score differently."""
        return checksum(*self.model.state())

    def to(self, device: str | torch.device) -> "Detector":
        return self._unpack(*self._pack(), self.model.stages, device)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file that holds all that `detect` needs."""
        write_model_file(path, *self._pack())

    @classmethod
    def load(
        cls, path: PathLike, device: str | torch.device = "auto", stages: Stages = STANDARD_STAGES
    ) -> "Detector":
        """Read a saved detector. Stages that were swapped in training must be passed again."""
        record, arrays = read_model_file(path)
        if missing := sorted(set(record["swapped_stages"]) - set(stages.swapped())):
            raise InputError(
                f"{path}: was trained with its own {' and '.join(missing)} stage; "
                "load it in Python and pass the same `stages`"
            )
        device = choose_device(device)
        with reading(path, "a model"):
            return cls._unpack(record, arrays, stages, device)

    def _pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        record, arrays = self.model.state()
        return record | {
            "threshold": self.threshold,
            "summary": self.summary,
            "written_by": __version__,
        }, arrays

    @classmethod
    def _unpack(
        cls, record: dict[str, Any], arrays: dict[str, np.ndarray], stages: Stages, device: str | torch.device
    ) -> "Detector":
        model = Model.from_state(record, arrays, stages, choose_device(device))
        return cls(model, record["threshold"], record["summary"])
