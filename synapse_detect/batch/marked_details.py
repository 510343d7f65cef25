"""A proofreader's type, direction and outline, in place of what the model measured."""

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import OUTLINE_STEP_NM
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, corner_nm_to_px
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.stages.ribbons import VERTICES


def take_details(candidate: np.void, details: pd.Series, z: int, image: Image, model: Model) -> None:
    """Change a record of type `CANDIDATE` in layer `z`. One outline does not give a whole synapse's sheet."""
    centre_px = np.array([z + candidate["below_nm"] / image.voxel_nm[0], 0, 0])
    centre_px[1:] = corner_nm_to_px(candidate["corner_nm"], image.pixel_size_nm)
    if isinstance(details["type"], str) and model.type_names:
        # A type is stored as one of the model's examples. One that it lacks is left empty.
        alike = 1 + np.flatnonzero(model.type_examples["type"].str.casefold() == details["type"].casefold())
        if candidate["type_example"] not in alike:
            candidate["type_example"] = alike[0] if len(alike) else 0
        candidate["type_probability"] = 1
    if not np.isnan(sides_px := details[PARTNER_COLUMNS].to_numpy(float).reshape(2, 3)).any():
        candidate["partners_nm"] = (sides_px - centre_px) * image.voxel_nm
    if isinstance(details["outline"], np.ndarray) and not model.settings.is_whole:
        outline_nm = _from_tip_to_tip(details["outline"] - centre_px[1:]) * image.pixel_size_nm
        candidate["outline"][:, 1:] = (outline_nm / OUTLINE_STEP_NM).round().clip(-127, 127)


def _from_tip_to_tip(outline: np.ndarray) -> np.ndarray:
    """(n, 2) -> (VERTICES, 2), as a ribbon: the first point and the one halfway round are the farthest."""
    first, second = np.unravel_index(
        np.linalg.norm(outline[:, None] - outline, axis=2).argmax(), (len(outline),) * 2
    )
    ring = np.roll(outline, -first, 0) @ (1, 1j)
    ring = np.append(ring, ring[0])
    along = np.append(0, np.abs(np.diff(ring)).cumsum())
    tips = 0, along[(second - first) % len(outline)], along[-1]
    points = np.interp(np.interp(np.arange(VERTICES), (0, VERTICES / 2, VERTICES), tips), along, ring)
    return np.column_stack([points.real, points.imag])
