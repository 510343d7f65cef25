"""The detector: fit it to marks, detect with it, save it and load it."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from synapse_detect import __version__
from synapse_detect.config import Settings
from synapse_detect.detection.profiles import detections_table, select_layers, whole_layers
from synapse_detect.detection.tiles import ScoredBlock, Unreadable, batch_pixels, plan_tiles, score_tile
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block
from synapse_detect.io.files import PathLike, reading
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.model_file import checksum, read_model_file, write_model_file
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, ImageOptions, MarkOptions
from synapse_detect.io.replacing import some_of
from synapse_detect.kernels.devices import choose_device, map_in_order
from synapse_detect.model import Model
from synapse_detect.progress import Progress, silent
from synapse_detect.stages.chain import STANDARD_STAGES, Stages


def inversion_notice(names: Sequence[str]) -> str:
    return f"light and dark were swapped in {some_of(names)}, to match the training tissue."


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
        within: Any = None,
        exclude: Any = None,
        tile_size_px: int | None = None,
        progress: Progress = silent,
    ) -> pd.DataFrame:
        """One row per synapse profile, starting with the columns image, z, y, x and score.

        Images of any size are read piece by piece. A `threshold` of 0 keeps the low scores too.

        Args:
            within: Count only what lies here: masks, ROIs or tables of regions, as files, folders or arrays.
            exclude: The same for what is neither searched nor counted.
        """
        threshold = self.threshold_or(threshold)
        opened = open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack))
        if within is not None or exclude is not None:
            from synapse_detect.io.areas import with_areas

            opened = with_areas(opened, within, exclude)
        inverted: set[int] = set()

        def noted(scored: ScoredBlock) -> ScoredBlock:
            if scored.is_inverted and scored.tissue_um2:
                inverted.add(scored.block.image)
            return scored

        blocks = map(noted, self.score(opened, tile_size_px, progress))
        layers = [
            layer._replace(candidates=layer.candidates[~layer.candidates["is_outside"]])
            for layer in select_layers(self.model, opened, whole_layers(blocks))
        ]
        if inverted:
            warnings.warn(inversion_notice([opened[index].name for index in sorted(inverted)]), stacklevel=2)
        return detections_table(self.model, opened, layers, threshold)

    def score(
        self,
        images: Sequence[Image],
        tile_size_px: int | None = None,
        progress: Progress = silent,
        keep_vectors: bool = False,
        blocks: Sequence[Block] = (),
    ) -> Iterator[ScoredBlock]:
        """The scored candidates of `blocks`, by default of all, before selection."""
        tiles = plan_tiles(images, self.settings.blocks, tile_size_px, batch_pixels(self.device))
        done, total = 0, sum(math.prod(image.shape) for image in images)
        if blocks:
            tiles, total = ((block,) for block in blocks), sum(block.core_pixels for block in blocks)
        work = partial(score_tile, self.model, images, keep_vectors=keep_vectors)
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
        model = Model.from_state(*self.model.state(), self.model.stages, choose_device(device))
        return replace(self, model=model)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file that holds all that `detect` needs."""
        record, arrays = self.model.state()
        record |= {"threshold": self.threshold, "summary": self.summary, "written_by": __version__}
        write_model_file(path, record, arrays)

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
            model = Model.from_state(record, arrays, stages, device)
            return cls(model, record["threshold"], record["summary"])
