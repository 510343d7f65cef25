"""The reference data, and the independent scorer that comes with it."""

import functools
import os
import runpy
import sys
from pathlib import Path

VARIABLE = "SYNAPSE_DETECT_REFERENCE_DATA"


def reference_folder():
    if not os.environ.get(VARIABLE):
        sys.exit(f"Set {VARIABLE} to the folder of the reference data; docs/accuracy.md describes it.")
    return Path(os.environ[VARIABLE])


@functools.cache
def _scorer(name="score.py"):
    return runpy.run_path(str(reference_folder() / name))


def independent_score(marks_path, detections, pixel_size_nm):
    """The scorer's figures for a table with the columns image, z, y, x and score."""
    rows = [((row.image, row.z), (row.y, row.x), row.score) for row in detections.itertuples()]
    return _scorer()["score"](_scorer()["read"](marks_path), rows, pixel_size_nm)


def independent_score_3d(marks_path, synapses, pixel_size_nm, section_thickness_nm):
    """The same for the whole synapses of one stack."""
    scorer, voxel_nm = _scorer("score3d.py"), (section_thickness_nm, pixel_size_nm, pixel_size_nm)
    rows = [((row.z, row.y, row.x), row.score) for row in synapses.itertuples()]
    return scorer["score"](*scorer["read_marks"](marks_path), rows, voxel_nm)
