"""Overlays, contact sheets and marked areas, from the stored pixels. Marks are red, detections yellow."""

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from synapse_detect.detection.coverage import unpack_coverage
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.boxes import outline
from synapse_detect.geometry.coordinates import px_to_edge
from synapse_detect.io.files import PathLike, atomic_path
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.records import BOX_COLUMNS

# OpenCV's order is blue, green, red.
RED, YELLOW, BLUE, GREEN = (40, 40, 255), (0, 230, 255), (255, 160, 40), (0, 255, 0)
WHITE = (255, 255, 255)
LEAST_NAMED_RING_PX = 5  # In a smaller picture the ids would hide the tissue.
SHADE, SHADE_OPACITY = (200, 70, 0), 0.45
OVERLAY_SIDE_PX = 2048
READ_PIXELS = 16_000_000
RING_NM = 130
CROP_NM, CROP_PX = 900, 128
SHEET_CROPS = 400
AREA_LAYERS, AREA_SIDE_PX, AREA_CONTEXT_NM = 9, 1000, 5000
CAPTION_PX, CAPTION_LETTERS, GUTTER_PX = 14, 20, 4


def to_display(pixels: np.ndarray) -> np.ndarray:
    """Grey of any type -> 8-bit colour, with the outermost values clipped."""
    grey = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(grey[::3, ::3], (0.5, 99.5))
    scaled = np.clip((grey - low) * (255 / max(high - low, 1e-30)), 0, 255)
    return cv2.cvtColor(scaled.astype(np.uint8), cv2.COLOR_GRAY2BGR)


def _reduced(image: Image, z: int, window: Sequence[int], side_px: int) -> tuple[np.ndarray, int]:
    """The y0, x0, y1, x1 of a layer for display, and the whole factor that fits it within `side_px`."""
    y0, x0, y1, x1 = window
    height, width = y1 - y0, x1 - x0
    factor = min(math.ceil(max(height, width) / side_px), height, width)
    bottom, columns = y1 - height % factor, slice(x0, x1 - width % factor)
    step = factor * max(1, READ_PIXELS // (width * factor))
    bands = []
    for top in range(y0, bottom, step):
        band = image.read(z, slice(top, min(top + step, bottom)), columns)
        size = (width // factor, len(band) // factor)
        bands.append(cv2.resize(band.astype(np.float32), size, interpolation=cv2.INTER_AREA))
    return to_display(np.concatenate(bands)), factor


def overlay(
    image: Image,
    z: int,
    detections_yx: ArrayLike = (),
    marks_yx: ArrayLike = (),
    coverages: Iterable[tuple[Block, bytes | None]] = (),
    outlines_px: Sequence[np.ndarray] = (),
    ids: Iterable[int] = (),
) -> np.ndarray:
    """Layer `z`, reduced by a whole factor to at most `OVERLAY_SIDE_PX`, with rings, dots and outlines.

    What the packed `coverages` of its blocks do not count is shaded blue.
    """
    picture, factor = _reduced(image, z, (0, 0, *image.shape[1:]), OVERLAY_SIDE_PX)
    for block, packed in coverages:
        _shade(picture, factor, block, packed)
    in_picture = [
        (px_to_edge(outline)[:, ::-1] / factor * 4 - 2).round().astype(np.int32) for outline in outlines_px
    ]
    cv2.polylines(picture, in_picture, True, GREEN, 1, cv2.LINE_AA, shift=2)
    ring_px = max(3, round(RING_NM / image.pixel_size_nm / factor))
    for points, radius_px, colour, thickness in (
        (detections_yx, ring_px, YELLOW, 1 + (ring_px > 8)),
        (marks_yx, max(1, ring_px // 5), RED, -1),
    ):
        for y, x in px_to_edge(np.reshape(points, (-1, 2))) // factor:
            cv2.circle(picture, (int(x), int(y)), radius_px, colour, thickness, cv2.LINE_AA)
    if ring_px >= LEAST_NAMED_RING_PX:
        for number, (y, x) in zip(
            ids, px_to_edge(np.reshape(detections_yx, (-1, 2))) // factor, strict=False
        ):
            _write(picture, str(number), int(x) + ring_px, int(y) - ring_px)
    _scale_bar(picture, image.pixel_size_nm * factor)
    return picture


def _write(picture: np.ndarray, text: str, x: int, y: int) -> None:
    """On a black ground, and moved into the picture if need be."""
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.4, 1)
    x, y = min(x, picture.shape[1] - width), max(y, height + 1)
    cv2.rectangle(picture, (x - 1, y - height - 1), (x + width, y + 2), (0, 0, 0), -1)
    cv2.putText(picture, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.4, WHITE, 1, cv2.LINE_AA)


def _scale_bar(picture: np.ndarray, nm_per_px: float) -> None:
    """A round length of at most a quarter of the width, at the lower left."""
    most_nm, bottom = picture.shape[1] * nm_per_px / 4, len(picture) - 6
    power = 10 ** math.floor(math.log10(most_nm))
    bar_nm = max(step * power for step in (1, 2, 5) if step * power <= most_nm)
    bar_px = round(bar_nm / nm_per_px)
    cv2.rectangle(picture, (5, bottom - 5), (6 + bar_px, bottom + 1), (0, 0, 0), -1)
    cv2.rectangle(picture, (6, bottom - 4), (5 + bar_px, bottom), WHITE, -1)
    _write(picture, f"{bar_nm:.0f} nm", 6, bottom - 9)


def _shade(picture: np.ndarray, factor: int, block: Block, packed: bytes | None) -> None:
    rows, columns = (
        slice(span.core_start // factor, span.core_stop // factor) for span in (block.rows, block.columns)
    )
    core = picture[rows, columns]
    if packed is not None and core.size:
        opacity = SHADE_OPACITY * (1 - unpack_coverage(packed, core.shape[:2]).counted[..., None])
        core[:] = (core + opacity * (np.array(SHADE, np.float32) - core)).round()


def area_picture(images: Sequence[Image], marks: Marks) -> np.ndarray:
    """The layers with the most marks, each around its marks, with the marked area outlined in green."""
    busiest = marks.synapses.value_counts(["image", "z"]).index[:AREA_LAYERS]
    panels = [_area_panel(images[number], number, z, marks) for number, z in sorted(busiest)]
    return _sheet(panels, math.ceil(math.sqrt(len(panels))))


def _area_panel(image: Image, number: int, z: int, marks: Marks) -> np.ndarray:
    synapses, regions = (
        table[(table["image"] == number) & (table["z"] == z)] for table in (marks.synapses, marks.regions)
    )
    points, lines = px_to_edge(synapses[["y", "x"]].to_numpy()), outline(regions[BOX_COLUMNS].to_numpy())
    shown = np.concatenate([points, *lines])
    # A large mosaic would take long to read, and shrink a patch to a dot.
    around_px = max(np.ptp(shown, axis=0).max(), AREA_CONTEXT_NM / image.pixel_size_nm)
    bounds = [shown.min(0) - around_px, shown.max(0) + around_px]
    window = np.clip(bounds, 0, image.shape[1:]).astype(int)
    picture, factor = _reduced(image, z, window.ravel().tolist(), AREA_SIDE_PX)

    def in_picture_xy(edges: np.ndarray) -> np.ndarray:
        return ((edges - window[0]) // factor)[..., ::-1].astype(np.int32)

    cv2.polylines(picture, list(in_picture_xy(lines)), False, GREEN, 3)
    for x, y in in_picture_xy(points).tolist():
        cv2.circle(picture, (x, y), 4, RED, -1, cv2.LINE_AA)
    picture = np.pad(picture, ((0, CAPTION_PX), (0, 0), (0, 0)))
    (name, layer), (top, left) = image.locate(z), window[0] + image.corner[1:]
    _caption(picture, f"z{layer} from y{top} x{left} of {name}")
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
    crops = []
    for point in points.itertuples():
        picture = crop(images[point.image], point.z, point.y, point.x, RED if point.is_synapse else BLUE)
        name, z = images[point.image].locate(point.z)
        _, top, left = images[point.image].corner
        _caption(picture, f"z{z} y{point.y + top:.0f} x{point.x + left:.0f}")
        crops.append(np.pad(picture, ((0, CAPTION_PX), (0, 0), (0, 0))))
        _caption(crops[-1], name[-CAPTION_LETTERS:])
    write_png(path, _sheet(crops, math.ceil(math.sqrt(1.5 * len(crops)))))


def _caption(picture: np.ndarray, text: str) -> None:
    picture[-CAPTION_PX:] //= 4
    cv2.putText(picture, text, (2, len(picture) - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (255, 255, 255))


def _sheet(pictures: Sequence[np.ndarray], columns: int) -> np.ndarray:
    height, width = np.max([picture.shape[:2] for picture in pictures], 0) + GUTTER_PX
    sheet = np.full((math.ceil(len(pictures) / columns) * height, columns * width, 3), 255, np.uint8)
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        sheet[row * height :, column * width :][: picture.shape[0], : picture.shape[1]] = picture
    return sheet


def write_png(path: PathLike, picture: np.ndarray) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(cv2.imencode(".png", picture)[1].tobytes())
