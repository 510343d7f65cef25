"""Drawn images with known answers, on which to practise. They say nothing of accuracy."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.files import PathLike, check_output, write_table
from synapse_detect.io.images.tiff import write_calibrated_tiff
from synapse_detect.io.replacing import replacing
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_discs, synthetic_tissue

SIDE_PX, STUDY_SIDE_PX = 1024, 640
ABUNDANCES = {"control": 1.0, "treated": 0.5}
ANIMALS, SECTIONS = 4, 2
VOXEL_NM = np.array([40.0, 24.0, 24.0])
LARGE_FROM_NM, PARTNER_NM = 200, 100
STUDY_FILES = ("train.tif", "train-marks.csv", "study", "study-marks.csv")
VOLUME_FILES = ("volume.tif", "volume-marks.csv", "new-volume.tif", "new-volume-neurons.tif")


def write_practice_study(folder: PathLike, overwrite: bool = False) -> None:
    """A marked section, and sections of two groups of animals, of which the treated have fewer synapses."""
    check_unused(folder, STUDY_FILES, overwrite)
    with replacing(folder) as staging:
        draw_study(staging)


def write_practice_volume(folder: PathLike, overwrite: bool = False) -> None:
    """A volume whose marks have types and partners, and another with a segmentation of its neurons."""
    check_unused(folder, VOLUME_FILES, overwrite)
    with replacing(folder) as staging:
        marked, marks, new, neurons = (staging / name for name in VOLUME_FILES)
        pixels, places, to_pre_nm = synthetic_discs(0)
        write_calibrated_tiff(marked, pixels, VOXEL_NM.tolist())
        radius_nm = np.linalg.norm(to_pre_nm, axis=1)
        table = _marks_table(marked.name, places).assign(
            type=np.where(radius_nm > LARGE_FROM_NM, "large", "small")
        )
        step_px = to_pre_nm / radius_nm[:, None] * PARTNER_NM / VOXEL_NM
        table[PARTNER_COLUMNS] = np.hstack([places + step_px, places - step_px]).round()
        write_table(table, marks)

        pixels, places, to_pre_nm = synthetic_discs(1)
        write_calibrated_tiff(new, pixels, VOXEL_NM.tolist())
        voxels_nm = np.moveaxis(np.indices(pixels.shape), 0, 3) * VOXEL_NM
        nearest = KDTree(places * VOXEL_NM).query(voxels_nm)[1]
        is_post = ((voxels_nm - places[nearest] * VOXEL_NM) * to_pre_nm[nearest]).sum(3) < 0
        write_calibrated_tiff(neurons, (1 + 2 * nearest + is_post).astype(np.uint16), VOXEL_NM.tolist())


def draw_study(folder: Path) -> None:
    image, marks, study, study_marks = STUDY_FILES
    write_table(draw_section(folder, image, seed=0), folder / marks)
    members = itertools.product(ABUNDANCES, range(1, ANIMALS + 1), range(1, SECTIONS + 1))
    tables = [
        draw_section(
            folder / study, f"{group}/m{animal}/s{section}.tif", seed, STUDY_SIDE_PX, ABUNDANCES[group]
        )
        for seed, (group, animal, section) in enumerate(members, start=2)
    ]
    write_table(pd.concat(tables), folder / study_marks)


def draw_section(
    folder: Path, name: str, seed: int, side_px: int = SIDE_PX, abundance: float = 1.0
) -> pd.DataFrame:
    """Write a drawing, and return its marks."""
    pixels, marks = synthetic_tissue(seed, side_px, side_px, abundance=abundance)
    write_calibrated_tiff(folder / name, pixels[0], (PIXEL_SIZE_NM, PIXEL_SIZE_NM))
    return _marks_table(name, marks)


def _marks_table(name: str, places: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"image": name} | dict(zip("zyx", places.astype(int).T, strict=True)))


def check_unused(folder: PathLike, names: tuple[str, ...], overwrite: bool) -> None:
    for path in (Path(folder, name) for name in names):
        for file in path.rglob("*.tif") if path.is_dir() else [path]:
            check_output(file, [], overwrite)
