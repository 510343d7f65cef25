"""Images that deserve a look: unfamiliar, out of focus, or mostly not tissue."""

import math

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from synapse_detect.detection.familiarity import are_unfamiliar
from synapse_detect.errors import InputError
from synapse_detect.study.results import Results

WINDOW_NM, WINDOWS = 1200.0, 3
FINE_NM, COARSE_NM = (5.0, 10.0), (20.0, 40.0)
BLURRED_BELOW, LEAST_TISSUE_SHARE = 0.75, 0.5


def sharpness(pixels: np.ndarray, pixel_size_nm: float) -> float:
    """The contrast of membranes over that of organelles."""
    fine, coarse = (
        np.subtract(*(gaussian_filter(pixels.astype(np.float32), nm / pixel_size_nm) for nm in band)).std()
        for band in (FINE_NM, COARSE_NM)
    )
    return float(fine / coarse) if coarse else math.nan


def doubtful_images(results: Results) -> pd.DataFrame:
    """The rows of the summary that have a `cause`."""
    summary, inputs = results.summary, results.record.inputs
    found = dict(iter(results.found.groupby("image")))
    sharp = pd.Series([_sharpness_of(results, number, found.get(number)) for number in summary.index])
    sizes_nm = pd.Series([image.pixel_size_nm for image in inputs])
    areas_um2 = sizes_nm**2 * [math.prod(image.shape) / 1e6 for image in inputs]
    is_whole_image = pd.Series([image.area is None for image in inputs])
    causes = {
        "unfamiliar to the model": are_unfamiliar(summary["familiarity"], summary["familiarity_patches"]),
        # Coarse pixels lack the fine detail anyway.
        "less sharp than the others": sharp
        < BLURRED_BELOW * sharp.groupby(sizes_nm.clip(lower=6) // 3).transform("quantile", 0.75),
        "mostly not tissue": is_whole_image & (summary["tissue_um2"] < LEAST_TISSUE_SHARE * areas_um2),
    }
    named = pd.DataFrame(causes).apply(lambda row: "; ".join(row.index[row]), axis=1)
    return summary.assign(cause=named)[named != ""]


def _sharpness_of(results: Results, number: int, found: pd.DataFrame | None) -> float:
    """Around detections, where there is surely tissue. NaN if the image is no longer there."""
    try:
        image = results.image(number)
        reach = round(WINDOW_NM / 2 / image.pixel_size_nm)
        places = [np.array(image.shape) // 2] if found is None else found[["z", "y", "x"]].to_numpy(int)
        windows = (
            image.read(z, *(slice(max(at - reach, 0), at + reach) for at in yx))
            for z, *yx in places[:: math.ceil(len(places) / WINDOWS)]
        )
        return float(np.median([sharpness(window, image.pixel_size_nm) for window in windows]))
    except InputError:
        return math.nan
