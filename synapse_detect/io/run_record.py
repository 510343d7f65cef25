"""What other commands and later runs need of run.json, the record that `detect` leaves with its results."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, Field

RECORD = "run.json"


class _Settings(BaseModel):
    marking: str | None = None


class _Model(BaseModel):
    fingerprint: str
    file: str | None = None
    settings: _Settings = _Settings()


class _Input(BaseModel):
    name: str
    work: str
    files: list[str] = []
    layer_names: list[str] = []
    shape: tuple[int, int, int] = (0, 0, 0)
    corner: tuple[int, int, int] = (0, 0, 0)
    pixel_size_nm: float = 0
    section_thickness_nm: float | None = None
    options: dict[str, Any] = {}
    group: str = ""
    animal: str = ""
    area: dict[str, Any] | None = None
    # Older records have the checksum alone.
    segmentation: str | None = Field(
        None, validation_alias=AliasChoices(AliasPath("segmentation", "fingerprint"), "segmentation")
    )
    segmentation_files: dict[str, str] = Field({}, validation_alias=AliasPath("segmentation", "files"))


class RunRecord(BaseModel):
    """Fields with a default are absent from the records of version 0.1."""

    command: Literal["detect"]
    version: str
    model: _Model
    threshold: float
    counted_threshold: float | None = None
    exports: list[str]
    inputs: list[_Input]
    failures: list[Any]
    files: list[str]
    sha256: dict[str, str] = {}
    decisions: str | None = None

    @property
    def written(self) -> dict[str, str | None]:
        """The checksum of each file, if known. A name that leads out of the folder is none of ours."""
        inside = (name for name in self.files if not Path(name).anchor and ".." not in Path(name).parts)
        return {name: self.sha256.get(name) for name in inside}


def record_beside(table: Path) -> RunRecord | None:
    """The record of the run that wrote `table`, if it lies in that run's folder."""
    record = read_record(table.with_name(RECORD))
    return record if record and table.name in record.files else None


def whole_table(table: Path) -> Path:
    """In place of the profiles that a model of whole synapses wrote, its table of those synapses."""
    record = record_beside(table)
    is_whole = record is not None and record.model.settings.marking == "synapses"
    return table.with_name("synapses.csv") if is_whole and table.name == "detections.csv" else table


def read_record(path: Path) -> RunRecord | None:
    """None if it is absent, damaged or someone's own file."""
    try:
        return RunRecord.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return None
