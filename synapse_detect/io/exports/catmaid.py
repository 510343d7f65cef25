"""A table of CATMAID's connectors, in project nanometres, with the columns that its clients use."""

from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.io.files import write_table
from synapse_detect.io.images import Image

CONFIDENCE_LEVELS = 5


def write_connectors(points: pd.DataFrame, image: Image, path: Path) -> None:
    """CATMAID shows a node only in the section on which it lies exactly."""

    def in_nm(prefix: str) -> dict[str, np.ndarray]:
        places = points[[prefix + axis for axis in "zyx"]].to_numpy(float, copy=True)
        places[:, 0] = places[:, 0].round()
        z, y, x = (places * image.voxel_nm + image.offset_nm).round(2).T
        return {f"{prefix}x": x, f"{prefix}y": y, f"{prefix}z": z}

    table = pd.DataFrame(
        {
            "connector_id": points["id"],
            **in_nm(""),
            "confidence": np.ceil(points["score"] * CONFIDENCE_LEVELS).clip(1, CONFIDENCE_LEVELS).astype(int),
            **{name: points[name] for name in ("score", "type", "pre_id", "post_id") if name in points},
            **in_nm("pre_"),
            **in_nm("post_"),
        }
    )
    write_table(table, path)
