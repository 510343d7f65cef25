"""The detector: fit it to marks, detect with it, save it and load it."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from synapse_detect import __version__
from synapse_detect.config import Settings
from synapse_detect.detection.candidates import ScoredBlock
from synapse_detect.detection.profiles import layer_by_layer, select_layers, whole_layers
from synapse_detect.detection.synapses import Found, find_synapses
from synapse_detect.detection.tables import detections_table, synapses_table
from synapse_detect.detection.tiles import (
    Unreadable,
    batch_pixels,
    depth_problem,
    plan_tiles,
    score_tile,
    tiles_of,
)
from synapse_detect.errors import InputError, some_of
from synapse_detect.geometry.blocks import Block, is_volume
from synapse_detect.io.files import PathLike, reading
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.model_file import checksum, read_model_file, write_model_file
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, ImageOptions, MarkOptions
from synapse_detect.kernels.devices import choose_device, or_on_cpu
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.model import Model
from synapse_detect.progress import Progress, silent
from synapse_detect.stages.chain import STANDARD_STAGES, Stages

if TYPE_CHECKING:
    from synapse_detect.io.segmentation import Segmentation


def inversion_notice(names: Sequence[str]) -> str:
    return f"light and dark were swapped in {some_of(names)}, to match the training tissue."


def absence_notice(name: str, share: float) -> str:
    return (
        f"{100 * share:.3g}% of {name} is absent from its store, and was neither searched nor counted; "
        "if the volume is not meant to have gaps, copy it again."
    )


@dataclass(frozen=True, eq=False)
class Detector:
    """A trained detector.

    Attributes:
        model: Everything that was learned.
        threshold: The least score that `detect` accepts by default.
        summary: Facts of the training: `marks`, and `held_out_ap` where the threshold was tuned.
        given_settings: Those that training started from. `settings` also holds what it measured and chose.
    """

    model: Model
    threshold: float
    summary: dict[str, float] = field(default_factory=dict)
    given_settings: Settings | None = None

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
        from synapse_detect.training.removed import read_removed, without_removed
        from synapse_detect.training.train import prepare, train

        device = choose_device(device)
        opened = open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack))
        settings = settings or Settings()
        removed = read_removed(marks)
        marks = read_marks(marks, opened, mark_options.or_marking(settings.marking))
        read = partial(prepare, opened, marks, settings, stages, weights, progress=progress)
        model, threshold, summary = or_on_cpu(lambda where: train(read(where), progress), device)
        return cls(without_removed(model, removed), threshold, summary, settings)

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
        outlines: bool = False,
        progress: Progress = silent,
    ) -> pd.DataFrame:
        """One row per synapse profile, starting with the columns image, z, y, x and score.

        Images of any size are read piece by piece. A `threshold` of 0 keeps the low scores too.

        Args:
            within: Count only what lies here: masks, ROIs or tables of regions, as files, folders or arrays.
            exclude: The same for what is neither searched nor counted.
            outlines: Add the column `outline`: (n, 2) y and x in pixels.
        """
        options = ImageOptions(pixel_size_nm, section_thickness_nm, stack)
        opened, found = self._find(images, threshold, options, within, exclude, tile_size_px, progress)
        parts = [layer.profiles[~layer.profiles["is_outside"]] for layer in found]
        return detections_table(self.model, opened, [layer.layer for layer in found], parts, outlines)

    def detect_synapses(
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
        segmentation: Any = None,
        progress: Progress = silent,
    ) -> pd.DataFrame:
        """One row per whole synapse in stacks. Its `id` is the `synapse` of its profiles in `detect`.

        Args:
            segmentation: An image of neuron ids, as a file, a folder or an array. It adds pre_id and post_id.
        """
        options = ImageOptions(pixel_size_nm, section_thickness_nm, stack)
        images = open_images(images, options)
        if flat := [image.name for image in images if not is_volume(image)]:
            raise InputError(
                f"{flat[0]}: whole synapses need a stack; give section_thickness_nm and stack as needed"
            )
        neurons = self.open_segmentation(segmentation, images)
        opened, found = self._find(images, threshold, ImageOptions(), within, exclude, tile_size_px, progress)
        owners = [opened[layer.layer.image] for layer in found]
        table = synapses_table(self.model, owners, [layer.synapses for layer in found])
        return neurons.with_ids(table) if neurons else table

    def open_segmentation(self, source: Any, images: Sequence[Image]) -> "Segmentation | None":
        if source is None:
            return None
        if not self.model.gives_partners:
            raise InputError(
                "--segmentation needs a model that gives partners; train on marks with a point on either side"
            )
        from synapse_detect.io.segmentation import Segmentation

        return Segmentation(source, images)

    def _find(
        self,
        images: Any,
        threshold: float | None,
        options: ImageOptions,
        within: Any,
        exclude: Any,
        tile_size_px: int | None,
        progress: Progress,
    ) -> tuple[Sequence[Image], list[Found]]:
        threshold = self.threshold_or(threshold)
        opened = open_images(images, options)
        if within is not None or exclude is not None:
            from synapse_detect.io.areas import with_areas

            opened = with_areas(opened, within, exclude)
        inverted: set[int] = set()
        absent_pixels, read_pixels = np.zeros((2, len(opened)))

        def noted(scored: ScoredBlock) -> ScoredBlock:
            if scored.is_inverted and scored.tissue_um2:
                inverted.add(scored.block.image)
            absent_pixels[scored.block.image] += scored.absent_share * scored.block.core_pixels
            read_pixels[scored.block.image] += scored.block.core_pixels
            return scored

        blocks = map(noted, self.score(opened, tile_size_px, progress))
        layers = select_layers(self.model, opened, whole_layers(blocks))
        found = list(find_synapses(self.model, opened, layers, threshold, threshold or self.threshold))
        if inverted:
            warnings.warn(inversion_notice([opened[index].name for index in sorted(inverted)]), stacklevel=3)
        for image, share in zip(opened, absent_pixels / read_pixels, strict=True):
            if share:
                warnings.warn(absence_notice(image.name, share), stacklevel=3)
        return opened, found

    def score(
        self,
        images: Sequence[Image],
        tile_size_px: int | None = None,
        progress: Progress = silent,
        keep_vectors: bool = False,
        blocks: Sequence[Block] = (),
    ) -> Iterator[ScoredBlock]:
        """The scored candidates of `blocks`, by default of all, before selection. Layer by layer."""
        for problem in filter(None, (depth_problem(image, self.settings) for image in images)):
            raise InputError(problem)
        tiles = plan_tiles(images, self.settings, tile_size_px, batch_pixels(self.device))
        total = sum(math.prod(image.shape) for image in images)
        if blocks:
            tiles, total = tiles_of(images, blocks, self.settings), sum(block.core_pixels for block in blocks)

        def checked() -> Iterator[ScoredBlock]:
            work, done = partial(score_tile, self.model, images, keep_vectors=keep_vectors), 0
            for results in map_in_order(work, tiles, self.device):
                for failure in (result for result in results if isinstance(result, Unreadable)):
                    raise InputError(failure.message)
                scored = [result for result in results if isinstance(result, ScoredBlock)]
                done += sum(result.block.core_pixels for result in scored)
                yield from scored
                progress("Detecting", done, total)

        yield from layer_by_layer(checked(), images)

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
        record["given_settings"] = self.given_settings and self.given_settings.model_dump()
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
            model = or_on_cpu(partial(Model.from_state, record, arrays, stages), device)
            given = record.get("given_settings")
            return cls(model, record["threshold"], record["summary"], given and Settings(**given))
