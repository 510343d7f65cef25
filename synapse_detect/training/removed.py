"""The examples that a proofreader took out of a model. They lie in a file beside the review's marks."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.io.files import reading
from synapse_detect.model import Model, Origin

SAME_POINT_PX = 2.0


def removed_path(marks: Path) -> Path:
    return marks.with_suffix(".removed.json")


def read_removed(marks: Any) -> list[Origin]:
    """Of the files among one or several sources of marks."""
    sources = marks if isinstance(marks, list | tuple) else [marks]
    removed = []
    for source in sources:
        is_file = isinstance(source, str | os.PathLike) and Path(source).is_file()
        if is_file and (path := removed_path(Path(source))).exists():
            with reading(path, "a list of removed examples"):
                removed += [Origin(**entry) for entry in json.loads(path.read_text())]
    return removed


def comes_from(origins: pd.DataFrame, origin: Origin) -> np.ndarray:
    """Which examples stem from `origin`. A mark gives several."""
    is_alike = (origins["image"] == origin.image) & (origins["z"] == origin.z)
    is_near = np.hypot(origins["y"] - origin.y, origins["x"] - origin.x) < SAME_POINT_PX
    return (is_alike & is_near & (origins["is_synapse"] == origin.is_synapse)).to_numpy()


def without_removed(model: Model, removed: Iterable[Origin]) -> Model:
    """Only background goes. A removed synapse has left the marks, unless it was marked again."""
    origins = model.origins
    gone = [comes_from(origins, origin) for origin in removed if not origin.is_synapse]
    return model.with_examples(~np.any(gone, 0), origins[:0], []) if gone else model
