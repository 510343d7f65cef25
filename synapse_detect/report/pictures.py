"""Overlays and contact sheets, drawn from the stored pixels. Marks are red and detections yellow."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from synapse_detect.geometry.coordinates import px_to_edge
from synapse_detect.io.files import PathLike, atomic_path
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks

RED, YELLOW, BLUE = (40, 40, 255), (0, 230, 255), (255, 160, 40)  # OpenCV's order is blue, green, red.
OVERLAY_SIDE_PX = 2048
READ_PIXELS = 16_000_000
RING_NM = 130
CROP_NM, CROP_PX = 900, 128
SHEET_CROPS = 400


def to_display(pixels: np.ndarray) -> np.ndarray:
    """Grey of any type -> 8-bit colour, with the outermost values clipped."""
    grey = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(grey[::3, ::3], (0.5, 99.5))
    scaled = np.clip((grey - low) * (255 / max(high - low, 1e-30)), 0, 255)
    return cv2.cvtColor(scaled.astype(np.uint8), cv2.COLOR_GRAY2BGR)


def overlay(image: Image, z: int, detections_yx: ArrayLike = (), marks_yx: ArrayLike = ()) -> np.ndarray:
    """Layer `z`, reduced by a whole factor to at most `OVERLAY_SIDE_PX`, with rings and dots."""
    _, height, width = image.shape
    factor = min(math.ceil(max(height, width) / OVERLAY_SIDE_PX), height, width)
    step = factor * max(1, READ_PIXELS // (width * factor))
    bands = []
    for top in range(0, height // factor * factor, step):
        band = image.read(
            z, slice(top, min(top + step, height // factor * factor)), slice(width // factor * factor)
        )
        size = (width // factor, len(band) // factor)
        bands.append(cv2.resize(band.astype(np.float32), size, interpolation=cv2.INTER_AREA))
    picture = to_display(np.concatenate(bands))
    ring_px = max(3, round(RING_NM / image.pixel_size_nm / factor))
    for points, radius_px, colour, thickness in (
        (detections_yx, ring_px, YELLOW, 1 + (ring_px > 8)),
        (marks_yx, max(1, ring_px // 5), RED, -1),
    ):
        for y, x in px_to_edge(np.reshape(points, (-1, 2))) // factor:
            cv2.circle(picture, (int(x), int(y)), radius_px, colour, thickness, cv2.LINE_AA)
    return picture


def crop(image: Image, z: int, y: float, x: float, colour: tuple[int, int, int]) -> np.ndarray:
    """`CROP_NM` of tissue with a ring at (y, x), black beyond the image."""
    reach = max(1, round(CROP_NM / image.pixel_size_nm / 2))
    top, left = round(y) - reach, round(x) - reach
    seen = image.read(z, slice(max(top, 0), top + 2 * reach + 1), slice(max(left, 0), left + 2 * reach + 1))
    picture = np.zeros((2 * reach + 1, 2 * reach + 1, 3), np.uint8)
    picture[max(-top, 0) :, max(-left, 0) :][: seen.shape[0], : seen.shape[1]] = to_display(seen)
    picture = cv2.resize(picture, (CROP_PX, CROP_PX), interpolation=cv2.INTER_AREA)
    cv2.circle(
        picture, (CROP_PX // 2, CROP_PX // 2), round(RING_NM / CROP_NM * CROP_PX), colour, 1, cv2.LINE_AA
    )
    return picture


def write_contact_sheet(path: PathLike, images: Sequence[Image], marks: Marks) -> None:
    """Each mark in the middle of its patch, so that a wrong offset shows. Background points are blue."""
    points = marks.points.iloc[:: math.ceil(len(marks.points) / SHEET_CROPS)]
    columns = math.ceil(math.sqrt(1.5 * len(points)))
    pitch = CROP_PX + 4
    sheet = np.full((math.ceil(len(points) / columns) * pitch, columns * pitch, 3), 255, np.uint8)
    for number, point in enumerate(points.itertuples()):
        picture = crop(images[point.image], point.z, point.y, point.x, RED if point.is_synapse else BLUE)
        caption = f"z{point.z} y{point.y:.0f} x{point.x:.0f}"
        picture[-14:] //= 4
        cv2.putText(picture, caption, (2, CROP_PX - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (255, 255, 255))
        row, column = divmod(number, columns)
        sheet[row * pitch :, column * pitch :][:CROP_PX, :CROP_PX] = picture
    write_png(path, sheet)


def write_png(path: PathLike, picture: np.ndarray) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(cv2.imencode(".png", picture)[1].tobytes())
