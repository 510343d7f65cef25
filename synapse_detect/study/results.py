"""A folder of results, read back."""

import hashlib
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from synapse_detect.batch.results import DETECTIONS, SUMMARY, SUMMARY_COLUMNS, SYNAPSES, TYPES
from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, read_written_table, reading
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.options import ImageOptions
from synapse_detect.io.run_record import RECORD, read_record

TEXT_COLUMNS = ("image", "animal", "group", "type")


class Results:
    """What `detect` or the export of `review` wrote.

    Attributes:
        record: run.json.
        summary: summary.csv, with a row for each of the record's inputs, in their order.
        written_columns: Those that the file has. The summary has the others too, empty.
        is_whole: Whether the model finds whole synapses, and not profiles.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        record = read_record(self.folder / RECORD)
        if record is None:
            raise InputError(f"{folder}: holds no finished run; give the folder that detect wrote")
        self.record, self.is_whole = record, record.model.settings.marking == "synapses"
        summary = self._table(SUMMARY)
        self.written_columns, summary = set(summary), summary.reindex(columns=list(SUMMARY_COLUMNS))
        names = [image.name for image in record.inputs]
        with reading(self.folder / SUMMARY, "a summary"):
            summary = summary.astype({name: float for name in summary if name not in TEXT_COLUMNS})
        if sorted(summary["image"].astype(str)) != sorted(names) or summary["profiles"].isna().any():
            raise InputError(
                f"{self.folder / SUMMARY}: is no longer as detect wrote it; run detect with --overwrite"
            )
        self.summary = summary.set_index("image").loc[names].reset_index()
        self.summary[["group", "animal"]] = self.summary[["group", "animal"]].astype("str").fillna("")
        self._opened: dict[int, Image] = {}

    @property
    def threshold(self) -> float:
        return self.record.counted_threshold or self.record.threshold

    @property
    def identity(self) -> str:
        """Changes with the model, the images and the area, but not with the threshold or the groups."""
        return hashlib.sha256(repr([image.work for image in self.record.inputs]).encode()).hexdigest()[:12]

    @cached_property
    def types(self) -> pd.DataFrame | None:
        return self._table(TYPES) if TYPES in self.record.files else None

    @cached_property
    def found(self) -> pd.DataFrame:
        """The counted profiles or whole synapses. `image` is a row of the summary; places lie in its box."""
        wanted = {"image", "z", "layer", "y", "x", "score", "area_um2", "counted"}
        table = self._table(SYNAPSES if self.is_whole else DETECTIONS, wanted)
        numbers = {
            name: number
            for number, image in enumerate(self.record.inputs)
            for name in (image.name, *image.layer_names)
        }
        table = table.assign(image=table["image"].map(numbers), z=table.get("layer", table["z"]))
        is_counted = (table["score"] >= self.threshold) & table.get("counted", True) & table["image"].notna()
        table = table[is_counted].astype({"image": int})
        corners = pd.DataFrame([image.corner for image in self.record.inputs]).to_numpy()
        table[["z", "y", "x"]] -= corners[table["image"]]
        return table

    def image(self, number: int) -> Image:
        """Opened as the run did."""
        if number not in self._opened:
            facts = self.record.inputs[number]
            if not facts.files:
                raise InputError(f"{self.folder}: {facts.name} was an array; pass the images again")
            with warnings.catch_warnings(action="ignore"):
                [image] = open_images(list(map(Path, facts.files)), ImageOptions(**facts.options))
            self._keep(number, image)
        return self._opened[number]

    def use_images(self, images: object) -> None:
        """In place of arrays, or of files that have moved."""
        opened = open_images(images, ImageOptions(**self.record.inputs[0].options))
        if len(opened) != len(self.record.inputs):
            raise InputError(
                f"{self.folder}: has {len(self.record.inputs)} images; give those, in their order"
            )
        for number, (image, facts) in enumerate(zip(opened, self.record.inputs, strict=True)):
            # A study table may have given each image a scale of its own.
            size_nm, thickness_nm = facts.pixel_size_nm, facts.section_thickness_nm
            if size_nm and (image.pixel_size_nm, image.section_thickness_nm) != (size_nm, thickness_nm):
                options = replace(image.options, pixel_size_nm=size_nm, section_thickness_nm=thickness_nm)
                image = Image(image.name, image.volumes, options)
            self._keep(number, image)

    def _keep(self, number: int, image: Image) -> None:
        facts = self.record.inputs[number]
        if image.shape != facts.shape:
            raise InputError(f"{facts.name}: has changed its shape since the run; run detect again")
        self._opened[number] = image

    def _table(self, name: str, columns: set[str] | None = None) -> pd.DataFrame:
        with reading(self.folder / name, "a table of results"):
            return read_written_table(
                self.folder / name,
                TEXT_COLUMNS,
                usecols=lambda column: columns is None or column in columns,
            )
